"""`Quantization` across ranks, against float64."""

import pytest
import torch

from sp_attn import Layout, Mask, Quantization, RankMismatchError, ShardedKVCache, SkipSoftmax, SPAttention
from sp_attn.runtime.actions import rounding
from tests import oracle
from tests.distributed.harness import ON_GPU, RANK, SIZE, counted_bytes, every_strategy, forced_grain, several_ranks
from tests.rounded_inputs import MODES, MOST_ERROR, draw, limit_for, mean_error

pytestmark = several_ranks

DIMS = (128, 128) if ON_GPU else (64, 64)
TOKENS = 250
# Each way in which a tensor meets its kernel: restored, rounded where it arrives, and rounded where it leaves.
WAYS = {name: MODES[name] for name in ("int8 exchange", "int8 kernel", "fp8 both")}
every_way = pytest.mark.parametrize("quantization", WAYS.values(), ids=WAYS)


def attend(device, inputs, layout, options, kv_layout=None, key_mask=None, dtype=torch.bfloat16, **arguments):
    """The whole output and LSE, and what float64 makes of the same inputs, with NaN in the masked slots for ours."""
    q, k, v = (x.to(dtype) for x in inputs)
    keys, given = kv_layout or layout, (k, v)
    window, documents = options.get("window_size", (-1, -1)), arguments.get("cu_seqlens")
    visible = oracle.visibility(q.shape[1], k.shape[1], options.get("causal"), window, documents)
    if (shown := arguments.pop("shown", None)) is not None:
        visible, arguments["mask"] = visible & shown, Mask.from_dense(shown)
    if key_mask is not None:
        visible, given = (
            visible & key_mask[:, None, None],
            [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in given],
        )
        arguments["key_mask"] = keys.shard(key_mask.to(device))
    sinks = arguments.pop("sinks", None)
    shards = layout.shard(q.to(device)), *(keys.shard(x.to(device)) for x in given)
    out, lse = SPAttention(**options)(
        *shards,
        layout,
        kv_layout=kv_layout,
        sinks=None if sinks is None else sinks.to(device),
        return_lse=True,
        **arguments,
    )
    assert out.dtype == dtype and out.is_contiguous()
    exact = oracle.plain_attention(q.double(), k.double(), v.double(), visible, None, options.get("softcap", 0), sinks)
    return layout.gather(out).cpu(), layout.gather(lse, dim=2).cpu(), *exact


def assert_close(quantization, out, lse, exact_out, exact_lse, lse_slack=0.25):
    assert 1e-3 < mean_error(out, exact_out) < limit_for(quantization)
    # No token is far off, as one with another's scale or mean would be.
    errors, sizes = (out - exact_out).flatten(2).norm(dim=2), exact_out.flatten(2).norm(dim=2)
    assert (errors <= 3 * limit_for(quantization) * sizes).all()
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=lse_slack)


@every_strategy
@pytest.mark.parametrize("quantization", MODES.values(), ids=MODES)
def test_every_mode_under_every_strategy(device, strategy, quantization):
    inputs = draw(TOKENS, TOKENS, dims=DIMS, batch=2, outliers=40.0, offset=0.1)
    options = {**strategy, "causal": True, "quantization": quantization}
    assert_close(quantization, *attend(device, inputs, Layout.zigzag(TOKENS), options))


def unlike_documents():
    q, k, v = draw(TOKENS, TOKENS, dims=DIMS, outliers=40.0, offset=0.1)
    k[:, 100:180] *= -1
    v[:, 100:180] = 1000 * v[:, 100:180] - 300
    return q, k, v


