"""`scaled_dot_product_attention` on split tokens."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sp_attn import Layout
from sp_attn.comm.group import GroupRef
from sp_attn.integrations.diffusers.step import Ranks
from sp_attn.integrations.diffusers.tracking.rules import rule
from sp_attn.integrations.diffusers.tracking.tensor import Split, first_split, whole
from sp_attn.plan.geometry.placement import Placement

_TOKENS = 2  # of [batch, heads, tokens, head_dim]


@rule("scaled_dot_product_attention")
def _attention_rule(function: Any, *args: Any, **kwargs: Any) -> Any:
    ranks = first_split(args, kwargs).share.ranks
    return split_attention(ranks, ranks.attend, *args, **kwargs)


def split_attention(
    ranks: Ranks,
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Each tensor is whole or split. The result is as `query` is."""
    if any(x.ndim != 4 or (isinstance(x, Split) and x.share.dim != _TOKENS) for x in (query, key, value)):
        return NotImplemented
    mask = None if attn_mask is None else whole(attn_mask)[(None,) * (4 - attn_mask.ndim)]
    is_cross_attention = not isinstance(key, Split) and key.shape[_TOKENS] < query.shape[_TOKENS]
    if is_cross_attention or dropout_p or not _suits_sp_attention(query, key, value, mask, is_causal, enable_gqa):
        return _own_queries_to_all_keys(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)

    layout, key_layout = _layout_of(query, ranks), _layout_of(key, ranks)
    arguments: dict[str, Any] = {} if key_layout == layout else {"kv_layout": key_layout}
    if mask is not None:
        kept = mask[:, :, 0].expand(len(key), -1, key.shape[_TOKENS])
        arguments["key_mask"] = _held_like(key, kept)
    q, k, v = _held_like(query, query), _held_like(key, key), _held_like(key, value)
    out = attend(*(x.transpose(1, 2) for x in (q, k, v)), layout, scale=scale, causal=is_causal, **arguments)
    return _shared_like(query, out.transpose(1, 2))


def _suits_sp_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> bool:
    batch_and_width_match = k.shape == v.shape and len(q) == len(k)
    heads_match = grouped or q.shape[1] == k.shape[1]
    # PyTorch's causal mask starts at the first key, and ours ends at the last.
    diagonals_match = not causal or q.shape[_TOKENS] == k.shape[_TOKENS]
    masks_only_keys = mask is None or (mask.dtype == torch.bool and (mask.shape[2] == 1 or mask.stride(2) == 0))
    return batch_and_width_match and heads_match and diagonals_match and masks_only_keys


def _own_queries_to_all_keys(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    """PyTorch's own kernel, which takes any mask or bias."""
    if mask is not None and mask.shape[_TOKENS] > 1:
        mask = _held_like(q, mask)
    if causal:
        rows = _held_like(q, torch.arange(q.shape[_TOKENS], device=q.device).view(1, 1, -1, 1))
        seen = rows >= torch.arange(k.shape[_TOKENS], device=q.device)
        mask = seen if mask is None else mask.where(seen, False if mask.dtype == torch.bool else -torch.inf)
    out = functional.scaled_dot_product_attention(
        _held_like(q, q), whole(k), whole(v), mask, dropout, scale=scale, enable_gqa=grouped
    )
    return _shared_like(q, out)


def _held_like(model: Tensor, x: Tensor) -> Tensor:
    return model.share.of(x) if isinstance(model, Split) else whole(x)


def _shared_like(model: Tensor, local: Tensor) -> Tensor:
    return Split(local, model.share) if isinstance(model, Split) else local


def _layout_of(x: Tensor, ranks: Ranks) -> Layout:
    return _layout(x.share.placement if isinstance(x, Split) else None, x.shape[_TOKENS], ranks.reference)


@lru_cache(maxsize=64)
def _layout(placement: Placement | None, length: int, reference: GroupRef) -> Layout:
    if placement is None:
        return Layout.replicated(length, reference.group)
    return Layout.from_ranges(placement.owned, reference.group)
