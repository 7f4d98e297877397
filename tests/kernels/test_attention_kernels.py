"""Our own kernels against float64: on the GPU if there is one, otherwise Triton's in its interpreter."""

import random
import subprocess
import sys
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from sp_attn.backends import hopper
from sp_attn.backends.base import Backend, KernelParams
from sp_attn.backends.triton import BACKENDS
from sp_attn.kernels.attention.bands import Bands
from sp_attn.kernels.hopper.backward_jobs import Division
from sp_attn.plan.geometry.blocks import CAUSAL, Block
from sp_attn.support.devices import arch_of

pytest.importorskip("triton")

# The interpreter computes with NumPy, which warns about lanes that the kernels go on to mask.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Conversion of an array")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
BACKEND = next(backend for backend in BACKENDS if DEVICE.type in backend.capabilities.devices)
HALF = torch.bfloat16 if ON_GPU else torch.float16
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
(HOPPER,) = hopper.BACKENDS
needs_hopper = pytest.mark.skipif(arch_of(DEVICE) != 90, reason="needs the hopper backend")
each_backend = pytest.mark.parametrize(
    "backend", [pytest.param(BACKEND, id="triton"), pytest.param(HOPPER, id="hopper", marks=needs_hopper)]
)


def documents(*lengths, band=CAUSAL):
    return tuple(Block(a, b, a, b, *band) for a, b in pairwise(accumulate(lengths, initial=0)))


FULL_BLOCK = (Block(0, 130, 0, 200),)
CAUSAL_BLOCK = (Block(0, 150, 0, 270, *CAUSAL),)
# Gap rows between blocks that share keys, a whole tile of gap rows, and a whole tile of unseen keys.
GAPS = (Block(0, 40, 0, 140), Block(50, 130, 0, 150), Block(390, 420, 400, 470, 50, 0))


@dataclass(frozen=True)
class Case:
    blocks: tuple[Block, ...] = CAUSAL_BLOCK
    dtype: torch.dtype = HALF
    batch: int = 1
    heads: tuple[int, int] = (1, 1)
    dims: tuple[int, int] = (64, 64)
    scale: float | None = None
    softcap: float = 0.0
    mask_heads: int = 0
    backend: Backend = BACKEND

    def kernel(self):
        scale = self.dims[0] ** -0.5 if self.scale is None else self.scale
        params = KernelParams(DEVICE, self.dtype, self.batch, *self.heads, *self.dims, scale, self.softcap)
        return self.backend.kernel(self.blocks, params)

    def inputs(self):
        """q, k, v and dout."""
        torch.manual_seed(0)
        rows, keys = self.blocks[-1].q_stop, self.blocks[-1].k_stop
        (heads, kv_heads), (dim, value_dim) = self.heads, self.dims
        shapes = (
            (rows, heads, dim),
            (keys, kv_heads, dim),
            (keys, kv_heads, value_dim),
            (rows, heads, value_dim),
        )
        return [torch.randn(self.batch, *shape).to(DEVICE, self.dtype) for shape in shapes]


def dense_mask(blocks):
    mask = torch.zeros(blocks[-1].q_stop, blocks[-1].k_stop, dtype=torch.bool)
    for block in blocks:
        for row in range(block.q_start, block.q_stop):
            mask[row, slice(*block.visible(row))] = True
    return mask


def baseline(q, k, v, dout, mask, scale, softcap, dtype):
    """(out, dq, dk, dv) and the LSE: plain maths in float64, or SDPA in another dtype."""
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in (q, k, v)]
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in leaves)
    empty = ~mask.any(-1, keepdim=True)
    if dtype == torch.float64:
        scores = q @ k.mT * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        out = scores.masked_fill(~(mask | empty), -torch.inf).softmax(-1) @ v
        lse = scores.detach().masked_fill(~mask, -torch.inf).logsumexp(-1)
    else:  # not every SDPA kernel takes a scale of 0 or less
        q, scale = (q, scale) if scale > 0 else (-q, -scale) if scale else (q * 0, 1.0)
        out, lse = F.scaled_dot_product_attention(q, k, v, mask | empty, scale=scale), None
    out = out.masked_fill(empty, 0).transpose(1, 2)
    return (out.detach(), *torch.autograd.grad(out, leaves, dout.to(dtype))), lse


