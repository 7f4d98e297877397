"""Every remainder of a kernel's tile, with scores so low that an unmasked slot of padding would overflow."""

import pytest
import torch

from sp_attn import SPAttention
from tests import oracle
from tests.distributed.harness import DTYPE, HEAD_DIM, ON_GPU, available_backends

LEVEL = -180
DEVICE = "cuda" if ON_GPU else "cpu"
# These have the doctor's remainders alone: plain maths has no tiles, and the other two compile for minutes.
BACKENDS = sorted(set(available_backends()) - {"reference", "flashinfer", "trtllm"})


def assert_accurate(backend, rows, keys, causal=False, dims=(HEAD_DIM, HEAD_DIM), dtype=DTYPE, batch=1):
    torch.manual_seed(0)
    q, dout = (torch.randn(batch, rows, 2, dim) for dim in dims)
    k, v = (torch.randn(batch, keys, 1, dim) for dim in dims)
    oracle.shift_scores(q, k, LEVEL)
    *inputs, dout = (x.to(DEVICE, dtype) for x in (q, k, v, dout))
    visible = oracle.visibility(rows, keys, causal).to(DEVICE)

    def results(attention, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = attention(*leaves)
        return [x.detach().cpu() for x in (out, *torch.autograd.grad(out, leaves, dout.to(dtype)))]

    got = results(SPAttention(backend=backend, causal=causal), dtype)
    exact = results(lambda *leaves: oracle.plain_attention(*leaves, visible)[0], torch.float64)
    fused = results(lambda *leaves: oracle.sdpa(*leaves, visible), dtype)
    for index, name in enumerate(("out", "dq", "dk", "dv")):
        terms = exact[0 if name in ("out", "dq") else 3]
        title = f"{name} of {rows} rows and {keys} keys"
        sdpa_error = fused[index] - exact[index]
        oracle.assert_as_accurate(title, got[index], exact[index], sdpa_error, dtype, terms, LEVEL)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("first", range(129, 257, 32))
def test_every_remainder(backend, causal, first):
    for length in range(first, first + 32):
        assert_accurate(backend, length, length, causal)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("rows", "keys"), [(1, 128), (1, 192), (2, 64), (64, 1), (192, 128), (128, 64), (100, 1088)])
def test_unequal_lengths(backend, rows, keys):
    assert_accurate(backend, rows, keys, batch=2)


@pytest.mark.skipif("fa3" not in BACKENDS, reason="needs the fa3 backend")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("rows", "causal"), [(1, False), (16, True)])
def test_fa3_writes_every_part_of_split_keys(dim, rows, causal):
    """The values are all 1, and the memory that the parts are given has just held NaN."""
    q = torch.zeros(1, rows, 16, dim, dtype=DTYPE, device=DEVICE)
    ones = torch.ones(1, 70_000, 1, dim, dtype=DTYPE, device=DEVICE)
    attention = SPAttention(backend="fa3", causal=causal)
    for keys in [256 * splits**2 + extra for splits in range(2, 17) for extra in (-1, 0, 1, 200)]:
        stale = [torch.full((splits, *q.shape), torch.nan, device=DEVICE) for splits in range(1, 17)]
        del stale
        torch.testing.assert_close(attention(q, ones[:, :keys], ones[:, :keys]), torch.ones_like(q))


@pytest.mark.skipif("cudnn" not in BACKENDS, reason="needs the cudnn backend")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
def test_cudnn_at_its_other_tile_shapes(dims, dtype):
    if dims[0] == 256 and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs the hopper backend")
    for length in (64, 128, 160, 192, 256):
        for causal in (False, True):
            assert_accurate("cudnn", length, length, causal, dims, dtype)


@pytest.mark.parametrize("backend", sorted({"cudnn", "torch"} & {*BACKENDS}))
def test_more_batch_rows_than_a_cuda_grid_has(backend):
    v = (torch.arange(70_000, device=DEVICE) % 100).to(DTYPE).view(-1, 1, 1, 1).repeat(1, 2, 1, 16).requires_grad_()
    out = SPAttention(backend=backend)(*[torch.zeros_like(v)] * 2, v)
    (dv,) = torch.autograd.grad(out, v, v.detach())
    torch.testing.assert_close((out, dv), (v, v))  # both tokens of a batch row are equal
