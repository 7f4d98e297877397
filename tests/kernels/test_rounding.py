"""The 8-bit kernels against float64. Messages are read here byte by byte, by code that the package does not share."""

import math

import pytest
import torch

from sp_attn.backends.base import KernelParams
from sp_attn.backends.select import ALL_BACKENDS, installed
from sp_attn.kernels.pack import Box
from sp_attn.kernels.rounding import plain
from sp_attn.kernels.rounding.formats import Lookup
from sp_attn.plan.chunks import Chunk
from sp_attn.plan.geometry.blocks import CAUSAL, Block
from sp_attn.plan.rounding import Rounding
from sp_attn.support.devices import arch_of
from tests import oracle

pytest.importorskip("triton")

from sp_attn.kernels.rounding import fused, fused_statistics

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no sound bf16
both_versions = pytest.mark.parametrize("kernels", [plain, fused], ids=["plain", "triton"])

# By the definition of e4m3: what each byte stands for.
_SIZES = [(code & 7) / 512 if code < 8 else (1 + (code & 7) / 8) * 2.0 ** ((code >> 3) - 7) for code in range(127)]
MEANING = {
    "fp8": torch.tensor([*_SIZES, math.nan, *(-size for size in _SIZES), math.nan], dtype=torch.float64),
    "int8": torch.tensor([*range(128), *range(-128, 0)], dtype=torch.float64),
}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def word(rows, offset):
    return rows[..., offset : offset + 4].contiguous().view(torch.float32).double()


@both_versions
def test_statistics_are_those_of_each_documents_counted_keys(kernels):
    rounding = Rounding("fp8", None, 24, 16, scales_by_head=True)
    q, k, v = randn(2, 90, 4, 24), randn(2, 200, 2, 24, seed=1), randn(2, 200, 2, 16, seed=2)
    k[:, :70, :, :3] += 20
    v[:, 70:] -= 5 + randn(2, 1, 2, 16).abs()
    counted = randn(2, 2, 200, seed=3) > -0.5
    q, k, v = (x.to(DTYPE) for x in (q, k, v))
    hidden = ~counted.mT.unsqueeze(3)
    given = [x.to(DEVICE) for x in (k.masked_fill(hidden, 6e4), v.masked_fill(hidden, torch.nan), q)]
    # More chunks than a program adds up at once, and an empty one.
    chunks = [Chunk(0, (0, 70)), *(Chunk(1, (row, row + 7)) for row in range(70, 196, 7)), Chunk(1, (196, 200))]
    chunks.append(Chunk(1, (200, 200)))
    moments = torch.full((3, len(chunks) * 2 * 2 * rounding.moments_width(2)), torch.nan, device=DEVICE)
    statistics = torch.zeros(2, 2, 2, rounding.statistics_width, device=DEVICE)

    kernels.Measurer(rounding, chunks, [x.shape for x in given], 3, DEVICE)(
        given, counted.to(DEVICE), moments.flatten()
    )
    kernels.Summarizer(rounding, [[0], range(1, len(chunks))], 2, DEVICE)(moments[2], statistics)

    assert torch.equal(moments[0], moments[2])
    statistics = statistics.cpu().double()
    for document, rows in enumerate((slice(0, 70), slice(70, 200))):
        for x, start, scale_at in ((k, 0, 41), (v, 24, 42)):
            x = x.double().masked_fill(hidden, torch.nan)[:, rows]
            mean = x.nanmean(1).where(x.nanmean(1).abs() > 2, 0)  # the other channels' are chance
            torch.testing.assert_close(statistics[:, document, :, start : start + x.shape[3]], mean, rtol=1e-5, atol=0)
            reach = (x - mean[:, None]).nan_to_num(0).abs().amax((1, 3)) / statistics[:, document, :, scale_at]
            assert (reach.float() <= 448 * (1 + 4 * torch.finfo(torch.float32).eps)).all()  # a GPU's division
            assert (reach > 20).all()
    largest_query = q.double().unflatten(2, (2, 2)).abs().amax((1, 3, 4))
    torch.testing.assert_close(statistics[..., 40].amax(1) * 448, largest_query, rtol=1e-6, atol=0)


