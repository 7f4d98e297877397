"""A call with a `ShardedKVCache`: append the new tokens, and attend to all."""

from dataclasses import replace

import torch
from torch import Tensor

from sp_attn import kv_cache
from sp_attn.call.admission import Settings, admit, is_checked, shared_by_waves
from sp_attn.call.programs import keeps_kv_home, prepare, prepare_decode
from sp_attn.call.request import Arguments, Request
from sp_attn.errors import UnsupportedError
from sp_attn.plan.holders import grow
from sp_attn.runtime import autograd, decode
from sp_attn.runtime.capture import is_capturing
from sp_attn.runtime.ring import Shared


def attend_with_cache(settings: Settings, call: Arguments) -> tuple[Tensor, Tensor | None]:
    if is_capturing(call.q):
        raise UnsupportedError("a call with a cache cannot be captured in a CUDA graph: its lengths change each time")
    group, cache = settings.group.resolve(), call.cache
    new = admit(settings, group, call, is_checked(settings, call))
    assert new.queries is not None and new.keys is not None
    request = with_cached_keys(new, call)
    decodes = keeps_kv_home(request)
    program = prepare_decode(request, group.rank) if decodes else prepare(request, group.rank).program

    q, k, v, key_mask = call.q, call.k, call.v, _key_mask(call, new.form.mask_heads)
    contents = kv_cache.appended(cache, group, new.keys, k, v, key_mask)
    if request is not new:
        k, v, key_mask = contents.in_use()
    result: tuple[Tensor, Tensor | None]
    if decodes:
        result = decode.forward(program, Shared(group, key_mask, call.sinks), new.queries, q, k, v)
    else:
        shared = shared_by_waves(group, request, key_mask, call.sinks)
        result = autograd.forward(program, shared, (q, k, v), call.return_lse, None)
    kv_cache.commit(cache, contents)
    return result[0], result[1] if call.return_lse else None


def with_cached_keys(new: Request, call: Arguments) -> Request:
    """The request for all keys so far. A first, sharded prefill is an ordinary call, and stays as it is."""
    assert new.keys is not None
    held = kv_cache.placement_of(call.cache, new.keys.size)
    if not held.length and new.keys.is_sharded:
        return new
    return replace(new, keys=grow(held, new.keys).whole)


def _key_mask(call: Arguments, heads: int | None) -> Tensor | None:
    """Of the new tokens, [batch, heads, keys], whenever the call or the cache has one."""
    if heads is None:
        return None
    batch, keys = call.k.shape[:2]
    if call.key_mask is None:
        return call.k.new_ones(batch, heads, keys, dtype=torch.bool)
    return (call.key_mask if call.key_mask.ndim == 3 else call.key_mask.unsqueeze(1)).expand(batch, heads, keys)
