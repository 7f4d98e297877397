"""The operator `sp_attn::forward`, and `sp_attn::backward` for its gradients.

Every call without a cache goes through them, eager or compiled. So a compiler, or a policy of selective checkpointing,
sees attention whole, and never the kernels and transfers inside it.

An operator takes only tensors, numbers and strings. An eager call is admitted first, and passes the number under
which it waits in `_EAGER`. A compiled graph may run in another process, so it passes the call's whole description
(see `traced`), and the call is admitted when the graph runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn.call import claims, traced
from sp_attn.call.admission import Settings, program_for
from sp_attn.call.request import Arguments
from sp_attn.comm import agreement
from sp_attn.comm.group import Group
from sp_attn.errors import RankMismatchError, UnsupportedError
from sp_attn.runtime import state
from sp_attn.runtime.program import Program
from sp_attn.support import tracing

_LSE_HAS_NO_GRADIENT = "cannot backpropagate through the LSE of return_lse=True; use lse.detach()"
_TENSOR_NAMES = ("q", "k", "v", "gate", "key_mask", "sinks")  # the forward's first arguments

_LIBRARY = torch.library.Library("sp_attn", "DEF")
# Inductor's CUDA graphs would skip our work on the host, and take a program's tables for leaked memory.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)
_LIBRARY.define(
    "forward(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? key_mask, Tensor? sinks, bool return_lse, int eager, "
    f"{traced.SCHEMA}) -> (Tensor out, Tensor? lse, Tensor[] kept)",
    tags=_TAGS,
)
_LIBRARY.define(
    "backward(Tensor dout, Tensor[] saved, Tensor? sinks, SymInt[] k_shape, bool has_gate, int eager, "
    'str recipe="", Tensor? dlse=None) -> Tensor[]',
    tags=_TAGS,
)
_FORWARD = torch.ops.sp_attn.forward.default
_BACKWARD = torch.ops.sp_attn.backward.default


class _EagerCall(NamedTuple):
    program: Program
    group: Group
    number: int | None  # among the group's checked calls; None if its backward is not checked
    timeout: float | None


_EAGER: dict[int, _EagerCall] = {}  # by id, while an operator runs
_TRACED = 0  # in place of such an id


def attend(settings: Settings, call: Arguments) -> tuple[Tensor, Tensor | None]:
    """An eager call. Returns the output and, if asked for, the LSE."""
    group = settings.group.resolve()
    tensors = call.q, call.k, call.v, call.gate, call.key_mask, call.sinks
    with agreement.one_at_a_time(group):
        program = program_for(settings, group, call)
        has_backward = program.passes.backward is not None
        is_checked = has_backward and group.size > 1 and settings.checks(call)
        eager = _EagerCall(program, group, agreement.last_call(group) if is_checked else None, settings.timeout)
        if has_backward:
            return _Differentiable.apply(eager, (bool(call.return_lse),), *tensors)
        out, lse, _ = _call_operator(_FORWARD, eager, (*tensors, bool(call.return_lse)))
        return out, lse


def attend_in_graph(recipe: str, call: Arguments) -> tuple[Tensor, Tensor | None]:
    """What the compiler traces in place of `attend`."""
    description = traced.describe(recipe, call)
    tensors = call.q, call.k, call.v, call.gate, call.key_mask, call.sinks
    out, lse, _ = _FORWARD(*tensors, bool(call.return_lse), _TRACED, *description)
    return out, lse


def _call_operator(operator: Any, eager: _EagerCall | None, arguments: tuple, description: tuple = ()) -> Any:
    with tracing.below_autograd():
        if eager is None:
            return operator(*arguments, _TRACED, *description)
        _EAGER[id(eager)] = eager
        try:
            return operator(*arguments, id(eager))
        finally:
            del _EAGER[id(eager)]


# What the operators do


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    eager: int,
    *description: Any,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    if eager != _TRACED:
        program, group, _, _ = _EAGER[eager]
        return program.forward(group, q, k, v, gate, key_mask, sinks)

    call = Arguments(q, k, v, key_mask=key_mask, sinks=sinks, gate=gate, return_lse=return_lse)
    settings, call = traced.restore(traced.Description(*description), call)
    group = settings.group.resolve()
    with agreement.one_at_a_time(group):
        program = program_for(settings, group, call)
        out, lse, kept = program.forward(group, q, k, v, gate, key_mask, sinks)
    if program.passes.backward:
        kept = state.pack(program, {"q": q, "k": k, "v": v, "gate": gate, "out": out}, kept)
    return _dense(out), lse, kept


def _backward(
    dout: Tensor,
    saved: list[Tensor],
    sinks: Tensor | None,
    k_shape: Sequence[int],
    has_gate: bool,
    eager: int,
    recipe: str = "",
    dlse: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of q, k and v, then those of the gate and the sinks where the call has them."""
    if eager != _TRACED:
        program, group, _, _ = _EAGER[eager]
        return _gradients(program, group, dout, saved, sinks)

    program, saved = state.unpack(*saved)
    group = traced.settings_of(recipe).group.resolve()
    with agreement.one_at_a_time(group):
        gradients = _gradients(program, group, dout, saved, sinks)
    if dlse is not None and dlse.any():  # a graph passes zeros for an output that the loss does not use
        raise UnsupportedError(_LSE_HAS_NO_GRADIENT)
    return [_dense(gradient) for gradient in gradients]