@both_versions
@pytest.mark.parametrize("kernel", [None, "int8", "fp8"])
def test_a_chunks_moments_are_those_of_all_its_rows(kernels, kernel, monkeypatch):
    monkeypatch.setattr(fused_statistics, "_LEAST_ROWS", 2)  # more runs than a program adds up at once
    rounding = Rounding(kernel, "int8", 24, 16, scales_by_head=kernel == "fp8")
    tensors = [randn(1, 80, 1, 24), randn(1, 80, 1, 16, seed=1), randn(1, 50, 2, 24, seed=2)]
    tensors = [x.to(DEVICE, DTYPE) for x in tensors[: len(rounding.measured)]]
    chunks = [Chunk(0, (0, 5)), Chunk(1, (5, 80))]
    moments = torch.full((2, 2, rounding.moments_width(2)), torch.nan, device=DEVICE)  # [copies, chunks, width]

    kernels.Measurer(rounding, chunks, [x.shape for x in tensors], 2, DEVICE)(tensors, None, moments.flatten())

    for record, (_, rows) in zip(moments.cpu().double().unbind(1), chunks, strict=True):
        parts = []
        for x in (whole[0, slice(*rows), 0].cpu().double() for whole in tensors[:2]):
            parts += [x.sum(0), x.square().sum(0), x.new_tensor([len(x), x.abs().max()])]
        expected = torch.cat(parts)
        torch.testing.assert_close(record[:, : len(expected)], expected.expand(2, -1), rtol=1e-5, atol=1e-5)
    for q in tensors[2:]:
        assert torch.equal(moments[1, :, -2:].amax(0), q.float().abs().amax((0, 1, 3)))


ROUNDINGS = {
    "int8 exchange": Rounding(None, "int8", 64, 64),
    "fp8 exchange, odd dims": Rounding(None, "fp8", 22, 9),
    "int8 kernel with a softcap": Rounding("int8", "int8", 64, 32, has_softcap=True),
    "fp8 kernel by head": Rounding("fp8", "fp8", 64, 64, scales_by_head=True),
}


