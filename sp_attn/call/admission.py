"""Admitting a call: recalling that an equal one was valid, or validating it, and agreeing on it with the group."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.backends.switches import read_switches
from sp_attn.call import claims, programs
from sp_attn.call.options import Options
from sp_attn.call.request import Arguments, Request, describe, is_skipping, refuse_tangents
from sp_attn.comm import agreement
from sp_attn.comm.group import Group, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.kv_cache import cache_signature, is_freshly_loaded
from sp_attn.layout import Layout, placement_in
from sp_attn.plan.geometry.placement import from_lengths
from sp_attn.runtime.program import Program
from sp_attn.support.checks import document_boundaries
from sp_attn.support.devices import is_capturing

_NO_CLAIM = agreement.Claim({})


class Settings(NamedTuple):
    """All that a module is built with."""

    group: GroupRef
    options: Options
    check: bool
    timeout: float | None

    def checks(self, call: Arguments) -> bool:
        return self.check or call.tag is not None or is_freshly_loaded(call.cache)


class Admitted:
    """What is known about all calls that have one key. Each part is filled in when a call first needs it."""

    __slots__ = ("claim", "program", "request")

    request: Request

    def __init__(self) -> None:
        self.claim: agreement.Claim | None = None
        self.program: Program | None = None


def program_for(settings: Settings, group: Group, call: Arguments) -> Program:
    """All of a call without a cache that comes before its program runs."""
    admitted = admit(settings, group, call, settings.checks(call))
    if admitted.program is None:
        admitted.program = programs.prepare(admitted.request, group.rank).program
    return admitted.program


def number_for_backward(settings: Settings, group: Group, call: Arguments) -> int | None:
    """By which the ranks will name the call just admitted when they check its backward. None if they will not."""
    return agreement.last_call(group) if group.size > 1 and settings.checks(call) else None


def admit(settings: Settings, group: Group, call: Arguments, check: bool) -> Admitted:
    """`check` says whether to compare the call with the other ranks'. Without a layout they meet in any case."""
    if group.size == 1 or not (check or call.layout is None):
        return _validated(settings, group, call)
    try:
        if call.layout is None and (call.traced_gradients is not None or is_capturing(call.q)):
            raise UnsupportedError(
                "under torch.compile or CUDA graph capture, a call on several ranks needs a layout, since without one "
                "the ranks exchange their lengths on the host; pass Layout.contiguous(seq_len) or Layout.from_lengths"
            )
        admitted = _validated(settings, group, call)
        claim = _NO_CLAIM
        if check:
            admitted.claim = admitted.claim or claims.lasting_claim(admitted.request, call)
            claim = claims.with_passing_values(admitted.claim, call)
    except Exception as error:
        agreement.report_failure(group, error, settings.timeout)
        raise
    if call.layout is not None:
        agreement.agree(group, claim, None, settings.timeout)
        return admitted
    lengths = agreement.agree(group, claim, (call.q.shape[1], call.k.shape[1]), settings.timeout)
    return _with_lengths(admitted, tuple(map(tuple, lengths)))


def forget_calls() -> None:
    """Empty the caches, so that the next calls are planned anew."""
    for cached in (_recall, _with_lengths, programs.prepare, programs.prepare_for_cache, programs.prepare_decode):
        cached.cache_clear()


@lru_cache(maxsize=programs.MOST_PROGRAMS)
def _recall(key: Hashable) -> Admitted:
    return Admitted()


@lru_cache(maxsize=16)
def _with_lengths(without: Admitted, lengths: tuple[tuple[int, int], ...]) -> Admitted:
    """The call with contiguous shards of the ranks' (queries, keys)."""
    rows, keys = zip(*lengths, strict=True)
    size, request = len(lengths), without.request
    admitted = Admitted()
    admitted.request = replace(request, queries=from_lengths(rows, size), keys=request.keys or from_lengths(keys, size))
    return admitted


def _validated(settings: Settings, group: Group, call: Arguments) -> Admitted:
    refuse_tangents(call)
    boundaries = None if call.cu_seqlens is None else _boundaries(call.cu_seqlens)
    try:
        admitted = _recall(_key(settings, group, call, boundaries))
    except (AttributeError, TypeError, RuntimeError):  # an argument of the wrong type, which `describe` names
        admitted = Admitted()
    if not hasattr(admitted, "request"):
        admitted.request = describe(settings.options, group, call._replace(cu_seqlens=boundaries))
    return admitted


def _boundaries(cu_seqlens: Tensor) -> tuple[int, ...]:
    if is_capturing(cu_seqlens):
        raise UnsupportedError(
            "a CUDA graph is captured for fixed documents, and would ignore new values in a cu_seqlens on the GPU; "
            "pass cu_seqlens as a list of ints"
        )
    return document_boundaries(cu_seqlens)


def _key(settings: Settings, group: Group, call: Arguments, boundaries: tuple[int, ...] | None) -> Hashable:
    """All that `describe` and the lasting claim depend on, in values that hash without running any Python."""
    q, k, v = call.q, call.k, call.v
    return (
        (settings.options.recipe, group.rank, group.size, boundaries, call.return_lse),
        (q.shape, q.dtype, q.device, q.layout, q.requires_grad, type(q)),
        (k.shape, k.dtype, k.device, k.layout, k.requires_grad, type(k)),
        (v.shape, v.dtype, v.device, v.layout, v.requires_grad, type(v)),
        (torch.is_grad_enabled(), call.traced_gradients, read_switches()),
        None if call.layout is None else _layout_key(call.layout, "layout", settings, group),
        None if call.kv_layout is None else _layout_key(call.kv_layout, "kv_layout", settings, group),
        None if call.mask is None else call.mask._digest,
        None if call.key_mask is None else _tensor_key(call.key_mask),
        None if call.sinks is None else _tensor_key(call.sinks),
        None if call.gate is None else _tensor_key(call.gate),
        None if call.cache is None else cache_signature(call.cache, group),
        None if call.timestep is None else is_skipping(settings.options, call.timestep),
    )


def _layout_key(layout: Layout, name: str, settings: Settings, group: Group) -> str:
    if layout._group.handle is not settings.group.handle:  # keys hold no group, so compare the two now
        placement_in(layout, group, name)
    return layout._recipe


def _tensor_key(x: Tensor) -> Hashable:
    return x.shape, x.dtype, x.device, x.layout, x.requires_grad, type(x)
