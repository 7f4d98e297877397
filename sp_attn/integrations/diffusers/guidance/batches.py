"""Dividing a call on a doubled batch into its two branches, and joining their outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sp_attn.integrations.diffusers.families import Family
from sp_attn.integrations.nested import map_tensors

# A tensor counts as batched if its first dimension is the batch's size. These arguments are the exceptions.
_SHARED_BY_THE_BATCH = ("rope_pos", "rotary_emb", "rotary_embedding", "_indices", "token_tags", "hidden_states_scale")
_BATCHED_IF_2D = ("indices_",)
_BATCHED_IF_3D = ("img_ids", "txt_ids", "image_cond_ids")
_LISTS_OF_SAMPLES = ("x", "cap_feats", "siglip_feats", "img_shapes", "shape_list")
_BATCH_SECOND = ("encoder_hidden_states_llama3",)


def is_doubled(arguments: Mapping[str, Any]) -> bool:
    """Whether the second half of the latents, which are the first argument, repeats the first."""
    latents = _latents(arguments)
    if not isinstance(latents, Tensor | list) or len(latents) % 2:
        return False
    middle = len(latents) // 2
    return all(map(torch.equal, latents[:middle], latents[middle:]))


def half(arguments: Mapping[str, Any], which: int, family: Family) -> dict[str, Any]:
    batch = len(_latents(arguments))
    rows = slice(which * batch // 2, (which + 1) * batch // 2)

    def cut(name: str, value: Any) -> Any:
        if name in _LISTS_OF_SAMPLES and isinstance(value, list) and len(value) == batch:
            return value[rows]
        if name.endswith(_SHARED_BY_THE_BATCH) or name in family.unbatched:
            return value
        if name in _BATCH_SECOND:
            return map_tensors(lambda x: x[:, rows], value)
        least_dimensions = 3 if name in _BATCHED_IF_3D else 2 if name.startswith(_BATCHED_IF_2D) else 1
        return map_tensors(lambda x: x[rows] if x.ndim >= least_dimensions and len(x) == batch else x, value)

    return {name: cut(name, value) for name, value in arguments.items()}


def joined(first: Any, second: Any) -> Any:
    """Tensors are joined along the batch, and so are lists, which hold a tensor for each sample."""
    if isinstance(first, list):
        return first + second
    if isinstance(first, tuple):
        return tuple(map(joined, first, second))
    if isinstance(first, dict):
        return type(first)(**{key: joined(first[key], second[key]) for key in first})
    return torch.cat([first, second]) if isinstance(first, Tensor) else first


def _latents(arguments: Mapping[str, Any]) -> Any:
    return next(iter(arguments.values()))