@both_versions
@pytest.mark.parametrize("rounding", ROUNDINGS.values(), ids=ROUNDINGS)
def test_each_value_is_packed_as_the_nearest_that_8_bits_hold(kernels, rounding):
    rows = [rounding.row(name) for name in "qkv"]
    sizes = 2 ** (2 * randn(2, 150, 1, 1)).clamp(-8, 1)
    tensors = [(randn(2, 150, heads, row.dim) * sizes).to(DTYPE) for heads, row in zip((4, 2, 2), rows, strict=True)]
    tensors[0][0, 3] = 0
    statistics = randn(2, 2, 3, rounding.statistics_width) / 4
    statistics[..., -4:] = 0.03 + statistics[..., -4:].abs() / 10
    documents = (torch.arange(150) >= 100).int()
    lookups = [Lookup(documents.to(DEVICE), *heads) for heads in ((2, 2), (1, 1), (1, 1))]  # K/V heads 1 and 2 of 3
    boxes, size = [], 0
    for run, heads in (((80, 150), ((1, 4), (1, 2), (1, 2))), ((0, 80), ((0, 2), (0, 2), (0, 2)))):
        boxes.append(Box(run, heads, size))
        size += (
            2
            * (run[1] - run[0])
            * sum((stop - start) * row.nbytes for (start, stop), row in zip(heads, rows, strict=True))
        )
    message = torch.zeros(size, dtype=torch.uint8, device=DEVICE)
    packer = kernels.RoundingPacker(boxes, rows, lookups, 2, DEVICE)
    packer.pack([x.to(DEVICE) for x in tensors], statistics.to(DEVICE), message)
    restored = [torch.full_like(x, 7, device=DEVICE) for x in tensors]
    if rounding.kernel is None:
        packer.unpack(message, statistics.to(DEVICE), restored)

    for (start, stop), heads, offset in boxes:
        widths = [(last - first) * row.nbytes for (first, last), row in zip(heads, rows, strict=True)]
        in_box = message.cpu()[offset:][: 2 * (stop - start) * sum(widths)].view(stop - start, 2, -1).transpose(0, 1)
        for x, back, row, run, part in zip(tensors, restored, rows, heads, in_box.split(widths, 2), strict=True):
            at = slice(None), slice(start, stop), slice(*run)
            records = statistics[:, documents, 1:].repeat_interleave(x.shape[2] // 2, 2)[at].double()
            part, x = part.unflatten(2, (-1, row.nbytes)), x[at].double()
            mean = 0 if row.mean_at is None else records[..., row.mean_at :][..., : row.dim]
            scale = word(part, row.tail_at) if row.scale_at is None else records[..., row.scale_at, None]
            meaning = MEANING[row.format]
            values, wanted = meaning[part[..., : row.dim].long()], (x - mean) / scale
            nearest = (wanted[..., None] - meaning).abs().nan_to_num(math.inf).amin(4)
            assert ((values - wanted).abs() <= nearest + 1e-3).all()
            if row.scale_at is None:  # a row that is not zero uses the whole range
                assert set(values.abs().amax(3).unique().tolist()) <= {0, {"int8": 127, "fp8": 448}[row.format]}
            if row.has_shift:
                shift = (x * records[..., : row.dim]).sum(3, keepdim=True)
                torch.testing.assert_close(word(part, row.tail_at + 4), shift, rtol=0, atol=1e-5)
            if rounding.kernel is None:
                expected = values * scale + mean
                torch.testing.assert_close(back.cpu()[at].double(), expected, rtol=torch.finfo(DTYPE).eps, atol=1e-6)
    assert (restored[0][:, :80, 2:] == 7).all(), "heads outside the boxes were written"


@both_versions
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_extreme_values_spoil_only_their_own_rows(kernels, format):
    x = randn(1, 5, 1, 64).half()
    x[0, :4, 0, 5] = torch.tensor([torch.nan, torch.inf, 65504, -65504])
    row, statistics = Rounding(None, format, 64, 64).row("out"), torch.zeros(1, 1, 1, 132, device=DEVICE)
    packer = kernels.RoundingPacker([Box((0, 5), ((0, 1),), 0)], [row], [Lookup(None, 0, 1)], 1, DEVICE)
    message, back = torch.empty(5 * row.nbytes, dtype=torch.uint8, device=DEVICE), torch.empty_like(x, device=DEVICE)
    packer.pack([x.to(DEVICE)], statistics, message)
    packer.unpack(message, statistics, [back])
    assert back[0, :2].isnan().all() and back[0, 2:].isfinite().all()
    assert back[0, 2:4, 0, 5].tolist() == [65504, -65504]


@both_versions
def test_an_output_gets_its_scale_and_mean_unless_it_saw_nothing(kernels):
    rounding = Rounding("int8", None, 16, 24)
    out, lse, statistics = randn(2, 150, 4, 24).to(DTYPE), randn(2, 4, 150), randn(2, 2, 3, rounding.statistics_width)
    lse[1, 2, 7:20], out[1, 7:20, 2] = -torch.inf, 0
    documents = (torch.arange(150) >= 60).int()
    records = statistics[:, documents, 1:].repeat_interleave(2, 2).double()
    expected = out * records[..., 42:43] + records[..., 16:40]
    expected[1, 7:20, 2] = 0
    out = out.to(DEVICE)
    restorer = kernels.OutputRestorer(rounding.row("v"), Lookup(documents.to(DEVICE), 2, 2))
    restorer(out, lse.to(DEVICE), statistics.to(DEVICE))
    torch.testing.assert_close(out.cpu().double(), expected, rtol=torch.finfo(DTYPE).eps, atol=1e-6)


@both_versions
@pytest.mark.parametrize("has_documents", [False, True])
@pytest.mark.parametrize(("format", "dim"), [("int8", 128), ("fp8", 24)])
def test_an_output_gets_them_while_it_is_packed(kernels, format, dim, has_documents):
    rounding = Rounding("int8", format, 16, dim)
    row, lse = rounding.row("out"), randn(2, 4, 150)
    out = randn(2, 150, 4, dim).to(DTYPE)
    statistics = randn(2, 1 + has_documents, 3, rounding.statistics_width, seed=1)
    lse[1, 2, 95:110], out[1, 95:110, 2] = -torch.inf, 0
    documents = (torch.arange(150) >= 60).int() * has_documents
    records = statistics[:, documents, 1:].repeat_interleave(2, 2).double()
    expected = out * records[..., 16 + dim + 2, None] + records[..., 16 : 16 + dim]
    expected[1, 95:110, 2] = 0
    boxes = [Box((80, 150), ((0, 4),), 0), Box((0, 80), ((0, 4),), 70 * 2 * 4 * row.nbytes)]
    lookup = Lookup(documents.to(DEVICE) if has_documents else None, 2, 2)
    message, given = torch.zeros(150, 2, 4, row.nbytes, dtype=torch.uint8, device=DEVICE), out.to(DEVICE, copy=True)

    packer = kernels.RoundingPacker(boxes, [row], [lookup], 2, DEVICE, rounding.row("v"))
    packer.pack([given], statistics.to(DEVICE), message.flatten(), lse.to(DEVICE))

    rows = message.cpu().roll(80, 0).transpose(0, 1)
    values, wanted = MEANING[format][rows[..., :dim].long()], expected / word(rows, row.tail_at)
    nearest = (wanted[..., None] - MEANING[format]).abs().nan_to_num(math.inf).amin(4)
    assert ((values - wanted).abs() <= nearest + 1e-3).all()
    assert set(values.abs().amax(3).unique().tolist()) == {0, {"int8": 127, "fp8": 448}[format]}
    assert torch.equal(given.cpu(), out)


@both_versions
def test_under_a_shared_scale_large_values_saturate_and_others_that_are_not_finite_are_nan(kernels):
    row = Rounding("fp8", None, 16, 16, scales_by_head=True).row("q")
    x = torch.ones(1, 1, 1, 16, dtype=DTYPE)
    x[..., :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 6e4, -6e4])
    statistics, message = (
        torch.full((1, 1, 1, 36), 0.5, device=DEVICE),
        torch.empty(16, dtype=torch.uint8, device=DEVICE),
    )
    packer = kernels.RoundingPacker([Box((0, 1), ((0, 1),), 0)], [row], [Lookup(None, 0, 1)], 1, DEVICE)
    packer.pack([x.to(DEVICE)], statistics, message)
    values = MEANING["fp8"][message.cpu().long()]
    assert values[:3].isnan().all() and values[3:].tolist() == [448, -448] + [2] * 11


