"""Validating a forward's whole inputs, so that what is wrong with them is wrong on every rank."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.documents import joined_boundaries
from sp_attn.integrations.transformers.state import IMPLEMENTATION

Inputs = dict[str, Any]  # a forward's arguments, by name


def by_name(function: Callable[..., Any], args: tuple, kwargs: Inputs) -> Inputs:
    if not args:
        return kwargs
    signature = inspect.signature(function)
    signature.bind(*args, **kwargs)  # refuses too many arguments, or one given twice
    return {**dict(zip(signature.parameters, args, strict=False)), **kwargs}


def setting(model: Any, inputs: Inputs, name: str, default: Any = None) -> Any:
    """An argument that the config stands in for."""
    return getattr(model.config, name, default) if inputs.get(name) is None else inputs[name]


def refuse_inexact(model: Any, inputs: Inputs) -> None:
    if (implementation := model.config._attn_implementation) != IMPLEMENTATION:  # there is no public way to read it
        raise UnsupportedError(
            f"the attention implementation was changed to {implementation!r} after parallelize, so layers would see "
            f"only this rank's tokens. Call model.set_attn_implementation({IMPLEMENTATION!r}); parallelize takes "
            "backend=."
        )
    if setting(model, inputs, "output_attentions"):
        raise UnsupportedError("output_attentions is not available: no rank computes the attention weights. Drop it.")
    if setting(model, inputs, "is_causal") is False:
        raise UnsupportedError("is_causal=False asks for bidirectional attention; parallelize needs a causal model")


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
    """Bool [batch, cached and new tokens], on the CPU."""
    if mask is None:
        return torch.ones(batch, total, dtype=torch.bool, device="cpu")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise UnsupportedError(
            f"attention_mask must be a 2-D padding mask; got {_shape(mask)}. A 4-D mask can hold any pattern, which "
            "sharded attention cannot follow. Mark packed documents by position_ids that restart."
        )
    if mask.shape != (batch, total):
        raise ValueError(f"attention_mask must be [batch, cached + new tokens] = {[batch, total]}; got {_shape(mask)}")
    return mask.to("cpu", torch.bool, copy=True)


def positions_of(position_ids: Any, batch: int, length: int, past: int) -> Tensor:
    """[batch or 1, tokens], on the CPU."""
    if position_ids is None:
        return torch.arange(past, past + length, device="cpu").unsqueeze(0)
    if not isinstance(position_ids, Tensor) or position_ids.shape not in ((batch, length), (1, length)):
        raise ValueError(
            f"position_ids must be [batch or 1, tokens] = {[batch, length]}, for the whole sequence; got "
            f"{_shape(position_ids)}"
        )
    return position_ids.cpu()


def check_stated_documents(inputs: Inputs, starts: Tensor) -> None:
    """Flash attention would follow these arguments, and we follow position_ids."""
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        if inputs.get(name) is not None and inputs[name].tolist() != joined_boundaries(starts):
            raise ValueError(f"{name} marks other documents than position_ids; restart position_ids at each document")


def check_ids(name: str, ids: Tensor, count: int) -> None:
    """Only the rank that holds a bad id would fail on it, and leave the others waiting."""
    if ((ids < 0) | (ids >= count)).any():
        raise ValueError(f"{name} has values outside the vocabulary, 0 to {count - 1}; check the tokenizer")


def weights_sample(model: Any) -> Tensor | None:
    """Enough to expose ranks that were initialised apart, or that train without averaging their gradients."""
    weights = (model.get_input_embeddings().weight, model.base_model.norm.weight)
    whole = [w for w in weights if not (hasattr(w, "to_local") or w.is_meta)]  # not sharded or offloaded
    return torch.cat([w.detach().flatten()[-1024:].float().cpu() for w in whole]) if whole else None


def _shape(x: Any) -> str:
    return f"shape {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
