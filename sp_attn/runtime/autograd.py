"""Running a program, with or without a backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError
from sp_attn.runtime import capture, ulysses
from sp_attn.runtime.program import Program
from sp_attn.runtime.ring import Attended, Shared
from sp_attn.support.dtypes import autocast_device

LSE_HAS_NO_GRADIENT = "cannot backpropagate through the LSE of return_lse=True; use lse.detach()"


BackwardCheck = Callable[[Exception | None], None]  # meets the other ranks, with this one's refusal if it has one


def run(
    program: Program, shared: Shared, inputs: Sequence[Tensor], with_lse: bool, check: BackwardCheck | None
) -> tuple[Tensor, Tensor | None]:
    """`inputs` are q, k, v and, if there is one, the gate. The LSE is None unless asked for."""
    if program.selection.backward:
        return _Attention.apply((program, shared, with_lse, check), shared.sinks, *inputs)
    return forward(program, shared, inputs, with_lse, None)


def forward(
    program: Program, shared: Shared, inputs: Sequence[Tensor], with_lse: bool, kept: list[Attended] | None
) -> tuple[Tensor, Tensor | None]:
    """`ulysses.forward`, for any strides and whichever device is current."""
    q = inputs[0]
    if q.is_cuda and q.get_device() != torch.cuda.current_device():
        with torch.cuda.device(q.device):  # Triton launches on the current device
            return forward(program, shared, inputs, with_lse, kept)
    capture.note_pass(program, "forward with return_lse" if with_lse else "forward", q)
    try:
        return ulysses.forward(program, shared, list(map(_aligned, inputs)), with_lse, kept)
    except RuntimeError as error:
        _advise_on_memory(error, program)
        raise


def backward(
    program: Program, shared: Shared, kept: list[Attended], dout: Tensor, keys: int
) -> tuple[list[Tensor], Tensor | None]:
    """`ulysses.backward`, likewise. Autograd has already made the device current."""
    if device := autocast_device(dout):
        with torch.autocast(device, enabled=False):
            return backward(program, shared, kept, dout, keys)
    capture.note_pass(program, "backward", dout)
    try:
        return ulysses.backward(program, shared, kept, _aligned(dout), keys)
    except RuntimeError as error:
        _advise_on_memory(error, program)
        raise


def _advise_on_memory(error: RuntimeError, program: Program) -> None:
    """The error keeps its type, so that callers' handlers still catch it. The CPU's allocator has none of its own."""
    if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        error.args = (f"{error}\n{program.memory_advice()}",)


def _aligned(x: Tensor) -> Tensor:
    """`x`, copied only if kernels cannot read it in place: they need dense rows on 16-byte boundaries."""
    batch, row, head, column = x.stride()
    misaligned = ((batch | row | head) & 7 or x.data_ptr() & 15) and x.shape[3] % 8 == 0
    if column != 1 or misaligned or not (batch and row and head):
        return x.clone(memory_format=torch.contiguous_format)
    return x


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, sinks: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        program, shared, with_lse, ctx.check = call
        kept: list[Attended] = []
        out, lse = forward(program, shared, inputs, with_lse, kept)
        ctx.program, ctx.group, ctx.keys, ctx.out_shape = program, shared.group, inputs[1].shape[1], out.shape
        ctx.save_for_backward(shared.key_mask, sinks, *(tensor for wave in kept for tensor in wave))
        ctx.set_materialize_grads(False)  # so that a gradient of the LSE can be told from none
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        refusal = None
        if dlse is not None:
            refusal = UnsupportedError(LSE_HAS_NO_GRADIENT)
        elif torch.is_grad_enabled():
            refusal = UnsupportedError("attention has no second derivative; drop create_graph=True")
        if ctx.check:
            ctx.check(refusal)
        if refusal:
            raise refusal
        key_mask, sinks, *saved = ctx.saved_tensors
        width = len(Attended._fields)
        kept = [Attended(*saved[start : start + width]) for start in range(0, len(saved), width)]
        dout = kept[0].q.new_zeros(ctx.out_shape) if dout is None else dout
        gradients, dsinks = backward(ctx.program, Shared(ctx.group, key_mask, sinks), kept, dout, ctx.keys)
        return None, dsinks, *gradients