def hard_cases():
    """Inputs, a layout, options and arguments."""
    usual = draw(TOKENS, TOKENS, dims=DIMS, outliers=40.0, offset=0.1)
    contiguous, documents = Layout.contiguous(TOKENS), [0, 100, 180, 183, TOKENS]
    joint = Layout.concat(Layout.replicated(30), Layout.contiguous(TOKENS - 30))
    holes = torch.arange(TOKENS)[None] % 5 > 0
    scattered = torch.rand(TOKENS, TOKENS, generator=torch.Generator().manual_seed(0)) > 0.5
    return {
        "documents": (unlike_documents(), Layout.zigzag(TOKENS), {"causal": True}, {"cu_seqlens": documents}),
        "softcap, documents": (unlike_documents(), contiguous, {"softcap": 20.0}, {"cu_seqlens": documents}),
        "text, key mask, sinks": (usual, joint, {}, {"key_mask": holes, "sinks": torch.tensor([4.0, 6, 8, 0])}),
        "an empty rank, window": (
            usual,
            Layout.from_lengths([0] * (SIZE - 1) + [TOKENS]),
            {"window_size": (40, 5)},
            {},
        ),
        "an empty rank, documents": (
            unlike_documents(),
            Layout.from_lengths([0] * (SIZE - 1) + [TOKENS]),
            {},
            {"cu_seqlens": documents},
        ),
        "replicated keys": (usual, contiguous, {}, {"kv_layout": Layout.replicated(TOKENS)}),
        "three heads": (draw(TOKENS, TOKENS, (3, 1), DIMS, outliers=40.0), contiguous, {}, {}),
        "scattered mask": (usual, contiguous, {}, {"shown": scattered}),
    }


HARD_CASES = [
    *("documents", "softcap, documents", "text, key mask, sinks", "an empty rank, window"),
    *("an empty rank, documents", "replicated keys", "three heads", "scattered mask"),
]


@every_strategy
@every_way
@pytest.mark.parametrize("case", HARD_CASES)
def test_masks_and_layouts_in_waves(device, strategy, quantization, case):
    inputs, layout, options, arguments = hard_cases()[case]
    with forced_grain(1, True) if strategy["strategy"] in ("ulysses", "hybrid") else forced_grain(2, True):
        results = attend(device, inputs, layout, {**strategy, **options, "quantization": quantization}, **arguments)
    assert_close(quantization, *results)


@every_strategy
@pytest.mark.parametrize("layout", [Layout.contiguous, Layout.zigzag])
def test_queries_that_see_no_key_set_no_scale(device, strategy, layout):
    q, k, v = draw(TOKENS, 100, dims=DIMS)
    q[:, :150] *= 1e8
    options = {**strategy, "causal": True, "quantization": MODES["fp8 both"]}
    assert_close(MODES["fp8 both"], *attend(device, (q, k, v), layout(TOKENS), options, layout(100)))


@pytest.mark.parametrize("quantization", [MODES["int8 exchange"], MODES["fp8 both"]], ids=["restored", "kept"])
def test_the_triton_rounding_kernels_in_fp16(device, monkeypatch, quantization):
    """On a CPU, in the interpreter."""
    fused = pytest.importorskip("sp_attn.kernels.rounding.fused")
    monkeypatch.setattr(rounding, "rounding_kernels", lambda *_: fused)
    options, documents = {"strategy": "ulysses", "quantization": quantization}, [0, 100, 180, TOKENS]
    with forced_grain(2, False):
        results = attend(
            device, unlike_documents(), Layout.zigzag(TOKENS), options, dtype=torch.float16, cu_seqlens=documents
        )
    assert_close(quantization, *results)


@every_strategy
@pytest.mark.parametrize("name", ["fp8 exchange", "fp8 both"])
def test_no_error_builds_up_and_none_is_added_by_the_kernels_format(device, strategy, name):
    """Ulysses rounds each tensor once. So does any ring, however long, and the kernel does not round it again."""
    inputs, layout = draw(TOKENS, TOKENS, dims=DIMS, outliers=40.0), Layout.contiguous(TOKENS)

    def error(**options):
        out, _, exact, _ = attend(device, inputs, layout, options)
        return mean_error(out, exact)

    if name == "fp8 both":  # an INT8 exchange adds 0.7% in quadrature, for the output
        alone = error(**strategy, quantization=Quantization("fp8"))
        assert error(**strategy, quantization=Quantization("fp8", "int8")) < 1.05 * alone
    assert error(**strategy, quantization=MODES[name]) < 1.05 * error(strategy="ulysses", quantization=MODES[name])


