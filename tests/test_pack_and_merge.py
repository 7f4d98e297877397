"""The Triton and plain versions of pack and merge, each against indexing and maths written out here."""

import pytest
import torch

from sp_attn.kernels.merge import merge_plain
from sp_attn.kernels.pack import Box, PlainPacker

pytest.importorskip("triton")
from sp_attn.kernels.merge_triton import merge_triton
from sp_attn.kernels.pack_triton import TritonPacker

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter does not round to bf16
PACKERS = {"plain": PlainPacker, "triton": lambda *arguments: TritonPacker(*arguments, DEVICE)}
PARTS = [((3, 80), ((0, 2), (1, 2), (1, 2))), ((0, 1), ((2, 5), (0, 0), (0, 0))), ((80, 90), ((0, 0), (0, 2), (0, 2)))]


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("dims", [(128, 128, 128), (24, 24, 16), (5,)], ids=str)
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

    add = [False, True, True][: len(dims)]
    targets = [
        torch.ones(x.shape, dtype=torch.float32 if adds else HALF, device=DEVICE)
        for x, adds in zip(tensors, add, strict=True)
    ]
    packer.unpack(message, targets, add)
    for target, x, mark, adds in zip(targets, tensors, touched, add, strict=True):
        assert torch.equal(target.float(), torch.where(mark, x.float() + adds, 1))


@pytest.mark.parametrize("merge", [merge_plain, merge_triton])
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("dim", [128, 24])
def test_merge(merge, dtype, dim):
    torch.manual_seed(0)
    whole, part = (
        torch.randn(2, 50, 3, dim, device=DEVICE).to(dtype),
        torch.randn(2, 40, 3, dim, device=DEVICE).to(HALF),
    )
    whole_lse, part_lse = 5 * torch.randn(2, 3, 50, device=DEVICE), 5 * torch.randn(2, 40, 3, device=DEVICE).mT
    out, lse = whole[:, 7:47], whole_lse[:, :, 7:47]
    out[:, :2], lse[:, :, :2], part[:, 1:3], part_lse[:, :, 1:3] = 0, -torch.inf, 0, -torch.inf
    lse[:, :, 3], part_lse[:, :, 3] = 3000, 3001  # too large to exponentiate
    expected, expected_lse = whole.double(), whole_lse.double()
    both = torch.stack([lse, part_lse]).double()
    weights = both.softmax(0).nan_to_num().transpose(2, 3).unsqueeze(4)
    expected[:, 7:47], expected_lse[:, :, 7:47] = weights[0] * out + weights[1] * part, both.logsumexp(0)
    merge(out, lse, part, part_lse)
    torch.testing.assert_close(whole.double(), expected, rtol=torch.finfo(dtype).eps, atol=2e-6)
    torch.testing.assert_close(whole_lse.double(), expected_lse, rtol=2e-7, atol=1e-6)
