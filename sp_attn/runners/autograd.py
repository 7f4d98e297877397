"""Running a program, with or without a backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_attn import capture
from sp_attn.comm.group import Group
from sp_attn.errors import UnsupportedError
from sp_attn.runners import ulysses
from sp_attn.runners.program import Program
from sp_attn.runners.ring import Attended, Shared

LSE_HAS_NO_GRADIENT = "cannot backpropagate through the LSE of return_lse=True; use lse.detach()"


def run(
    program: Program, shared: Shared, q: Tensor, k: Tensor, v: Tensor, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """The LSE is None unless asked for."""
    if program.selection.backward:
        return _Attention.apply(q, k, v, shared.sinks, shared.key_mask, program, shared.group, with_lse)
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
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        key_mask: Tensor | None,
        program: Program,
        group: Group,
        with_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        kept: list[Attended] = []
        result = forward(program, Shared(group, key_mask, sinks), q, k, v, with_lse, kept)
        ctx.program, ctx.group, ctx.keys = program, group, k.shape[1]
        ctx.save_for_backward(key_mask, sinks, *(tensor for wave in kept for tensor in wave))
        ctx.set_materialize_grads(False)  # so that a gradient of the LSE can be told from none
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlse is not None:
            raise UnsupportedError(LSE_HAS_NO_GRADIENT)
        key_mask, sinks, *saved = ctx.saved_tensors
        width = len(Attended._fields)
        kept = [Attended(*saved[start : start + width]) for start in range(0, len(saved), width)]
        shared = Shared(ctx.group, key_mask, sinks)
        return *backward(ctx.program, shared, kept, dout, ctx.keys), None, None, None, None