@every_strategy
@pytest.mark.parametrize("name", ["int8 exchange", "fp8 both"])
def test_about_half_the_bytes_travel(device, strategy, name):
    layout = Layout.contiguous(256 * SIZE)
    shards = [
        layout.shard(x.to(device, torch.bfloat16)) for x in draw(layout.seq_len, layout.seq_len, (SIZE, SIZE), DIMS)
    ]
    attn = SPAttention(**strategy, quantization=MODES[name])
    plan, in_16_bits = attn.explain(*shards, layout), SPAttention(**strategy).explain(*shards, layout)
    with counted_bytes() as counted:
        attn(*shards, layout)
    assert (counted["sent"], counted["received"]) == (plan.bytes_sent, plan.bytes_received)
    assert 0.5 < plan.bytes_sent / in_16_bits.bytes_sent < 0.54 + 0.01 * SIZE  # the moments go to every rank


@pytest.mark.parametrize("replicated", [0, 100])
def test_measure_error_is_the_same_on_all_ranks_and_right(device, replicated):
    inputs = draw(TOKENS, TOKENS, dims=DIMS)
    inputs[0][:, :replicated] /= 10  # these rows err less, so it shows if they count on every rank
    layout = Layout.concat(Layout.replicated(replicated), Layout.contiguous(TOKENS - replicated))
    options = {"strategy": "ulysses", "quantization": MODES["fp8 exchange"]}
    out, _, exact, _ = attend(device, inputs, layout, options)
    deviation = SPAttention(**options).measure_error(
        *(layout.shard(x.to(device, torch.bfloat16)) for x in inputs), layout
    )
    assert deviation.mean == pytest.approx(mean_error(out, exact), rel=0.01)


def test_a_cache_takes_rounded_prefills_and_exact_decode_steps(device):
    inputs = [x.to(device, torch.bfloat16) for x in draw(201, 201, dims=DIMS, outliers=40.0)]
    exact, _ = oracle.plain_attention(*(x.cpu().double() for x in inputs), oracle.visibility(201, 201, causal=True))
    attn, cache = SPAttention(strategy="ulysses", causal=True, quantization=MODES["fp8 both"]), ShardedKVCache()
    errors = []
    for start, layout in ((0, Layout.zigzag(120)), (120, Layout.contiguous(80)), (200, Layout.replicated(1))):
        rows = slice(start, start + layout.seq_len)
        out = attn(*(layout.shard(x[:, rows]) for x in inputs), layout, cache=cache)
        errors.append(mean_error(layout.gather(out), exact[:, rows]))
    assert errors[2] < 0.01 < min(errors[:2]) and max(errors) < MOST_ERROR


def test_the_exchange_combines_with_skip_softmax(device):
    options = {"skip_softmax": SkipSoftmax(1e-9), "backend": "reference", "quantization": MODES["int8 exchange"]}
    inputs = draw(TOKENS, TOKENS, outliers=40.0)
    assert_close(MODES["int8 exchange"], *attend(device, inputs, Layout.contiguous(TOKENS), options))


def test_ranks_that_differ_in_it_all_raise(device):
    x = torch.zeros(1, 8, 4, DIMS[0], dtype=torch.bfloat16, device=device)
    with pytest.raises(RankMismatchError, match="quantization"):
        SPAttention(quantization=None if RANK else MODES["int8 exchange"])(x, x, x)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("cause", ["quantization", "cache", "return_lse"])
def test_all_ranks_raise_if_one_cannot_measure_the_error(device, check, cause):
    x = torch.zeros(1, 8, 4, DIMS[0], dtype=torch.bfloat16, device=device)
    quantization = None if cause == "quantization" and not RANK else MODES["int8 exchange"]
    arguments = {"cache": {"cache": ShardedKVCache()}, "return_lse": {"return_lse": True}}.get(cause, {})
    attn = SPAttention(quantization=quantization, check=check, timeout=20)
    with pytest.raises(RankMismatchError if RANK else ValueError, match=f"measure_error.*{cause}"):
        attn.measure_error(x, x, x, Layout.contiguous(8 * SIZE), **({} if RANK else arguments))
