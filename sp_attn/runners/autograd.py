"""Running a program, with or without a backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_attn.comm.group import Group
from sp_attn.errors import UnsupportedError
from sp_attn.runners import ulysses
from sp_attn.runners.program import Program
from sp_attn.runners.ring import Attended, Shared


def run(
    program: Program,
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """`key_mask` is that of all keys. The LSE is None unless asked for."""
    if q.is_cuda and q.device.index != torch.cuda.current_device():
        with torch.cuda.device(q.device):  # Triton launches on the current device
            return run(program, group, q, k, v, key_mask, sinks, with_lse)
    if program.selection.backward:
        return _Attention.apply(q, k, v, sinks, key_mask, program, group, with_lse)
    shared = Shared(group, key_mask, sinks)
    return ulysses.forward(program, shared, _aligned(q), _aligned(k), _aligned(v), with_lse, None)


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
        shared = Shared(group, key_mask, sinks)
        result = ulysses.forward(program, shared, _aligned(q), _aligned(k), _aligned(v), with_lse, kept)
        ctx.program, ctx.group, ctx.keys = program, group, k.shape[1]
        ctx.save_for_backward(key_mask, sinks, *(tensor for wave in kept for tensor in wave))
        ctx.set_materialize_grads(False)  # so that a gradient of the LSE can be told from none
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlse is not None:
            raise UnsupportedError("cannot backpropagate through the LSE of return_lse=True; use lse.detach()")
        key_mask, sinks, *saved = ctx.saved_tensors
        width = len(Attended._fields)
        kept = [Attended(*saved[start : start + width]) for start in range(0, len(saved), width)]
        shared = Shared(ctx.group, key_mask, sinks)
        return *ulysses.backward(ctx.program, shared, kept, _aligned(dout), ctx.keys), None, None, None, None
