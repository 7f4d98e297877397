"""Running the harness's cases through a wrapper, such as `torch.compile` or checkpointing."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import torch

from sp_attn import SPAttention
from tests import oracle
from tests.distributed import harness

LENGTH = 64  # one for all tests, since cuDNN plans each new shape


class Block(torch.nn.Module):
    """Attention between operations that cancel exactly, so that the oracle for attention is the block's too."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, q, k, v, layout, **arguments):
        out, lse = self.attention(-q, -k, v * 2, layout, **arguments)
        return out / 2, lse.detach()


def check_wrapped(case, device, wrap, seed=0):
    """`harness.check` of `wrap(block)`. The grain stays forced in the backward, which may plan again."""

    def build(*arguments, **options):
        return wrap(Block(SPAttention(*arguments, **options)))

    with (
        mock.patch.object(harness, "SPAttention", build),
        harness.forced_grain(*case.grain) if case.grain else nullcontext(),
    ):
        harness.check(replace(case, grain=None), device, seed)


def draw(heads, seed, length=LENGTH):
    """q, k, v and dout of a whole sequence, on the CPU and the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(1, length, count, harness.HEAD_DIM) for count in (heads[0], heads[1], heads[1], heads[0])]
    return [torch.randn(shape, generator=generator).to(harness.DTYPE) for shape in shapes]


def out_and_gradients(attention, q, k, v, dout, *arguments, **named):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, *arguments, **named)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


def assert_attention(got, whole, layout, documents=None, causal=True):
    """`got` is this rank's out, dq, dk and dv, for the `whole` tensors of `draw`."""
    device, dtype = got[0].device, got[0].dtype
    visible = oracle.visibility(layout.seq_len, layout.seq_len, causal, documents=documents)
    exact = out_and_gradients(lambda *qkv: oracle.plain_attention(*qkv, visible)[0], *(x.double() for x in whole))
    fused = out_and_gradients(oracle.sdpa, *(x.to(device, dtype) for x in whole), visible.to(device))
    mine = layout.positions()
    for index, name in enumerate(("out", "dq", "dk", "dv")):
        sdpa_error, terms = fused[index].cpu() - exact[index], exact[0 if name in ("dq", "dk") else index]
        oracle.assert_as_accurate(name, got[index], exact[index][:, mine], sdpa_error[:, mine], dtype, terms[:, mine])
