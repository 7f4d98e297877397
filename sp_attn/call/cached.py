"""A call with a `ShardedKVCache`: append the new tokens, and attend to all."""

from dataclasses import replace

import torch
from torch import Tensor

from sp_attn import kv_cache
from sp_attn.cache_storage import growing
from sp_attn.cache_storage.reserved import Reserved
from sp_attn.call.admission import Settings, admit
from sp_attn.call.explanation import Explanation, explain, explain_decode
from sp_attn.call.programs import keeps_kv_home, prepare_decode, prepare_for_cache
from sp_attn.call.request import Arguments, Request, without_quantization
from sp_attn.call.steps import WHAT_A_STEP_IS, step_for
from sp_attn.comm import agreement
from sp_attn.comm.group import Group
from sp_attn.errors import UnsupportedError
from sp_attn.mask import pattern_on
from sp_attn.plan.geometry.placement import contiguous
from sp_attn.plan.geometry.without_keys import reaches_freed
from sp_attn.plan.holders import grow
from sp_attn.plan.retention import MOST_STEP_TOKENS
from sp_attn.runtime.decode_step import DecodeStep
from sp_attn.support.devices import is_capturing
from sp_attn.support.limits import Limit


def attend_with_cache(settings: Settings, call: Arguments) -> tuple[Tensor, Tensor | None]:
    """It changes the cache and has no backward, so it runs without the operator.

    Refusals after `admit` follow from what the ranks have agreed on, so all raise alike.
    """
    group = settings.group.resolve()
    with agreement.one_at_a_time(group):
        new = admit(settings, group, call, settings.checks(call)).request
        _check_room(new, call)
        if settings.options.quantization:
            new = _exact_if_decoding(new, call)
        if step := step_for(new, kv_cache.retention_of(call.cache), group.rank):
            return _run_step(step, group, call)
        if is_capturing(call.q):
            raise UnsupportedError(
                "this call with a cache cannot be captured in a CUDA graph, since the host plans it for the cache's "
                f"present length. Only a decode step can: {WHAT_A_STEP_IS}."
            )
        return _run_planned(new, group, call)


def explain_with_cache(new: Request, call: Arguments, rank: int) -> Explanation:
    _check_room(new, call)
    if new.form.options.quantization:
        new = _exact_if_decoding(new, call)
    request = _with_cached_keys(new, call)
    step = step_for(new, kv_cache.retention_of(call.cache), rank)
    return explain_decode(request, rank, step) if step else explain(request, rank)


def _exact_if_decoding(new: Request, call: Arguments) -> Request:
    """A decode step reads each cached key once and sends none, so rounding them could only cost time."""
    assert new.queries is not None
    size, tokens = new.queries.size, new.queries.length
    is_decoding = tokens <= MOST_STEP_TOKENS if size == 1 else keeps_kv_home(_with_cached_keys(new, call))
    return without_quantization(new, size) if is_decoding else new


def _check_room(new: Request, call: Arguments) -> None:
    assert new.keys is not None
    retention, held = kv_cache.retention_of(call.cache), kv_cache.contents_of(call.cache)
    seq_len, freed = (0, 0) if held is None else (held.seq_len, held.freed)
    total = seq_len + new.keys.length
    Limit.TOKENS.check(total)
    if retention.capacity is None:
        return
    if total - retention.freed_at(total, freed) > retention.capacity:
        raise UnsupportedError(
            f"the cache holds {seq_len - freed} tokens, and {new.keys.length} more would pass its capacity of "
            f"{retention.capacity}. Nothing was appended; crop or reset it, or build it with a larger capacity."
        )
    if new.form.mask_heads not in (None, 1):
        raise UnsupportedError(
            "a cache with a capacity remembers one key_mask for all heads; pass [batch, keys], or drop capacity"
        )


def _run_step(step: DecodeStep, group: Group, call: Arguments) -> tuple[Tensor, Tensor | None]:
    shape, capturing = step.shape, is_capturing(call.q)
    if capturing and not isinstance(kv_cache.contents_of(call.cache), Reserved):
        raise UnsupportedError(
            "a cache reserves its memory at its first call, which a CUDA graph would repeat at every replay. Run the "
            "prefill and one decode step before the capture."
        )
    held = kv_cache.reserve(call.cache, group, call.k, call.v)
    seq_len, freed = held.seq_len, shape.retention.freed_run(held.freed)
    if freed[0] < freed[1] and seq_len - shape.left < freed[1]:
        raise reaches_freed(max(seq_len - shape.left, freed[0]), freed)

    used_slots = shape.slots.total if capturing else min(shape.slots.before(seq_len + shape.tokens), shape.slots.total)
    key_mask = None if call.key_mask is None else call.key_mask.flatten(1)
    out, lse = step.run(group, held.on_device, used_slots, (call.q, call.k, call.v), key_mask, call.sinks)
    if key_mask is not None:
        held.mask_heads = 1
    if capturing:
        held.note_capture()
    else:
        held.note_step(shape.tokens)
    return out, lse if call.return_lse else None


def _run_planned(new: Request, group: Group, call: Arguments) -> tuple[Tensor, Tensor | None]:
    """Nothing shows in the cache until the program has run."""
    assert new.keys is not None
    has_capacity = kv_cache.retention_of(call.cache).capacity is not None
    request = _with_cached_keys(new, call)
    if keeps_kv_home(request):
        program = prepare_decode(request, group.rank)
    else:
        program = prepare_for_cache(request, group.rank).program

    new_tokens = call.k, call.v, _key_mask(call, new.form.mask_heads)
    k, v, key_mask = new_tokens
    if request is not new or not has_capacity:
        held = kv_cache.contents_of(call.cache)
        contents = growing.appended(None if held is None else held.in_order(), group, new.keys, *new_tokens)
    if request is not new:
        k, v, key_mask = contents.in_use()
    out, lse, _ = program.forward(group, call.q, k, v, None, key_mask, call.sinks, pattern_on(call.mask, k.device))
    if has_capacity:
        kv_cache.reserve(call.cache, group, call.k, call.v).append(group, new.keys, *new_tokens)
    else:
        kv_cache.commit(call.cache, contents)
    return out, lse


def _with_cached_keys(new: Request, call: Arguments) -> Request:
    """The request for all keys so far. A first, sharded prefill is an ordinary call, and stays as it is."""
    assert new.keys is not None
    held = kv_cache.contents_of(call.cache)
    if not call.cache.seq_len and new.keys.is_sharded:
        return new
    placement, freed = (contiguous(0, new.keys.size), 0) if held is None else (held.placement, held.freed)
    return replace(new, keys=grow(placement, new.keys).whole, freed=kv_cache.retention_of(call.cache).freed_run(freed))


def _key_mask(call: Arguments, heads: int | None) -> Tensor | None:
    """Of the new tokens, [batch, heads, keys], whenever the call or the cache has one."""
    if heads is None:
        return None
    batch, keys = call.k.shape[:2]
    if call.key_mask is None:
        return call.k.new_ones(batch, heads, keys, dtype=torch.bool)
    return (call.key_mask if call.key_mask.ndim == 3 else call.key_mask.unsqueeze(1)).expand(batch, heads, keys)