def rounded_rows(row, batch, tokens, heads, seed):
    """Random bytes in the form of `row`, token-major as in a message, and what they stand for without shared scales."""
    x = randn(tokens, batch, heads, row.dim, seed=seed).clamp(-4, 4)
    values = (x * 30).to(torch.int8) if row.format == "int8" else (x * 30).to(torch.float8_e4m3fn)
    tail = (1 + randn(tokens, batch, heads, 2, seed=seed + 1).abs()) / 60
    tail[..., 1] *= 300
    padding = torch.zeros(*x.shape[:3], row.tail_at - row.dim, dtype=torch.uint8)
    rows = torch.cat([values.view(torch.uint8), padding, tail.view(torch.uint8)], 3)[..., : row.nbytes].contiguous()
    meant = MEANING[row.format][rows[..., : row.dim].long()] * (tail[..., :1] if row.scale_at is None else 1)
    return rows.to(DEVICE).transpose(0, 1), meant.transpose(0, 1), tail[..., 1:].transpose(0, 1).double()


BY_HEAD = Rounding("fp8", None, 128, 128, scales_by_head=True)
TWO_BLOCKS = Block(0, 70, 0, 70, *CAUSAL), Block(75, 209, 80, 300, *CAUSAL)
ATTENTIONS = {
    "fp8 by head": (BY_HEAD, (Block(0, 150, 0, 400),), False),
    "fp8 by head, causal": (BY_HEAD, (Block(0, 150, 0, 400, *CAUSAL),), False),
    "fp8 by head, two blocks": (BY_HEAD, TWO_BLOCKS, False),
    "fp8 by head, head dim 64": (BY_HEAD._replace(head_dim=64, value_dim=64), (Block(0, 3, 0, 400),), False),
    "int8": (Rounding("int8", None, 128, 128), (Block(0, 150, 0, 400, *CAUSAL),), False),
    "int8, narrow heads, window": (Rounding("int8", None, 40, 40), (Block(0, 700, 0, 900, 500, 3),), False),
    "fp8 by row, causal": (Rounding("fp8", None, 128, 128), (Block(0, 450, 0, 700, -1, 0),), False),
    "int8, odd dims, window": (Rounding("int8", None, 22, 40), (Block(0, 150, 0, 400, 200, 3),), False),
    "fp8, softcap, key mask": (Rounding("fp8", None, 128, 128, has_softcap=True), (Block(0, 150, 0, 400),), True),
}
ROUNDED_BACKENDS = ("fa3", "triton", "reference", *(["hopper"] if arch_of(DEVICE) == 90 else []))
QUICK_IN_THE_INTERPRETER = ("fp8 by head, two blocks", "int8, odd dims, window", "fp8, softcap, key mask")