def assert_accurate(results, lse, inputs, mask, params):
    """At most twice SDPA's error, plus a rounding of the largest value and fp32's noise about zero."""
    exact, exact_lse = baseline(*inputs, mask, params.scale, params.softcap, torch.float64)
    # SDPA has no softcap, so its error is taken without one.
    uncapped = baseline(*inputs, mask, params.scale, 0.0, torch.float64)[0] if params.softcap else exact
    sdpa = baseline(*inputs, mask, params.scale, 0.0, params.dtype)[0]
    rounding = torch.finfo(params.dtype).eps / 2
    for index, name in enumerate(("out", "dq", "dk", "dv")):
        ours, right = results[index], exact[index]
        bound = 2 * (sdpa[index] - uncapped[index]).abs().max() + rounding * right.abs().max() + 1e-6
        assert (ours.dtype, ours.shape) == (params.dtype, right.shape), name
        assert (ours - right).abs().max() <= bound, name
    torch.testing.assert_close(lse, exact_lse.float(), atol=1e-5, rtol=1e-5)


def run(kernel, q, k, v, dout, key_mask=None, backward_kernel=None):
    out, lse = kernel.forward(q, k, v, key_mask)
    gradients = (backward_kernel or kernel).backward(dout, q, k, v, out, lse.nan_to_num(neginf=0.0), key_mask)
    return (out, *gradients), lse


CASES = {
    "full": Case(FULL_BLOCK, dims=(128, 128)),
    "one token": Case(documents(1)),
    "causal, grouped heads, batch": Case(documents(140), batch=2, heads=(3, 1)),
    "more heads than run together": Case(documents(20), batch=2, heads=(6, 3)),
    "fp16": Case(dtype=torch.float16, dims=(128, 128)),
    "fp32": Case(dtype=torch.float32),
    "causal window": Case(documents(520, band=(300, 0)), dims=(128, 128)),
    "two-sided window": Case((Block(0, 200, 0, 230, 40, 25),)),
    "left window": Case((Block(0, 200, 0, 200, 7, -1),)),
    "huge window": Case(documents(70, band=(2**40, 2**31))),
    "documents": Case(documents(1, 127, 3, 260, 1, 30), dims=(128, 128)),
    "gaps": Case(GAPS, heads=(2, 1)),
    "gaps in fp32": Case(GAPS, dtype=torch.float32, dims=(128, 128)),
    "softcap": Case(softcap=2.0, dims=(128, 128)),
    "large softcap": Case(softcap=1e5, dtype=torch.float16),
    "large softcap in fp32": Case(softcap=1e4, dtype=torch.float32),
    "small softcap in fp32": Case(softcap=1.5, dtype=torch.float32),
    "negative scale": Case(scale=-2.0),
    "negative scale, softcap": Case(scale=-0.2, softcap=5.0),
    "sharp softmax": Case(documents(400), scale=1.0),
    "negative scale in fp32": Case(scale=-0.3, dtype=torch.float32),
    "zero scale": Case(scale=0.0),
    "dims 192 and 128": Case(dims=(192, 128)),
    "dims 32 and 96": Case(dims=(32, 96)),
    **{f"dim {dim}": Case(dims=(dim, dim)) for dim in (5, 8, 16, 40, 80, 256)},
    "dim 256 in fp32": Case(dims=(256, 256), dtype=torch.float32),
    "key mask": Case(FULL_BLOCK, batch=2, heads=(2, 1), mask_heads=1, dims=(128, 128)),
    "key mask per head, causal": Case(documents(150), heads=(4, 2), mask_heads=4),
    "key mask, gaps, softcap": Case(GAPS, mask_heads=1, softcap=10.0, dims=(256, 256)),
    "key mask in fp32": Case(mask_heads=1, dtype=torch.float32, dims=(40, 40)),
}
if ON_GPU:  # long enough to fill every pipeline
    CASES |= {
        f"long, dim {dim}": Case(documents(2500, 77, 1400), heads=(4, 2), dims=(dim, dim)) for dim in (64, 128, 256)
    }
    CASES["long, key mask"] = Case(documents(3001), heads=(4, 2), dims=(128, 128), mask_heads=4)
    CASES["long, fp32"] = Case((Block(0, 300, 0, 8000),), dtype=torch.float32)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_float64(case):
    assert_matches_float64(case)


