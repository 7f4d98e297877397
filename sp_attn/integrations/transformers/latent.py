"""Latent attention. A layer's keys and values stay compressed until attention knows which of them this rank needs."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn import ShardedKVCache, SPAttention, kv_cache
from sp_attn.cache_storage.growing import Contents
from sp_attn.comm.group import Group, GroupRef
from sp_attn.comm.heads import even_shares, to_heads, to_tokens
from sp_attn.integrations.token_mixing import forward_hooks
from sp_attn.integrations.transformers.current import current, is_probing
from sp_attn.integrations.transformers.state import IMPLEMENTATION
from sp_attn.layout import placement_in

# Here tensors are [batch, tokens, heads, dim]. The latent and the rotary part of the keys have one head each.
Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # a layer's own, with heads before tokens

_DEFERS = "_sp_attn_defers_expansion"


def install(decoder: nn.Module) -> None:
    module: Any
    for module in decoder.modules():
        if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"):
            vars(module)["expand_kv"] = partial(_expand_or_defer, module, module.expand_kv)


def is_deferred(module: nn.Module) -> bool:
    """Whether the layer hands attention its latent in place of keys and values."""
    return vars(module).get(_DEFERS, False)


def note_attention(module: nn.Module, expanded: tuple[Tensor, ...], k: Tensor, v: Tensor) -> None:
    """For the probe. Only a layer that passes what it `expanded` straight to attention can leave that to us."""
    if "expand_kv" in vars(module):
        vars(module)[_DEFERS] = bool(expanded) and expanded[0] is k and expanded[1] is v


def _expand_or_defer(module: Any, stock: Expand, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    # The probe's first run expands here, and its second defers. So a layer that also reads its keys shows.
    if is_probing() and current().indices is None:
        current().expanded = stock(latent, rotary)
        return current().expanded
    if is_deferred(module) and module.config._attn_implementation == IMPLEMENTATION:
        return latent, rotary
    return stock(latent, rotary)


def expand(module: Any, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return _expand_with(module.expand_kv.args[1], latent, rotary)


def _expand_with(stock: Expand, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    tokens = latent.shape[1]
    if not tokens:  # the layer's code cannot run on none
        latent, rotary = (x.new_zeros(len(x), 1, *x.shape[2:]) for x in (latent, rotary))
    k, v = stock(latent.transpose(1, 2), rotary.transpose(1, 2))
    return k.transpose(1, 2)[:, :tokens], v.transpose(1, 2)[:, :tokens]


def expanded_cache(module: Any, cache: ShardedKVCache, step: Any) -> ShardedKVCache:
    """For one call. Like the stock layer, it expands all cached tokens anew, but only those on this rank."""
    room = step.layout.seq_len if step.is_decoding else 0  # so that appending copies nothing

    def expanded(held: Contents) -> Contents:
        compressed = (nn.functional.pad(x, (0, 0, 0, 0, 0, room)) for x in held.in_use()[:2])
        k, v = expand(module, *compressed)
        return held._replace(k=k, v=v)

    return kv_cache.view(cache, step.state.group.resolve(), expanded)


def is_fewer_bytes(module: Any, q: Tensor, latent: Tensor, rotary: Tensor, group: GroupRef) -> bool:
    """For each token, a rank receives either the whole latent, or the keys and values of its own heads."""
    heads, head_dim = q.shape[2:]
    ranks = group.resolve().size
    expanded = heads // ranks * (head_dim + module.v_head_dim)
    return heads % ranks == 0 and latent.shape[3] + rotary.shape[3] < expanded


def attend_by_heads(module: Any, alone: SPAttention, tensors: tuple[Tensor, Tensor, Tensor], step: Any) -> Tensor:
    """Ulysses, in which every rank gets the whole latent and expands its own heads. `alone` runs on this rank only."""
    q, latent, rotary = tensors
    layout, group = step.layout, step.state.group.resolve()
    placement, shares = placement_in(layout, group, "layout"), even_shares(q.shape[2], group)
    both = layout.gather(torch.cat([latent, rotary.to(latent.dtype)], dim=3))
    latent, rotary = both.tensor_split([latent.shape[3]], dim=3)
    k, v = _expand_own_heads(module, latent, rotary, group)
    key_mask = None if step.key_mask is None else step.valid.to(q.device)
    out = alone(to_heads(q, placement, shares, group), k, v, key_mask=key_mask, cu_seqlens=step.cu_seqlens)
    return to_tokens(out, placement, shares, group)


def _expand_own_heads(module: Any, latent: Tensor, rotary: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    projection = module.kv_b_proj
    if _is_plain(projection) and type(module).expand_kv.__module__.startswith("transformers."):
        weight = projection.weight.chunk(group.size)[group.rank]
        bias = None if projection.bias is None else projection.bias.chunk(group.size)[group.rank]
        twin = copy(module)  # whose projection has only this rank's heads
        vars(twin)["kv_b_proj"] = partial(nn.functional.linear, weight=weight, bias=bias)
        return _expand_with(partial(type(module).expand_kv, twin), latent, rotary)

    # Adapters, hooks and quantized weights give all heads or none. In runs of tokens that takes little memory.
    keys, values = [], []
    for run in zip(latent.tensor_split(group.size, 1), rotary.tensor_split(group.size, 1), strict=True):
        k, v = (x.chunk(group.size, dim=2)[group.rank].clone() for x in expand(module, *run))
        keys.append(k)
        values.append(v)
    return torch.cat(keys, dim=1), torch.cat(values, dim=1)


def _is_plain(projection: nn.Module) -> bool:
    is_unwrapped = type(projection) is nn.Linear and "forward" not in vars(projection) and not forward_hooks(projection)
    return is_unwrapped and type(projection.weight) in (Tensor, nn.Parameter)
