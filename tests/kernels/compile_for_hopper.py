"""Compiles kernels for an H100 without one, runs none, and prints each one's name and shared memory.

Triton's interpreter accepts code that its compiler refuses. Start it with TRITON_INTERPRET=0.
"""

from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from sp_attn import Quantization, SPAttention
from sp_attn.backends import triton as triton_backend
from sp_attn.backends.select import Choice, Selection
from sp_attn.call import request
from sp_attn.kernels.attention import launch, launch_rounded
from sp_attn.kernels.attention.bands import Bands
from sp_attn.kernels.decode.launch import TritonStep
from sp_attn.kernels.pack import Box
from sp_attn.kernels.pairs import Pairs
from sp_attn.kernels.rounding import fused
from sp_attn.kernels.rounding.formats import Lookup
from sp_attn.plan.geometry.blocks import Block
from sp_attn.plan.retention import Retention
from sp_attn.plan.rounding import Rounding
from sp_attn.runtime.actions import rounding
from tests.kernels.test_decode_step import BASE, Ranks

CPU, TOKENS = torch.device("cpu"), 256


def compiling_only(kernel, grid):
    def compile_and_report(*arguments, **options):
        print(kernel.__name__, kernel.warmup(*arguments, grid=grid, **options).metadata.shared)

    return compile_and_report


def attention():
    bands = Bands((Block(0, TOKENS, 0, TOKENS),), CPU)
    kernels = launch.TiledAttention(bands.query_tiles, bands.key_tiles, CPU, torch.bfloat16, (128, 128), 0.1, 0.0)
    x = torch.zeros(1, TOKENS, 4, 128, dtype=torch.bfloat16)
    positions = torch.arange(TOKENS, dtype=torch.int32)
    plain = Pairs(positions, positions)
    patterned = plain._replace(pattern=positions.new_zeros(TOKENS, TOKENS // 32))
    for pairs in (None, patterned, plain._replace(seed=positions[:2], dropout_p=0.1)):
        kernels.backward(x, x, x, x, *kernels.forward(x, x, x, None, pairs), None, pairs)


def decode_step():
    shape = BASE._replace(dtype=torch.bfloat16, heads=4, head_dim=128, value_dim=128, retention=Retention(4096))
    q = torch.zeros(1, 1, 4, 128, dtype=torch.bfloat16)
    for key_mask, sinks in ((None, None), (torch.ones(1, 1, dtype=torch.bool), torch.zeros(4))):
        Ranks(TritonStep, shape, 2).step(q, q[:, :, :1], q[:, :, :1], key_mask, sinks)


def eight_bits():
    """Whole calls, with the kernels that a GPU would get."""
    backend = triton_backend.BACKENDS[0]
    x = torch.zeros(1, TOKENS, 4, 128, dtype=torch.bfloat16)
    with (
        patch.object(request, "decide", lambda *_: Selection(Choice(backend, backend.capabilities), None, ())),
        patch.object(rounding, "rounding_kernels", lambda *_: fused),
        patch.object(launch_rounded, "arch_of", lambda _: 90),
    ):
        SPAttention(quantization=Quantization("fp8"))(x, x, x)
        attn = SPAttention(softcap=30.0, quantization=Quantization("int8", "int8"))
        attn.measure_error(x, x, x, key_mask=torch.ones(1, TOKENS, dtype=torch.bool), cu_seqlens=[0, 100, TOKENS])


def an_output_on_its_way_home():
    formats = Rounding("fp8", "int8", 128, 128)
    out, lse = torch.zeros(1, TOKENS, 1, 128, dtype=torch.bfloat16), torch.zeros(1, 1, TOKENS)
    statistics, message = torch.zeros(1, 1, 1, formats.statistics_width), torch.zeros(TOKENS * 132, dtype=torch.uint8)
    for documents in (None, torch.zeros(TOKENS, dtype=torch.int32)):
        boxes, lookups = [Box((0, TOKENS), ((0, 1),), 0)], [Lookup(documents, 0, 1)]
        packer = fused.RoundingPacker(boxes, [formats.row("out")], lookups, 1, CPU, formats.row("v"))
        packer.pack([out], statistics, message, lse)


if __name__ == "__main__":
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    with patch.object(triton.JITFunction, "__getitem__", compiling_only), patch.object(launch, "arch_of", lambda _: 90):
        attention()
        decode_step()
        eight_bits()
        an_output_on_its_way_home()
