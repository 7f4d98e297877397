"""The Triton and plain versions of pack and merge, each against indexing and maths written out here."""

import random
from unittest import mock

import pytest
import torch

from sp_attn.kernels.merge import Partial, merge_plain
from sp_attn.kernels.pack import Box, PlainPacker, copy_in_words
from sp_attn.runtime.sums import SoftmaxSum, Sum

pytest.importorskip("triton")
from sp_attn.kernels.merge_triton import merge_triton
from sp_attn.kernels.pack_triton import TritonPacker

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter does not round to bf16
PACKERS = {"plain": PlainPacker, "triton": lambda *arguments: TritonPacker(*arguments, DEVICE)}
PARTS = [
    ((3, 80), ((0, 2), (1, 2), (1, 2), (0, 2))),
    ((0, 1), ((2, 5), (0, 0), (0, 0), (2, 5))),
    ((80, 90), ((0, 0), (0, 2), (0, 2), (0, 0))),
]


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("dims", [(128, 128, 128), (24, 24, 16, 24), (5,)], ids=str)
def test_pack_then_unpack(packer, dims):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 5, 90, dim, device=DEVICE).to(HALF).transpose(1, 2) for dim in dims]
    boxes, expected, touched = [], [], [torch.zeros_like(x, dtype=torch.bool) for x in tensors]
    for rows, heads in PARTS:
        boxes.append(Box(rows, heads[: len(dims)], sum(map(len, expected))))
        parts = [x[:, slice(*rows), slice(*run)].flatten(2) for x, run in zip(tensors, heads, strict=False)]
        expected.append(torch.cat(parts, 2).transpose(0, 1).flatten())
        for mark, run in zip(touched, heads, strict=False):
            mark[:, slice(*rows), slice(*run)] = True
    packer = PACKERS[packer](boxes, dims, 2)
    message = torch.full_like(torch.cat(expected), torch.nan)
    packer.pack(tensors, message)
    assert torch.equal(message, torch.cat(expected))

    add = [len(dims) == 1, True, True, False][: len(dims)]
    targets = [
        torch.ones(x.shape, dtype=torch.float32 if adds else HALF, device=DEVICE)
        for x, adds in zip(tensors, add, strict=True)
    ]
    packer.unpack(message, targets, add)
    for target, x, mark, adds in zip(targets, tensors, touched, add, strict=True):
        assert torch.equal(target.float(), torch.where(mark, x.float() + adds, 1))


@pytest.mark.parametrize(
    ("dtype", "into", "source_columns", "copied_as"),
    [
        (HALF, slice(0, 8), slice(4, 12), torch.int64),
        (HALF, slice(0, 8), slice(1, 9), HALF),
        (HALF, slice(2, 10), slice(0, 8), HALF),
        (HALF, slice(0, 6), slice(0, 6), HALF),
        (HALF, slice(0, 8), slice(0, 16, 2), HALF),
        (torch.float32, slice(0, 8), slice(0, 8), torch.float32),
    ],
)
def test_copies_move_words_where_both_sides_allow(dtype, into, source_columns, copied_as):
    whole = torch.zeros(2, 7, 5, 16, dtype=dtype, device=DEVICE)
    source = torch.randn(2, 2, 7, 16, device=DEVICE).to(HALF).transpose(1, 2)[..., source_columns]
    expected, dtypes, copy = whole.clone(), [], torch.Tensor.copy_
    expected[:, :, 1:3, into] = source
    with mock.patch.object(torch.Tensor, "copy_", lambda x, y: dtypes.append(x.dtype) or copy(x, y)):
        copy_in_words(whole[:, :, 1:3, into], source)
    assert torch.equal(whole, expected)
    assert dtypes == [copied_as]


