"""Running a program, with or without a backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_attn import capture
from sp_attn.errors import UnsupportedError
from sp_attn.runners import ulysses
from sp_attn.runners.program import Program
from sp_attn.runners.ring import Attended, Shared

LSE_HAS_NO_GRADIENT = "cannot backpropagate through the LSE of return_lse=True; use lse.detach()"


BackwardCheck = Callable[[Exception | None], None]  # meets the other ranks, with this one's refusal if it has one


def run(
    program: Program, shared: Shared, q: Tensor, k: Tensor, v: Tensor, with_lse: bool, check: BackwardCheck | None
) -> tuple[Tensor, Tensor | None]:
    """The LSE is None unless asked for."""
    if program.selection.backward:
        return _Attention.apply(q, k, v, shared.sinks, (program, shared, with_lse, check))
    return forward(program, shared, q, k, v, with_lse, None)


def forward(
    program: Program, shared: Shared, q: Tensor, k: Tensor, v: Tensor, with_lse: bool, kept: list[Attended] | None
) -> tuple[Tensor, Tensor | None]:
    """`ulysses.forward`, for any strides and whichever device is current."""
    if q.is_cuda and q.get_device() != torch.cuda.current_device():
        with torch.cuda.device(q.device):  # Triton launches on the current device
            return forward(program, shared, q, k, v, with_lse, kept)
    capture.note_pass(program, "forward with return_lse" if with_lse else "forward", q)
    return ulysses.forward(program, shared, _aligned(q), _aligned(k), _aligned(v), with_lse, kept)


def backward(
    program: Program, shared: Shared, kept: list[Attended], dout: Tensor, keys: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`ulysses.backward`, likewise. Autograd has already made the device current."""
    if device := autocast_device(dout):
        with torch.autocast(device, enabled=False):
            return backward(program, shared, kept, dout, keys)
    capture.note_pass(program, "backward", dout)
    return ulysses.backward(program, shared, kept, _aligned(dout), keys)


def autocast_device(x: Any) -> str | None:
    """The type of x's device if autocast is on there. It must be off inside, where it would round our fp32 sums."""
    if not isinstance(x, Tensor):
        return None
    if x.is_cuda or x.is_cpu:
        device = "cuda" if x.is_cuda else "cpu"
    elif not torch.amp.is_autocast_available(device := x.device.type):
        return None
    return device if torch.is_autocast_enabled(device) else None


def _aligned(x: Tensor) -> Tensor:
    """`x`, copied only if kernels cannot read it in place: they need dense rows on 16-byte boundaries."""
    batch, row, head, column = x.stride()
    misaligned = ((batch | row | head) & 7 or x.data_ptr() & 15) and x.shape[3] % 8 == 0
    if column != 1 or misaligned or not (batch and row and head):
        return x.clone(memory_format=torch.contiguous_format)
    return x


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: tuple
    ) -> tuple[Tensor, Tensor | None]:
        program, shared, with_lse, ctx.check = call
        kept: list[Attended] = []
        out, lse = forward(program, shared, q, k, v, with_lse, kept)
        ctx.program, ctx.group, ctx.keys, ctx.out_shape = program, shared.group, k.shape[1], out.shape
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
        return *backward(ctx.program, Shared(ctx.group, key_mask, sinks), kept, dout, ctx.keys), None
