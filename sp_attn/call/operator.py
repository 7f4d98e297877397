"""The operator `sp_attn::forward`, and `sp_attn::backward` for its gradients.

Every call without a cache goes through them, eager or compiled. So a compiler, or a policy of selective checkpointing,
sees attention whole, and never the kernels and transfers inside it.

An operator takes only tensors, numbers and strings. An eager call is admitted first, and passes the id under which it
waits in `_EAGER`. A compiled graph may run in another process, so it passes the call's whole description (see
`traced`), and the call is admitted when the graph runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn.call import claims, traced
from sp_attn.call.admission import number_for_backward, program_for
from sp_attn.call.request import Arguments
from sp_attn.comm import agreement
from sp_attn.comm.group import Group
from sp_attn.errors import UnsupportedError
from sp_attn.runtime import state
from sp_attn.runtime.program import FOR_BOTH_PASSES, Program
from sp_attn.support import tracing

LSE_HAS_NO_GRADIENT = "cannot backpropagate through the LSE of return_lse=True; use lse.detach()"
TRACED = 0  # in place of an eager call's id

LIBRARY = torch.library.Library("sp_attn", "DEF")
# Inductor's CUDA graphs would skip our work on the host, and take a program's tables for leaked memory.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)
LIBRARY.define(
    "forward(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? key_mask, Tensor? sinks, Tensor? pattern, "
    f"Tensor? seed, bool return_lse, int eager, {traced.SCHEMA}) -> (Tensor out, Tensor? lse, Tensor[] kept)",
    tags=_TAGS,
)
LIBRARY.define(
    "backward(Tensor dout, Tensor[] saved, Tensor? sinks, Tensor? pattern, Tensor? seed, SymInt[] k_shape, "
    'bool has_gate, int eager, str recipe="", Tensor? dlse=None) -> Tensor[]',
    tags=_TAGS,
)
FORWARD = torch.ops.sp_attn.forward.default
BACKWARD = torch.ops.sp_attn.backward.default


class Tensors(NamedTuple):
    """The forward's first arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    key_mask: Tensor | None
    sinks: Tensor | None
    pattern: Tensor | None  # of a `Mask`
    seed: Tensor | None  # of dropout


class EagerCall(NamedTuple):
    program: Program
    group: Group
    number: int | None  # among the group's checked calls; None if its backward is not checked
    timeout: float | None


_EAGER: dict[int, EagerCall] = {}  # by id, while an operator runs


def call_eagerly(operator: Any, call: EagerCall, *arguments: Any) -> Any:
    """`arguments` are the operator's before `eager`."""
    _EAGER[id(call)] = call
    try:
        with tracing.below_autograd():
            return operator(*arguments, id(call))
    finally:
        del _EAGER[id(call)]


