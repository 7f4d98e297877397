"""The Triton and plain versions of pack and merge, each against indexing and maths written out here."""

from unittest import mock

import pytest
import torch

from sp_attn.kernels.merge import Partial, merge_plain
from sp_attn.kernels.pack import Box, PlainPacker, copy_in_words

pytest.importorskip("triton")
from sp_attn.kernels.merge_triton import TritonMerger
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
@pytest.mark.parametrize("make_merger", [lambda: merge_plain, TritonMerger], ids=["plain", "triton"])
@pytest.mark.parametrize(("dtype", "count", "target"), [(torch.float32, 3, 0), (torch.float32, 3, 1), (HALF, 2, 0)])
@pytest.mark.parametrize("dim", [128, 24])
def test_merge(make_merger, dtype, count, target, dim):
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
    make_merger()(parts, into)
    torch.testing.assert_close(into.double(), expected, rtol=torch.finfo(into.dtype).eps, atol=2e-6)
    torch.testing.assert_close(parts[0].lse.double(), lses.logsumexp(0), rtol=2e-7, atol=1e-6)
    assert torch.equal(whole[:, :7], before[:, :7]) and torch.equal(whole[:, 47:], before[:, 47:])