HOPPER_CASES = {
    name: replace(case, backend=HOPPER)
    for name, case in CASES.items()
    if not (case.softcap or case.mask_heads or case.dtype == torch.float32 or case.dims in ((5, 5), (32, 96)))
}
# Each block takes many jobs, among them some with nothing to walk.
HOPPER_CASES["many jobs"] = Case(GAPS, batch=9, heads=(24, 6), dims=(128, 128), backend=HOPPER)
HOPPER_CASES["dim 160"] = Case(documents(700), dims=(160, 160), backend=HOPPER)


@needs_hopper
@pytest.mark.parametrize("case", HOPPER_CASES.values(), ids=HOPPER_CASES)
def test_hopper_matches_float64(case):
    assert_matches_float64(case)


@needs_hopper
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("division", [Division(3, 1), Division(1, 1), Division(1, 3), Division(1, 64)], ids=str)
def test_hopper_however_its_backward_is_divided(monkeypatch, division, dim):
    monkeypatch.setattr(hopper, "divide_backward", lambda *_: division)
    blocks = (*GAPS, Block(420, 1300, 470, 1401, *CAUSAL))
    assert_matches_float64(Case(blocks, batch=2, heads=(6, 2), dims=(dim, dim), backend=HOPPER))


@needs_hopper
@pytest.mark.parametrize("seed", range(20))
def test_hopper_on_random_blocks(seed):
    dim = 128 if seed % 2 else 64
    assert_matches_float64(Case(random_blocks(random.Random(seed)), heads=(2, 1), dims=(dim, dim), backend=HOPPER))