def kernels_and_cases():
    for backend in ALL_BACKENDS:
        runs_here = DEVICE.type in backend.capabilities.devices and backend.name in ROUNDED_BACKENDS
        if runs_here and not isinstance(installed(backend), str):
            for name, (rounding, blocks, masked) in ATTENTIONS.items():
                takes_blocks = len(blocks) == 1 or backend.capabilities.rules.batching != "single"
                if backend.name == "hopper" and (masked or rounding.head_dim != rounding.value_dim):
                    continue
                if takes_blocks and (rounding.scales_by_head or backend.name != "fa3"):
                    is_slow = backend.label == "Triton interpreter" and name not in QUICK_IN_THE_INTERPRETER
                    marks = [pytest.mark.slow] * is_slow
                    yield pytest.param(backend, rounding, blocks, masked, id=f"{backend.label}: {name}", marks=marks)


@pytest.mark.parametrize(("backend", "rounding", "blocks", "masked"), list(kernels_and_cases()))
def test_attention_on_rounded_rows_loses_only_the_weights_rounding(backend, rounding, blocks, masked):
    rows, keys, softcap = blocks[-1].q_stop, blocks[-1].k_stop, 4.0 * rounding.has_softcap
    q, exact_q, shifts = rounded_rows(rounding.row("q"), 2, rows, 4, seed=0)
    (k, exact_k, _), (v, exact_v, _) = (rounded_rows(rounding.row(x), 2, keys, 2, seed=ord(x)) for x in "kv")
    dims = rounding.head_dim, rounding.value_dim
    kernel = backend.kernel(blocks, KernelParams(DEVICE, DTYPE, 2, 4, 2, *dims, 0.1, softcap, rounding=rounding))
    if rounding.scales_by_head:
        scales = (1 + randn(2, 2, 4).abs()) / 60
        kernel = kernel.with_head_scales(scales.to(DEVICE).unbind(2)[:2])
        exact_k = exact_k * scales[:, None, :, :2].prod(3, keepdim=True)
    if softcap:
        exact_q, exact_k = torch.cat([exact_q, shifts], 3), torch.nn.functional.pad(exact_k, (0, 1), value=1)
    visible = torch.zeros(rows, keys, dtype=torch.bool)
    for block in blocks:
        inside = oracle.visibility(block.rows, block.keys, window=block.band)
        visible[block.q_start : block.q_stop, block.k_start : block.k_stop] = inside
    key_mask = None
    if masked:
        key_mask = randn(2, 4, keys) > 0
        key_mask[1, 3], key_mask[:, :, 5] = False, False
        k[:, 5], v[:, 5] = 0xFF, 0xFF  # NaN, in the values and in the scale
        visible, key_mask = visible & key_mask.unsqueeze(2), key_mask.to(DEVICE)

    out, lse = kernel.forward(q, k, v, key_mask)

    exact_out, exact_lse = oracle.plain_attention(exact_q, exact_k, exact_v, visible, 0.1, softcap)
    assert out.dtype == DTYPE
    # Tensor cores sum FP8 products in about 14 bits, and scores reach 10.
    torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=0, atol=2e-2 if ON_GPU else 1e-4)
    # A weight's rounding is 2.7% in the root mean square, and 6% at most.
    errors = (out.cpu().double() - exact_out).norm(dim=3)
    assert errors.norm() < 0.03 * exact_out.norm() and (errors <= 0.06 * exact_out.norm(dim=3)).all()