@pytest.mark.filterwarnings("ignore:divide by zero")  # the interpreter's log of an empty row
@pytest.mark.parametrize("merge", [merge_plain, merge_triton])
@pytest.mark.parametrize(("dtype", "count", "target"), [(torch.float32, 3, 0), (torch.float32, 3, 1), (HALF, 2, 0)])
@pytest.mark.parametrize("dim", [128, 24])
def test_merge(merge, dtype, count, target, dim):
    torch.manual_seed(0)
    whole, whole_lse = torch.randn(2, 50, 3, dim, device=DEVICE).to(dtype), 5 * torch.randn(2, 3, 50, device=DEVICE)
    parts = [Partial(whole[:, 7:47], whole_lse[:, :, 7:47])]
    for _ in range(count - 1):
        out, lse = torch.randn(2, 40, 3, dim, device=DEVICE).to(HALF), 5 * torch.randn(2, 40, 3, device=DEVICE)
        parts.append(Partial(out, lse.mT))
    for index, (out, lse) in enumerate(parts):
        out[:, [index, 4]], lse[:, :, [index, 4]] = 0, -torch.inf  # row 4 is empty in all
        lse[:, :, 5] = 3000 + index  # too large to exponentiate
    lses, before = torch.stack([part.lse for part in parts]).double(), whole.clone()
    weights = lses.softmax(0).nan_to_num().transpose(2, 3).unsqueeze(4)
    expected = sum(weight * part.out for weight, part in zip(weights, parts, strict=True))
    into = parts[target].out
    merge(parts, into)
    torch.testing.assert_close(into.double(), expected, rtol=torch.finfo(into.dtype).eps, atol=2e-6)
    torch.testing.assert_close(parts[0].lse.double(), lses.logsumexp(0), rtol=2e-7, atol=1e-6)
    assert torch.equal(whole[:, :7], before[:, :7]) and torch.equal(whole[:, 47:], before[:, 47:])


@pytest.mark.parametrize("seed", range(40))
def test_a_sum_of_many_parts_rounds_once(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    spans = [rng.choice([slice(0, 8), slice(0, 8), slice(4, 8), slice(2, 5)]) for _ in range(rng.randint(1, 9))]
    outs, lses = torch.zeros(len(spans), 1, 8, 2, 16), torch.full((len(spans), 1, 2, 8), -torch.inf)
    q = torch.zeros(1, 8, 2, 16, dtype=HALF, device=DEVICE)
    total = SoftmaxSum(q, 16, len(spans), depth=len(spans))
    for out, lse, rows in zip(outs, lses, spans, strict=True):
        out[:, rows] = torch.randn(out[:, rows].shape, generator=generator).to(HALF)
        lse[:, :, rows] = torch.randn(lse[:, :, rows].shape, generator=generator)
        total.add(rows, out[:, rows].to(DEVICE, HALF), lse[:, :, rows].to(DEVICE, copy=True))
    out, lse = total.result()
    expected = (lses.double().softmax(0).nan_to_num().transpose(2, 3).unsqueeze(4) * outs).sum(0)
    assert out.dtype == HALF
    torch.testing.assert_close(out.cpu().double(), expected, rtol=torch.finfo(HALF).eps / 2, atol=1e-6)
    torch.testing.assert_close(lse.cpu(), lses.logsumexp(0))


@pytest.mark.parametrize("count", [1, 2, 3, 9])
@pytest.mark.parametrize("first_rows", [slice(0, 8), slice(2, 5)], ids=["whole", "partial"])
def test_a_sum_of_gradients_rounds_once(count, first_rows):
    # Whole numbers: each is exact in 16 bits, and their sums are exact in fp32 only.
    limit = round(2 / torch.finfo(HALF).eps)
    parts = torch.randint(limit, (count, 1, 8, 2, 16), generator=torch.Generator().manual_seed(count))
    total, expected = Sum(torch.empty(1, 8, 2, 16, dtype=HALF, device=DEVICE)), torch.zeros_like(parts[0])
    for index, part in enumerate(parts):
        rows = slice(0, 8) if index else first_rows
        total.add(rows, part[:, rows].to(DEVICE, HALF), last=index == count - 1)
        expected[:, rows] += part[:, rows]
    torch.testing.assert_close(total.result().cpu(), expected.to(HALF), rtol=0, atol=0)
