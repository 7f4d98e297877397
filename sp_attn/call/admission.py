"""Admitting a call: validating it, or recalling that an equal one was valid, and agreeing on it with the group."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.call.options import Options
from sp_attn.call.programs import prepare
from sp_attn.call.request import Arguments, Request, describe, is_skipping, refuse_tangents
from sp_attn.comm import agreement, tokens
from sp_attn.comm.group import Group, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.kv_cache import cache_signature, is_freshly_loaded, summary
from sp_attn.layout import Layout, placement_in
from sp_attn.plan.geometry.placement import from_lengths
from sp_attn.runtime import capture
from sp_attn.runtime.autograd import BackwardCheck
from sp_attn.runtime.program import Program
from sp_attn.runtime.ring import Shared
from sp_attn.support.checks import document_boundaries

_MOST_REMEMBERED = 512
_VALID: dict[Hashable, Request] = {}


class Settings(NamedTuple):
    """All that a module is built with."""

    group: GroupRef
    options: Options
    check: bool
    timeout: float | None


def admit(settings: Settings, group: Group, call: Arguments, check: bool) -> Request:
    """`check` says whether to compare the call with the other ranks'. Without a layout they meet in any case."""
    if group.size == 1 or not (check or call.layout is None):
        return _validated(settings, group, call)
    try:
        if call.layout is None and (call.traced_gradients is not None or capture.is_capturing(call.q)):
            raise UnsupportedError(
                "under torch.compile or CUDA graph capture, a call on several ranks needs a layout, since without one "
                "the ranks exchange their lengths on the host; pass Layout.contiguous(seq_len) or Layout.from_lengths"
            )
        request = _validated(settings, group, call)
        agreed = agreement.Claim(_agreed_fields(request, call) if check else {})
    except Exception as error:
        agreement.report_failure(group, error, settings.timeout)
        raise
    if call.layout is not None:
        agreement.agree(group, agreed, None, settings.timeout)
        return request
    lengths = agreement.agree(group, agreed, (call.q.shape[1], call.k.shape[1]), settings.timeout)
    rows, keys = zip(*lengths, strict=True)
    return replace(request, queries=from_lengths(rows, group.size), keys=request.keys or from_lengths(keys, group.size))


def begin(settings: Settings, call: Arguments) -> tuple[Program, Shared]:
    """All of a call that comes before its program runs, compiled or not."""
    group = settings.group.resolve()
    request = admit(settings, group, call, is_checked(settings, call))
    return prepare(request, group.rank).program, shared_by_waves(group, request, call.key_mask, call.sinks)


def shared_by_waves(group: Group, request: Request, key_mask: Tensor | None, sinks: Tensor | None) -> Shared:
    if key_mask is not None:  # a byte per key: cheaper to share once than to send along with each block
        assert request.keys is not None
        key_mask = tokens.gather(key_mask if key_mask.ndim == 3 else key_mask.unsqueeze(1), request.keys, group, 2)
    return Shared(group, key_mask, sinks)


def backward_check(settings: Settings, group: Group, call: Arguments) -> BackwardCheck | None:
    """For the call just admitted. Ranks that ran equal calls' backwards in different orders would mix gradients."""
    if group.size == 1 or not is_checked(settings, call):
        return None
    agreed = agreement.Claim({"backward of": f"the group's checked call number {agreement.last_call(group)}"})

    def check(refusal: Exception | None) -> None:
        if refusal:
            agreement.report_failure(group, refusal, settings.timeout)
        else:
            agreement.agree(group, agreed, None, settings.timeout)

    return check


def is_checked(settings: Settings, call: Arguments) -> bool:
    return settings.check or call.tag is not None or is_freshly_loaded(call.cache)


def _validated(settings: Settings, group: Group, call: Arguments) -> Request:
    refuse_tangents(call)
    boundaries = None
    if call.cu_seqlens is not None:
        capture.refuse_boundaries_on_device(call.cu_seqlens)
        boundaries = document_boundaries(call.cu_seqlens)
    try:
        signature = _signature(settings, group, call, boundaries)
        request = _VALID.get(signature)
    except (AttributeError, TypeError):  # an argument of the wrong type, which `describe` names
        signature = request = None
    if request is None:
        request = describe(settings.options, group, call._replace(cu_seqlens=boundaries))
        if len(_VALID) >= _MOST_REMEMBERED:
            _VALID.pop(next(iter(_VALID)), None)  # the oldest, which is cheaper than keeping an order of use
        if signature is not None:
            _VALID[signature] = request
    return request


def _signature(settings: Settings, group: Group, call: Arguments, boundaries: tuple[int, ...] | None) -> Hashable:
    """All that `describe` depends on, in values that hash without running any Python."""
    q, k, v, layout, kv_layout, key_mask, _, sinks, gate, cache, timestep, _, return_lse, traced_gradients = call
    if traced_gradients is None:
        gradients = torch.is_grad_enabled() and (
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (sinks is not None and sinks.requires_grad)
            or (gate is not None and gate.requires_grad)
        )
    else:
        gradients = bool(traced_gradients)
    return (
        (settings.options.recipe, group.rank, group.size, gradients, boundaries),
        (q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device),
        (type(q), type(k), type(v), return_lse),
        None if layout is None else _layout_signature(layout, "layout", settings, group),
        None if kv_layout is None else _layout_signature(kv_layout, "kv_layout", settings, group),
        None if key_mask is None else _tensor_signature(key_mask),
        None if sinks is None else _tensor_signature(sinks),
        None if gate is None else _tensor_signature(gate),
        None if cache is None else cache_signature(cache, group),
        None if timestep is None else is_skipping(settings.options, timestep),
    )


def _layout_signature(layout: Layout, name: str, settings: Settings, group: Group) -> str:
    if layout._group.handle is not settings.group.handle:  # signatures hold no group, so compare the two now
        placement_in(layout, group, name)
    return layout._recipe


def _tensor_signature(x: Tensor) -> Hashable:
    return x.shape, x.dtype, x.device, type(x)


def _agreed_fields(request: Request, call: Arguments) -> dict[str, str]:
    """Everything that must be the same on all ranks, by the name that an error gives it."""
    form, (forward, backward, _) = request.form, request.selection
    return {
        **form.options.printed,
        "backend in use": forward.backend.name + (f" (backward: {backward.backend.name})" if backward else ""),
        "device": form.device.type,
        "dtype": str(form.dtype),
        "batch size (q.shape[0])": str(request.batch),
        "heads (q.shape[2])": str(form.heads),
        "kv_heads (k.shape[2])": str(form.kv_heads),
        "head_dim (q.shape[3])": str(form.head_dim),
        "value head_dim (v.shape[3])": str(form.value_dim),
        "layout": request.queries.summary if request.queries else "None",
        "kv_layout": request.keys.summary if request.keys and form.has_kv_layout else "None",
        "key_mask": "None" if form.mask_heads is None else f"a mask for {form.mask_heads} head(s)",
        "cu_seqlens": agreement.printed(request.boundaries),
        "sinks": "None" if call.sinks is None else "given",
        "gate": "given" if form.has_gate else "None",
        "cache": summary(call.cache) if form.has_cache else "None",
        "requires_grad": call.gradients() or "no gradients",
        "timestep": "None" if call.timestep is None else f"{float(call.timestep):.6g}",
        "skip_softmax active": str(form.skipping),
        "return_lse": str(bool(call.return_lse)),
        "tag": agreement.printed(call.tag),
    }