class Shapes(NamedTuple):
    """What autograd keeps of a forward, beside tensors, to call the backward."""

    k_shape: torch.Size
    has_gate: bool
    out_shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensors: Tensors, out: Tensor) -> "Shapes":
        return cls(tensors.k.shape, tensors.gate is not None, out.shape, out.dtype, out.device)

    def backward_arguments(self, dout: Tensor | None, sinks: Any, pattern: Any, seed: Any, *saved: Tensor) -> tuple:
        """Those before `eager`."""
        if dout is None:
            dout = torch.zeros(self.out_shape, dtype=self.dtype, device=self.device)
        return dout, list(saved), sinks, pattern, seed, self.k_shape, self.has_gate

    def by_tensor(self, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
        """The backward's results, one for each of `Tensors`."""
        dq, dk, dv, *rest = gradients
        dgate = rest.pop(0) if self.has_gate else None
        dsinks = rest.pop() if rest else None
        return dq, dk, dv, dgate, None, dsinks, None, None


# What the operators do


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    pattern: Tensor | None,
    seed: Tensor | None,
    return_lse: bool,
    eager: int,
    *description: Any,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    if eager != TRACED:
        program, group, _, _ = _EAGER[eager]
        return program.forward(group, q, k, v, gate, key_mask, sinks, pattern, seed)

    call = Arguments(q, k, v, key_mask=key_mask, sinks=sinks, gate=gate, return_lse=return_lse)
    settings, call = traced.restore(traced.Description(*description), call)
    group = settings.group.resolve()
    with agreement.one_at_a_time(group):
        program = program_for(settings, group, call)
        out, lse, kept = program.forward(group, q, k, v, gate, key_mask, sinks, pattern, seed)
        if program.passes.backward:
            callers = {"q": q, "k": k, "v": v, "gate": gate, "out": out}
            kept = state.pack(program, number_for_backward(settings, group, call), callers, kept)
    return _dense(out), lse, kept


def _backward(
    dout: Tensor,
    saved: list[Tensor],
    sinks: Tensor | None,
    pattern: Tensor | None,
    seed: Tensor | None,
    k_shape: Sequence[int],
    has_gate: bool,
    eager: int,
    recipe: str = "",
    dlse: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of q, k and v, then those of the gate and the sinks where the call has them."""
    if eager != TRACED:
        program, group, _, _ = _EAGER[eager]
        return _gradients(program, group, dout, saved, sinks, pattern, seed)

    program, number, saved = state.unpack(*saved)
    settings = traced.settings_of(recipe)
    group = settings.group.resolve()
    with agreement.one_at_a_time(group):
        if number is not None:
            agreement.agree(group, claims.backward_claim(number), None, settings.timeout)
        gradients = _gradients(program, group, dout, saved, sinks, pattern, seed)
    if dlse is not None and dlse.any():  # a graph passes zeros for an output that the loss does not use
        raise UnsupportedError(LSE_HAS_NO_GRADIENT)
    return [_dense(gradient) for gradient in gradients]


def _gradients(
    program: Program, group: Group, dout: Tensor, saved: list[Tensor], *others: Tensor | None
) -> list[Tensor]:
    """`saved` has the tensors that the program borrows from its caller, and then those that it kept."""
    inputs = dict(zip(program.borrowed, saved, strict=False), dout=dout)
    for name, x in zip(FOR_BOTH_PASSES, others, strict=True):
        if x is not None:
            inputs[name] = x
    gradients = program.backward(group, inputs, saved[len(program.borrowed) :])
    if "sinks" in inputs:
        gradients["sinks"] = gradients["sinks"].to(inputs["sinks"].dtype)
    return [gradients[name] for name in Tensors._fields if name in gradients]


def _dense(x: Tensor) -> Tensor:
    """As the compiler expects a result: contiguous, and at the start of its storage."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()


# What the compiler knows of them


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    q, _, v = arguments[:3]
    return_lse, _, *rest = arguments[len(Tensors._fields) :]
    shape = q.shape  # sliced, so that a wrong number of dimensions gets as far as its error
    out = q.new_empty((*shape[:-1], *v.shape[-1:]))
    lse = q.new_empty((*shape[:1], *shape[2:3], *shape[1:2]), dtype=torch.float32) if return_lse else None
    if not traced.Description(*rest).gradients:
        return out, lse, []
    flat = q.new_empty(tracing.size_known_at_run_time(), dtype=torch.uint8)  # the schedule decides
    return out, lse, [flat, torch.empty(state.TICKET_LENGTH, dtype=torch.int64, device="cpu")]


def _backward_shapes(
    dout: Tensor, saved: Any, sinks: Any, pattern: Any, seed: Any, k_shape: Sequence[int], has_gate: bool, *rest: Any
) -> list[Tensor]:
    q_shape = (*dout.shape[:-1], k_shape[-1])
    v_shape = (*k_shape[:-1], dout.shape[-1])
    gradients = [dout.new_empty(shape) for shape in (q_shape, k_shape, v_shape, *[q_shape] * has_gate)]
    return gradients if sinks is None else [*gradients, sinks.new_empty(sinks.shape)]


LIBRARY.impl("forward", _forward, "CompositeExplicitAutograd")
LIBRARY.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(FORWARD, _forward_shapes, lib=LIBRARY)
torch.library.register_fake(BACKWARD, _backward_shapes, lib=LIBRARY)
# Other ranks wait for a call even where its result is empty or unused, so the compiler must never drop one.
torch.fx.node.has_side_effect(FORWARD)
torch.fx.node.has_side_effect(BACKWARD)
