"""A call with a `ShardedKVCache`: append the new tokens, and attend to all."""

from dataclasses import replace

import torch
from torch import Tensor

from sp_attn import kv_cache
from sp_attn.call.admission import Settings, admit
from sp_attn.call.programs import keeps_kv_home, prepare_decode, prepare_for_cache
from sp_attn.call.request import Arguments, Request
from sp_attn.comm import agreement
from sp_attn.errors import UnsupportedError
from sp_attn.plan.holders import grow
from sp_attn.support.devices import is_capturing


def attend_with_cache(settings: Settings, call: Arguments) -> tuple[Tensor, Tensor | None]:
    """It changes the cache and has no backward, so it runs its program without the operator."""
    if is_capturing(call.q):
        raise UnsupportedError("a call with a cache cannot be captured in a CUDA graph: its lengths change each time")
    group = settings.group.resolve()
    with agreement.one_at_a_time(group):
        new = admit(settings, group, call, settings.checks(call)).request
        assert new.keys is not None
        request = with_cached_keys(new, call)
        if keeps_kv_home(request):
            program = prepare_decode(request, group.rank)
        else:
            program = prepare_for_cache(request, group.rank).program

        k, v, key_mask = call.k, call.v, _key_mask(call, new.form.mask_heads)
        contents = kv_cache.appended(call.cache, group, new.keys, k, v, key_mask)
        if request is not new:
            k, v, key_mask = contents.in_use()
        out, lse, _ = program.forward(group, call.q, k, v, None, key_mask, call.sinks)
        kv_cache.commit(call.cache, contents)
    return out, lse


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