def _gradients(program: Program, group: Group, dout: Tensor, saved: list[Tensor], sinks: Tensor | None) -> list[Tensor]:
    """`saved` has the tensors that the program borrows from its caller, and then those that it kept."""
    inputs = dict(zip(program.borrowed, saved, strict=False), dout=dout)
    if sinks is not None:
        inputs["sinks"] = sinks
    gradients = program.backward(group, inputs, saved[len(program.borrowed) :])
    if sinks is not None:
        gradients["sinks"] = gradients["sinks"].to(sinks.dtype)
    return [gradients[name] for name in _TENSOR_NAMES if name in gradients]


def _dense(x: Tensor) -> Tensor:
    """As the compiler expects a result: contiguous, and at the start of its storage."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()


# What the compiler knows of them


def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, gate: Any, key_mask: Any, sinks: Any, return_lse: bool, eager: int, *rest: Any
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    shape = q.shape  # sliced, so that a wrong number of dimensions gets as far as its error
    out = q.new_empty((*shape[:-1], *v.shape[-1:]))
    lse = q.new_empty((*shape[:1], *shape[2:3], *shape[1:2]), dtype=torch.float32) if return_lse else None
    if not traced.Description(*rest).gradients:
        return out, lse, []
    flat = q.new_empty(tracing.size_known_at_run_time(), dtype=torch.uint8)  # the schedule decides
    return out, lse, [flat, torch.empty(1, dtype=torch.int64, device="cpu")]


def _backward_shapes(
    dout: Tensor, saved: Any, sinks: Tensor | None, k_shape: Sequence[int], has_gate: bool, *rest: Any
) -> list[Tensor]:
    q_shape = (*dout.shape[:-1], k_shape[-1])
    v_shape = (*k_shape[:-1], dout.shape[-1])
    gradients = [dout.new_empty(shape) for shape in (q_shape, k_shape, v_shape, *[q_shape] * has_gate)]
    return gradients if sinks is None else [*gradients, sinks.new_empty(sinks.shape)]


# What autograd knows of them


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eager: _EagerCall | None, rest: tuple, *tensors: Any) -> tuple[Tensor | None, ...]:
        """`rest` is return_lse, and then a traced call's description."""
        out, lse, kept = _call_operator(_FORWARD, eager, (*tensors, rest[0]), rest[1:])
        callers = dict(zip(_TENSOR_NAMES, tensors, strict=True), out=out)
        borrowed = [callers[name] for name in eager.program.borrowed] if eager else []
        ctx.save_for_backward(callers["sinks"], *borrowed, *kept)
        ctx.eager = eager
        ctx.recipe = "" if eager else traced.Description(*rest[1:]).recipe
        ctx.has_gate = callers["gate"] is not None
        ctx.k_shape = callers["k"].shape
        ctx.zeros_like_out = out.shape, out.dtype, out.device
        ctx.set_materialize_grads(False)  # so that a gradient of the LSE can be told from none
        return (out, lse) if eager else (out, lse, *kept)  # the compiler must see all that the operator returns

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if ctx.eager is None:
            return _differentiate(ctx, ctx.saved_tensors, dout, dlse)
        # Whatever stops one rank's backward is told to the others, before any of them starts a transfer.
        _, group, number, timeout = ctx.eager
        try:
            saved = _saved_tensors(ctx, dlse)
        except Exception as error:
            if number is not None and not isinstance(error, RankMismatchError):  # which all ranks have already
                agreement.report_failure(group, error, timeout)
            raise
        with agreement.one_at_a_time(group):
            if number is not None:
                agreement.agree(group, claims.backward_claim(number), None, timeout)
            return _differentiate(ctx, saved, dout, dlse)


def _saved_tensors(ctx: Any, dlse: Tensor | None) -> tuple[Tensor, ...]:
    saved = ctx.saved_tensors  # which raises if one was edited in place, and recomputes under checkpointing
    if dlse is not None:
        raise UnsupportedError(_LSE_HAS_NO_GRADIENT)
    if torch.is_grad_enabled():
        raise UnsupportedError("attention has no second derivative; drop create_graph=True")
    return saved


def _differentiate(
    ctx: Any, saved: Sequence[Tensor], dout: Tensor | None, dlse: Tensor | None
) -> tuple[Tensor | None, ...]:
    sinks, *others = saved
    if dout is None:
        shape, dtype, device = ctx.zeros_like_out
        dout = torch.zeros(shape, dtype=dtype, device=device)
    arguments = dout, others, sinks, ctx.k_shape, ctx.has_gate
    dq, dk, dv, *rest = _call_operator(_BACKWARD, ctx.eager, arguments, (ctx.recipe, dlse))
    dgate = rest[0] if ctx.has_gate else None
    dsinks = None if sinks is None else rest[-1]
    return None, None, dq, dk, dv, dgate, None, dsinks


def _forward_with_autograd(*arguments: Any) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """For a traced call. An eager one knows from its program whether it has a backward, and skips this."""
    tensors, (return_lse, _, *description) = arguments[:6], arguments[6:]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        out, lse, *kept = _Differentiable.apply(None, (return_lse, *description), *tensors)
        return out, lse, kept
    return _call_operator(_FORWARD, None, (*tensors, return_lse), tuple(description))


_LIBRARY.impl("forward", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("backward", _backward, "CompositeExplicitAutograd")
_LIBRARY.impl("forward", _forward_with_autograd, "Autograd")
_LIBRARY.impl("backward", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_FORWARD, _forward_shapes, lib=_LIBRARY)
torch.library.register_fake(_BACKWARD, _backward_shapes, lib=_LIBRARY)
