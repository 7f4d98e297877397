"""Llama 4 sharpens a query by its index, which it counts from its cache's length.

The factor is 1 for the first `floor_scale` tokens, so the probe cannot see that the layer counts them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.integrations.transformers.inputs import CACHE_NAMES
from sp_attn.integrations.transformers.parts import arguments_of


class _Offsets:
    """In place of a cache, with a length for each token: how many before it this rank does not have at hand."""

    def __init__(self, offsets: Tensor) -> None:
        self._offsets = offsets

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._offsets

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v


def counts_tokens(module: nn.Module) -> bool:
    return bool(getattr(module, "attn_temperature_tuning", False))


def install(decoder: nn.Module) -> None:
    for module in decoder.modules():
        if hasattr(module, "attn_temperature_tuning"):
            module.register_forward_pre_hook(_pass_offsets, with_kwargs=True)


def _pass_offsets(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    inputs = {**dict(zip(arguments_of(module), args, strict=False)), **kwargs}
    step: Any = getattr(inputs.get("attention_mask"), "step", None)
    if not hasattr(step, "layout"):  # the probe, or the stock attention
        return None
    name = next((name for name in CACHE_NAMES if name in inputs), "past_key_values")
    return (), {**inputs, name: step.table(_offsets_of)}


def _offsets_of(step: Any) -> _Offsets:
    indices = step.indices
    offsets = indices - torch.arange(len(indices), device=indices.device)
    return _Offsets(offsets.to(step.positions.device, non_blocking=True))