def assert_matches_float64(case):
    q, k, v, dout = inputs = case.inputs()
    (heads, kv_heads), keys = case.heads, k.shape[1]
    mask = dense_mask(case.blocks).to(DEVICE).expand(case.batch, heads, -1, -1)
    key_mask = None
    if case.mask_heads:
        key_mask = torch.rand(case.batch, case.mask_heads, keys + 3, device=DEVICE)[..., 3:] < 0.6
        key_mask[..., :70] = False  # more than a tile, which leaves causal rows with no key
        mask = mask & key_mask[:, :, None]
        unused = ~key_mask.expand(-1, heads, -1).unflatten(1, (kv_heads, -1)).any(2).mT[..., None]
        k, v = k.masked_fill(unused, torch.nan), v.masked_fill(unused, torch.nan)

    kernel = backward_kernel = case.kernel()
    if case.backend is HOPPER and case.dims[0] > 128:  # it has only a forward there
        backward_kernel = replace(case, backend=BACKEND).kernel()
    (out, dq, dk, dv), lse = results = run(kernel, q, k, v, dout, key_mask, backward_kernel)

    assert_accurate(*results, inputs, mask, kernel.params)
    blind = ~mask.any(3).mT
    unseen = ~mask.any(2).unflatten(1, (kv_heads, -1)).any(2).mT
    assert not any(x.any() for x in (out[blind], dq[blind], dk[unseen], dv[unseen]))
    assert lse.mT[blind].isneginf().all()


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(BACKEND, HALF), (BACKEND, torch.float32), pytest.param(HOPPER, HALF, marks=needs_hopper)],
    ids=["half", "fp32", "hopper"],
)
@pytest.mark.parametrize("logit", [25, 300], ids=["within the exponent's range", "beyond it"])
def test_one_late_key_outweighs_all_others(logit, backend, dtype):
    case = Case((Block(0, 70, 0, 320),), dtype=dtype, backend=backend)
    q, k, v, _ = case.inputs()
    q[..., 0] = 1 + torch.rand(1, 70, 1) / 2
    k[:, 200] = 0
    k[:, 200, :, 0] = logit * 8
    out, lse = case.kernel().forward(q, k, v, None)
    # The other keys' share is below 1e-7, which leaves 16-bit values as they are.
    torch.testing.assert_close(out, v[:, 200:201].expand_as(out), atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(lse, q[..., 0].mT.float() * logit, atol=0, rtol=1e-6)


def test_nan_that_one_head_sees_does_not_reach_its_group():
    case = Case(FULL_BLOCK, heads=(2, 1))
    q, k, v, dout = case.inputs()
    key_mask = torch.ones(1, 2, k.shape[1], dtype=torch.bool, device=DEVICE)
    key_mask[0, 0, 9] = False
    kernel = case.kernel()
    clean, _ = run(kernel, q, k, v, dout, key_mask)
    k[:, 9] = v[:, 9] = torch.nan
    (out, dq, _, _), _ = run(kernel, q, k, v, dout, key_mask)
    assert torch.equal(out[:, :, 0], clean[0][:, :, 0]) and torch.equal(dq[:, :, 0], clean[1][:, :, 0])
    assert out[:, :, 1].isnan().all()


@each_backend
def test_views_of_a_token_major_buffer(backend):
    case = Case(documents(140), batch=2, heads=(2, 1), backend=backend)
    inputs = case.inputs()
    buffer = torch.cat(inputs, dim=2).transpose(0, 1).contiguous()  # [tokens, batch, all heads, dim]
    before = buffer.clone()
    kernel = case.kernel()
    results = run(kernel, *buffer.transpose(0, 1).split([2, 1, 1, 2], dim=2))
    assert_accurate(*results, inputs, dense_mask(case.blocks).to(DEVICE), kernel.params)
    assert torch.equal(buffer, before)


@each_backend
def test_keys_shared_by_the_batch_through_a_zero_stride(backend):
    case = Case(documents(70), batch=2, backend=backend)
    q, k, v, dout = case.inputs()
    inputs = q, k[:1].expand_as(k), v[:1].expand_as(v), dout
    kernel = case.kernel()
    assert_accurate(*run(kernel, *inputs), inputs, dense_mask(case.blocks).to(DEVICE), kernel.params)


@each_backend
def test_backward_gives_each_call_its_share_of_a_larger_attention(backend):
    whole, half = (Case((Block(0, 100, 0, keys),), heads=(2, 2), backend=backend) for keys in (160, 80))
    q, k, v, dout = inputs = whole.inputs()
    out, lse = whole.kernel().forward(q, k, v, None)
    lse = lse.mT.contiguous().mT
    kernel = half.kernel()
    halves = zip(k.chunk(2, dim=1), v.chunk(2, dim=1), strict=True)
    dq, dk, dv = zip(*(kernel.backward(dout, q, *kv, out, lse, None) for kv in halves), strict=True)
    results = out, dq[0] + dq[1], torch.cat(dk, 1), torch.cat(dv, 1)
    assert_accurate(results, lse, inputs, dense_mask(whole.blocks).to(DEVICE), kernel.params)


def random_blocks(rng):
    blocks, row, last_first, last_stop = [], 0, 0, 0
    for _ in range(rng.randint(1, 8)):
        row += rng.choice((0, 0, 1, 40)) if blocks else 0
        rows = rng.randint(1, 70)
        left, right = rng.choice(((-1, -1), CAUSAL, (rng.randint(0, 50), rng.randint(0, 9)), (5, -1)))
        k_start = rng.choice((last_first, last_stop, last_stop + 40)) if blocks else 0
        k_stop = max(k_start, last_stop) + rows + rng.randint(0, 20 if left < 0 else left)
        block = Block(row, row + rows, k_start, k_stop, left, right)
        block = block._replace(k_start=block.visible(row)[0])
        blocks.append(block)
        row += rows
        last_first, last_stop = block.visible(row - 1)
    return tuple(blocks)


@pytest.mark.parametrize("seed", range(40))
def test_tables_describe_random_blocks(seed):
    blocks = random_blocks(random.Random(seed))
    mask = dense_mask(blocks)
    bands = Bands(blocks, DEVICE)
    live_rows = mask.any(1)
    for tiles, seen, counted in (
        (bands.query_tiles(16), mask, True),
        (bands.key_tiles(16), mask.T, live_rows),
    ):
        runs, first, stop = (table.cpu() for table in tiles)
        owned, walked = len(seen), torch.arange(seen.shape[1])
        assert torch.equal((first[:owned, None] <= walked) & (walked < stop[:owned, None]) & counted, seen)
        assert sorted(runs[:, 0].tolist()) == list(range(-(-owned // 16)))
        assert ((runs[:, 4] - runs[:, 1]).diff() <= 0).all()
        for tile, start, full_start, full_stop, end in runs.tolist():
            part = seen[16 * tile : 16 * tile + 16]
            assert not part[:, :start].any() and not part[:, end:].any()
            assert torch.equal((full_start <= walked) & (walked < full_stop) & counted, part.all(0))


def test_tables_of_a_million_tokens_are_linear():
    tiles = Bands(documents(1 << 20), DEVICE).query_tiles(128)
    assert sum(table.nbytes for table in tiles) < 9 << 20
    assert tiles.runs[0].tolist() == [8191, 0, 0, (1 << 20) - 127, 1 << 20]


@each_backend
def test_tensors_that_outrun_the_blocks_are_refused(backend):
    q, k, v, _ = Case(documents(30)).inputs()
    with pytest.raises(ValueError, match="slice the tensors"):
        Case(documents(20), backend=backend).kernel().forward(q, k, v, None)


def test_importing_the_backends_does_not_import_their_compilers():
    code = "import sys, sp_attn.backends.select; sys.exit(bool({'triton', 'cuda.bindings.nvrtc'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_cpu_is_served_only_by_the_interpreter(monkeypatch):
    backend = next(backend for backend in BACKENDS if "cpu" in backend.capabilities.devices)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend.probe(backend.capabilities) == backend.capabilities
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ImportError, match="TRITON_INTERPRET=1"):
        backend.probe(backend.capabilities)


@needs_gpu
@pytest.mark.parametrize(
    ("backend", "masked"),
    [(BACKEND, False), (BACKEND, True), pytest.param(HOPPER, False, marks=needs_hopper)],
    ids=["bulk copies", "pointers", "hopper"],
)
def test_offsets_beyond_32_bits(backend, masked):
    case = Case(documents(*[64] * 1025), backend=backend)
    inputs = case.inputs()
    buffer = torch.empty(1, 65600, 512, 64, dtype=HALF, device=DEVICE)  # a row stride of 32,768
    q, k, v, dout, out = (buffer[:, :, head : head + 1] for head in range(5))
    for view, x in zip((q, k, v, dout), inputs, strict=True):
        view.copy_(x)
    key_mask = torch.ones(1, 1, 65600, dtype=torch.bool, device=DEVICE) if masked else None
    kernel = case.kernel()
    dense_out, lse = kernel.forward(q, k, v, key_mask)
    results = out.copy_(dense_out), *kernel.backward(dout, q, k, v, out, lse, key_mask)
    last = [x[:, -64:] for x in (*results, *inputs)]
    assert_accurate(last[:4], lse[..., -64:], last[4:], dense_mask(documents(64)).to(DEVICE), kernel.params)


@needs_gpu
def test_repeats_bit_for_bit_without_a_sync():
    case = Case(documents(3000, 1000), heads=(8, 2), dims=(128, 128))
    inputs = case.inputs()
    first, _ = run(case.kernel(), *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [run(case.kernel(), *inputs)[0] for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(a, b) for again in repeats for a, b in zip(first, again, strict=True))


@needs_hopper
def test_hopper_repeats_without_a_sync_and_in_a_graph():
    """A race between its warpgroups would show as a difference. Only the order of the backward's sums may vary."""
    case = Case(documents(3000, 1000, 4100), heads=(16, 4), dims=(128, 128), backend=HOPPER)
    inputs, kernel = case.inputs(), case.kernel()
    first, _ = run(kernel, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [run(case.kernel(), *inputs)[0] for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        repeats.append(run(kernel, *inputs)[0])
    graph.replay()
    graph.replay()
    for out, *gradients in repeats:
        assert torch.equal(out, first[0])
        torch.testing.assert_close(gradients, first[1:], rtol=torch.finfo(HALF).eps, atol=1e-5)
