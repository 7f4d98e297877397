"""Validating a forward's whole inputs, so that what is wrong with them is wrong on every rank."""

import inspect
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sp_attn import Layout
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.comparison import tensors_in
from sp_attn.integrations.transformers.documents import joined_boundaries
from sp_attn.integrations.transformers.parts import arguments_of

Inputs = dict[str, Any]  # a forward's arguments, by name
# Of the argument and of the output's field. They differ by release, and the last is that of Mamba's models.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
DOCUMENT_MARKS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
# A step takes these from the call of the model, and all others from the call of its decoder.
HEAD_ARGUMENTS = ("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep")
# Qwen3-VL adds image features in its first layers. They are [tokens that the mask marks, width], for each layer.
VISUAL_MASK, VISUAL_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"
PER_TOKEN = ("token_type_ids", "per_layer_inputs", VISUAL_MASK)  # further arguments that are [batch, tokens, ...]
_FOLLOWED = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep", "seq_idx"),
    *(*PER_TOKEN, VISUAL_FEATURES),
}


def by_name(function: Callable[..., Any], args: tuple, kwargs: Inputs) -> Inputs:
    if not args:
        return kwargs
    signature = inspect.signature(function)
    signature.bind(*args, **kwargs)  # refuses too many arguments, or one given twice
    names = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):  # a wrapper that takes *args
        raise TypeError("this model's forward does not name its arguments; pass them by keyword, as input_ids=...")
    return {**dict(zip(names, args, strict=False)), **kwargs}


def setting(model: Any, inputs: Inputs, name: str, default: Any = None) -> Any:
    """An argument that the config stands in for."""
    if inputs.get(name) is not None:
        return inputs[name]
    return getattr(getattr(model.config, "text_config", None) or model.config, name, default)


def device_of(inputs: Inputs, decoder: Any) -> torch.device:
    """Where the model takes its tokens. Its weights may be offloaded."""
    tokens = (inputs.get(name) for name in ("input_ids", "inputs_embeds"))
    return next((x.device for x in tokens if isinstance(x, Tensor)), None) or decoder.device


def refuse_inexact(decoder: Any, inputs: Inputs, is_causal: bool) -> None:
    if setting(decoder, inputs, "output_attentions"):
        raise UnsupportedError("output_attentions is not available: no rank computes the attention weights. Drop it.")
    if inputs.get("is_causal") not in (None, is_causal):
        raise UnsupportedError(
            "is_causal cannot switch between causal and bidirectional attention for one call; set it in the config, "
            "before parallelize"
        )
    for name in inputs.keys() & arguments_of(decoder).keys() - _FOLLOWED:
        if tensors_in(inputs[name]) and name not in CACHE_NAMES:
            raise UnsupportedError(f"we do not know how {name} belongs to the tokens, so we cannot shard it. Drop it.")


def per_token_inputs(decoder: Any, inputs: Inputs, shape: tuple[int, int]) -> dict[str, Tensor]:
    given = {name: inputs[name] for name in PER_TOKEN if inputs.get(name) is not None and name in arguments_of(decoder)}
    for name, x in given.items():
        if not isinstance(x, Tensor) or x.shape[1:2] != shape[1:] or len(x) not in (1, shape[0]):
            raise ValueError(f"{name} must be [batch, tokens] = {list(shape)}, for the whole sequence; got {_shape(x)}")
    return given


def shard_of_visual_features(features: list[Tensor], is_visual: Tensor, layout: Layout) -> list[Tensor]:
    row_of_token = is_visual.flatten().cumsum(0).view_as(is_visual) - 1
    rows = layout.shard(row_of_token)[layout.shard(is_visual)]
    return [x[rows.to(x.device)] for x in features]


def tokens_of(inputs: Inputs) -> tuple[str, Tensor]:
    given = [(name, ndim) for name, ndim in (("input_ids", 2), ("inputs_embeds", 3)) if inputs.get(name) is not None]
    if len(given) != 1:
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    name, ndim = given[0]
    tokens = inputs[name]
    if not isinstance(tokens, Tensor) or tokens.ndim != ndim or not tokens.numel():
        raise ValueError(f"{name} must be a non-empty tensor of {ndim} dimensions, batch first; got {_shape(tokens)}")
    return name, tokens


def valid_tokens(mask: Any, batch: int, total: int) -> Tensor:
    """Bool [batch, cached and new tokens], where the mask is."""
    if mask is None:
        return torch.ones(1, 1, dtype=torch.bool, device="cpu").expand(batch, total)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise UnsupportedError(
            f"attention_mask must be a 2-D padding mask; got {_shape(mask)}. A 4-D mask can hold any pattern, which "
            "sharded attention cannot follow. Mark packed documents by position_ids that restart."
        )
    if mask.shape != (batch, total):
        raise ValueError(f"attention_mask must be [batch, cached + new tokens] = {[batch, total]}; got {_shape(mask)}")
    return mask.to(torch.bool, copy=True)


def positions_of(position_ids: Any, batch: int, length: int, past: int, device: torch.device) -> Tensor:
    """[batch or 1, tokens], or with axes before those. The host reads them, unless one token leaves it no question."""
    device = device if length == 1 else torch.device("cpu")
    if position_ids is None:
        return torch.arange(past, past + length, device=device).unsqueeze(0)
    is_tensor = isinstance(position_ids, Tensor) and position_ids.ndim <= 3
    if not is_tensor or position_ids.shape[-2:] not in ((batch, length), (1, length)):
        raise ValueError(
            f"position_ids must be [batch or 1, tokens] = {[batch, length]}, for the whole sequence; got "
            f"{_shape(position_ids)}"
        )
    return position_ids.to(device)


def text_positions(positions: Tensor) -> Tensor:
    """Those that mark documents. Of four axes it is the first; time, height and width alone mark none."""
    if positions.ndim == 2:
        return positions
    return positions[0] if len(positions) == 4 else torch.arange(positions.shape[2], device="cpu").unsqueeze(0)


def check_stated_documents(inputs: Inputs, starts: Tensor) -> None:
    """Flash attention and the recurrent kernels would follow these arguments, and we follow position_ids."""
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        # TRL pads the boundaries by repeating the last one.
        if inputs.get(name) is not None and inputs[name].unique_consecutive().tolist() != joined_boundaries(starts):
            raise ValueError(f"{name} marks other documents than position_ids; restart position_ids at each document")
    if inputs.get("seq_idx") is not None and not torch.equal(inputs["seq_idx"].cpu().diff() != 0, starts[:, 1:]):
        raise ValueError("seq_idx marks other documents than position_ids; restart position_ids at each document")


def check_ids(name: str, ids: Tensor, count: int) -> None:
    """Only the rank that holds a bad id would fail on it, and leave the others waiting."""
    if ((ids < 0) | (ids >= count)).any():
        raise ValueError(f"{name} has values outside the vocabulary, 0 to {count - 1}; check the tokenizer")


def weights_sample(model: Any, decoder: Any) -> Tensor | None:
    """Enough to expose ranks that were initialised apart, or that train without averaging their gradients."""
    owners = (decoder,) if model is decoder or model.can_generate() else (decoder, model)  # a classifier's head is new
    last = [next(w for child in reversed(list(owner.children())) for w in child.parameters()) for owner in owners]
    weights = (*islice(decoder.get_input_embeddings().parameters(), 1), *last)
    whole = [w for w in weights if not (hasattr(w, "to_local") or w.is_meta)]  # not sharded or offloaded
    return torch.cat([w.detach().flatten()[-1024:].to(whole[0].device).float() for w in whole]) if whole else None


def _shape(x: Any) -> str:
    return f"shape {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
