"""The `trtllm` backend and skip-softmax through the public interface, on one rank."""

import math

import pytest
import torch

from benchmarks import skip_softmax as benchmark
from sp_attn import SkipCalibration, SkipSoftmax, SPAttention, UnsupportedError
from sp_attn.backends import trtllm
from sp_attn.doctor import machine


def runs_here(backend):
    try:
        machine.locate(backend)
    except machine.UnavailableError:
        return False
    return True


HAS_HOPPER, HAS_BLACKWELL = map(runs_here, trtllm.BACKENDS)
needs_trtllm = pytest.mark.skipif(not (HAS_HOPPER or HAS_BLACKWELL), reason="needs a GPU with TRT-LLM's kernels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs FMHA v2 on a Hopper GPU")
both_skipping_backends = pytest.mark.parametrize(
    ("backend", "device"), [("reference", "cpu"), pytest.param("trtllm", "cuda", marks=needs_trtllm)]
)


def inputs(device, batch=2, rows=512, keys=None, heads=8, kv_heads=None, dim=128):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, heads), *[(keys or rows, kv_heads or heads)] * 2]
    return [torch.randn(batch, *shape, dim, generator=generator).to(device, torch.bfloat16) for shape in shapes]


def sdpa(q, k, v):
    heads_first = (x.float().transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)


def relative_error(out, expected):
    return ((out.float() - expected.float()).abs().mean() / expected.float().abs().mean()).item()


@needs_trtllm
@pytest.mark.parametrize(
    "shape",
    [
        {"rows": 256},
        {"batch": 1, "rows": 256, "heads": 64, "kv_heads": 8},
        {"rows": 100, "keys": 700},
        {"rows": 700, "keys": 100},
        pytest.param({"rows": 256, "dim": 64}, marks=needs_hopper),
    ],
    ids=str,
)
def test_dense_matches_sdpa(shape):
    q, k, v = inputs("cuda", **shape)
    assert relative_error(SPAttention(backend="trtllm")(q, k, v), sdpa(q, k, v)) < 0.01


@both_skipping_backends
def test_tiny_threshold_stays_near_sdpa(backend, device):
    q, k, v = inputs(device)
    out = SPAttention(backend=backend, skip_softmax=SkipSoftmax(threshold=1e-9))(q, k, v)
    assert relative_error(out, sdpa(q, k, v)) < 0.02


@both_skipping_backends
def test_large_threshold_changes_the_result(backend, device):
    q, k, v = inputs(device)
    out = SPAttention(backend=backend, skip_softmax=SkipSoftmax(threshold=2.0))(q, k, v)
    assert out.isfinite().all()
    assert relative_error(out, sdpa(q, k, v)) > 0.02


@needs_hopper
@pytest.mark.parametrize("causal", [False, True])
def test_hopper_skips_the_tiles_that_the_reference_skips(causal):
    q, k, v = inputs("cuda", rows=1024)
    options = {"causal": causal, "skip_softmax": SkipSoftmax(threshold=3.0)}
    out, lse = SPAttention(backend="trtllm", **options)(q, k, v, return_lse=True)
    expected, expected_lse = SPAttention(backend="reference", **options)(q, k, v, return_lse=True)
    assert relative_error(expected, SPAttention(backend="reference", causal=causal)(q, k, v)) > 0.1
    assert relative_error(out, expected) < 0.01
    assert (lse - expected_lse).abs().mean() < 1e-3


@both_skipping_backends
def test_checkpoint_curve_and_gate_reach_the_kernel(backend, device):
    """With q = 0 every tile's ratio is 1, so a factor above the key length keeps the first tile alone."""
    scale = {"prefill": {"a": 7.93, "b": 8.61}}
    calibration = SkipCalibration.load({"sparse_attention_config": {"threshold_scale_factor": scale}})
    curve = calibration.for_layer("transformer.blocks.0.attn1")
    skip = SkipSoftmax(target_sparsity=0.65, disabled_until_timestep=0.86, calibration=curve)
    attention = SPAttention(backend=backend, skip_softmax=skip)

    def keys_kept(keys, timestep):
        q, k, v = inputs(device, batch=1, rows=128, keys=keys, heads=2)
        _, lse = attention(torch.zeros_like(q), k, v, timestep=timestep, return_lse=True)
        return round(lse.exp().mean().item())

    assert 2048 < 7.93 * math.exp(8.61 * 0.65) < 2304
    assert keys_kept(2048, 0.9) == 2048
    assert keys_kept(2048, 0.3) <= 256
    assert keys_kept(2304, 0.3) == 2304
    assert keys_kept(2048, 0.9) == 2048


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "dim", [72, pytest.param(64, marks=pytest.mark.skipif(not HAS_BLACKWELL, reason="needs a Blackwell GPU"))]
)
def test_unsupported_head_dim(dim):
    with pytest.raises(UnsupportedError, match=r"[Uu]nsupported head dim"):
        SPAttention(backend="trtllm")(*inputs(DEVICE, rows=16, dim=dim))


def test_mask_is_refused_even_when_all_true():
    mask = torch.ones(2, 16, dtype=torch.bool, device=DEVICE)
    with pytest.raises(ValueError, match="does not support attn_mask") as error:
        SPAttention(backend="trtllm")(*inputs(DEVICE, rows=16), key_mask=mask)
    assert "key_mask" in str(error.value)


def test_ring_is_refused_before_any_tensor_or_curve():
    with pytest.raises(NotImplementedError, match="ring sequence parallelism"):
        SPAttention(strategy="ring", skip_softmax=SkipSoftmax(target_sparsity=0.5))


def test_sparsity_needs_a_calibration():
    with pytest.raises(ValueError, match="no skip-softmax calibration"):
        SPAttention(backend="reference", skip_softmax=SkipSoftmax(target_sparsity=0.5))(*inputs("cpu", rows=16))


def test_gate_needs_a_timestep():
    skip = SkipSoftmax(threshold=0.1, disabled_until_timestep=0.6)
    with pytest.raises(ValueError, match="timestep"):
        SPAttention(backend="reference", skip_softmax=skip)(*inputs("cpu", rows=16))


def test_benchmark_skips_on_peaked_inputs_alone(capsys):
    sizes = "--tokens 1024 --heads 1 --rounds 1 --thresholds 0.1"
    benchmark.main(f"--device cpu --backend reference --baseline torch {sizes}".split())
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "%" in line]
    skipped = {row[0]: float(row[3].rstrip("%")) for row in rows}
    assert skipped["local + sink"] > skipped["local"] > skipped["flat"] == 0
