"""`Quantization` on one device, against float64. tests/distributed has the exchange."""

import copy
import pickle
from unittest import mock

import pytest
import torch

from sp_attn import Layout, Mask, Quantization, ShardedKVCache, SkipSoftmax, SPAttention, UnsupportedError, VideoSparse
from sp_attn.call.deviation import attend_rehearsing
from sp_attn.call.request import Arguments
from sp_attn.kernels.rounding import plain
from sp_attn.runtime.actions import rounding
from tests import oracle
from tests.rounded_inputs import MODES, MOST_ERROR, draw, limit_for, mean_error

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)  # the interpreter has no sound bf16
FP8 = Quantization(kernel="fp8")
every_kernel = pytest.mark.parametrize("kernel", ["int8", "fp8"])
# On the CPU, `auto` is the imitation. The interpreter is slow, so most tests leave it out of a quick run.
INTERPRETED = [] if ON_GPU else ["triton"]
every_backend = pytest.mark.parametrize(
    "backend", ["auto", *(pytest.param(x, marks=pytest.mark.slow) for x in INTERPRETED)]
)


@pytest.fixture(autouse=True)
def interpreted_attention_gets_interpreted_rounding(request, monkeypatch):
    if not ON_GPU and "backend" in request.fixturenames:
        kernels = plain
        if request.getfixturevalue("backend") == "triton":
            kernels = pytest.importorskip("sp_attn.kernels.rounding.fused")
        monkeypatch.setattr(rounding, "rounding_kernels", lambda *_: kernels)


def placed(tensors, dtype=DTYPE):
    return [x.to(DEVICE, dtype) for x in tensors]


def exact(inputs, visible=None, **options):
    q, k, v = (x.cpu().double() for x in inputs)
    return oracle.plain_attention(
        q, k, v, oracle.visibility(q.shape[1], k.shape[1]) if visible is None else visible, **options
    )


TRAPS = {"normal": {}, "outliers": {"outliers": 60.0}, "offset": {"offset": 5.0}, "small offset": {"offset": 0.03}}


@pytest.mark.parametrize("trap", TRAPS.values(), ids=TRAPS)
def test_the_stated_errors_hold_on_75600_keys(trap):
    inputs = placed(draw(64, 75_600, heads=(1, 1), dims=(128, 128), **trap), torch.bfloat16)
    expected, _ = exact(inputs)
    for name in ("int8 exchange", "int8 both", "fp8 both"):
        out = attend_rehearsing(SPAttention(quantization=MODES[name])._settings, Arguments(*inputs))
        assert out.dtype == torch.bfloat16
        assert 1e-3 < mean_error(out, expected) < limit_for(MODES[name]), name


@every_backend
@every_kernel
@pytest.mark.parametrize("softcap", [0.0, 10.0])
def test_the_means_leave_the_lse_the_sinks_and_the_softcap_as_they_were(backend, kernel, softcap):
    inputs = placed(draw(100, 260, batch=2, outliers=30.0, offset=1.0))
    sinks, visible = torch.tensor([3.0, 5.0, 7.0, -2.0]), oracle.visibility(100, 260, causal=True)
    attn = SPAttention(backend=backend, causal=True, softcap=softcap, quantization=Quantization(kernel))
    out, lse = attn(*inputs, sinks=sinks.to(DEVICE), return_lse=True)
    exact_out, exact_lse = exact(inputs, visible, softcap=softcap, sinks=sinks)
    assert mean_error(out, exact_out) < 0.02  # the offset is most of the output, and is not rounded
    assert (lse.cpu() - exact_lse).abs().max() < 0.05
    assert torch.equal(out, attn(*inputs, sinks=sinks.to(DEVICE)))


def hidden_by(how):
    """Arguments of a call, its options, and what 64 queries then see of 200 keys."""
    everything, scattered = (
        torch.ones(64, 200, dtype=torch.bool),
        torch.rand(64, 200, generator=torch.Generator()) > 0.5,
    )
    kept = torch.arange(200) % 3 > 0
    return {
        "key mask": ({"key_mask": kept[None].to(DEVICE)}, {}, everything & kept),
        "key mask by head": ({"key_mask": kept.expand(1, 4, -1).to(DEVICE)}, {}, everything & kept),
        "window": ({}, {"window_size": (50, 0)}, oracle.visibility(64, 200, window=(50, 0))),
        "scattered mask": ({"mask": Mask.from_dense(scattered & kept)}, {}, scattered & kept),
    }[how]


@every_backend
@every_kernel
@pytest.mark.parametrize("how", ["key mask", "key mask by head", "window", "scattered mask"])
def test_keys_that_no_query_sees_change_no_bit(backend, kernel, how):
    arguments, options, visible = hidden_by(how)
    q, k, v = placed(draw(64, 200, outliers=30.0, offset=0.5))
    attn = SPAttention(backend=backend, quantization=Quantization(kernel), **options)
    out = attn(q, k, v, **arguments)
    assert mean_error(out, exact((q, k, v), visible)[0]) < MOST_ERROR
    hidden = ~visible.any(0)[:, None, None].to(DEVICE)
    for junk in (6e4, torch.nan) if "key_mask" in arguments else (6e4,):
        assert torch.equal(out, attn(q, k.masked_fill(hidden, junk), v.masked_fill(hidden, junk), **arguments))


@every_kernel
@pytest.mark.parametrize("cut", ["causal", "window", "documents"])
def test_keys_that_a_mask_shows_only_to_queries_out_of_reach_change_no_bit(monkeypatch, kernel, cut):
    monkeypatch.setattr(rounding, "_WORDS_AT_ONCE", 500)  # so that the pattern is read in several parts
    options, arguments, in_reach = {
        "causal": ({"causal": True}, {}, oracle.visibility(300, 300, causal=True)),
        "window": ({"window_size": (37, 20)}, {}, oracle.visibility(300, 300, window=(37, 20))),
        "documents": ({}, {"cu_seqlens": [0, 96, 211, 300]}, oracle.visibility(300, 300, documents=[0, 96, 211, 300])),
    }[cut]
    hidden, scattered = torch.arange(300) % 3 == 0, torch.rand(300, 300, generator=torch.Generator()) > 0.98
    shown = torch.where(hidden, ~in_reach, scattered)
    q, k, v = placed(draw(300, 300, outliers=30.0, offset=0.5))
    attn = SPAttention(quantization=Quantization(kernel), **options)
    measurer = rounding.rounding_kernels(q.device, 1).Measurer
    with mock.patch.object(measurer, "__call__", autospec=True, side_effect=measurer.__call__) as measure:
        out = attn(q, k, v, mask=Mask.from_dense(shown), **arguments)
    _, _, counted, _ = measure.call_args.args
    assert torch.equal(counted.flatten().cpu(), (shown & in_reach).any(0))
    assert mean_error(out, exact((q, k, v), shown & in_reach)[0]) < MOST_ERROR
    k, v = (x.masked_fill(hidden[:, None, None].to(DEVICE), 6e4) for x in (k, v))
    assert torch.equal(out, attn(q, k, v, mask=Mask.from_dense(shown), **arguments))


@every_backend
def test_queries_that_see_no_key_change_no_bit(backend):
    q, k, v = placed(draw(100, 60))
    attn = SPAttention(backend=backend, window_size=(-1, 7), quantization=FP8)
    out = attn(q, k, v)
    assert mean_error(out, exact((q, k, v), oracle.visibility(100, 60, window=(-1, 7)))[0]) < MOST_ERROR
    q[:, :33] = 6e4
    assert torch.equal(out, attn(q, k, v))


@every_backend
@every_kernel
def test_padding_with_huge_queries_and_an_empty_batch_row(backend, kernel):
    inputs = placed(draw(100, 100, batch=2, outliers=30.0, offset=0.5))
    kept = torch.arange(100) < torch.tensor([[70], [0]])
    padded = [x.masked_fill(~kept[:, :, None, None].to(DEVICE), 3e4) for x in inputs]
    attn = SPAttention(backend=backend, quantization=Quantization(kernel))
    out, lse = attn(*padded, key_mask=kept.to(DEVICE), return_lse=True)
    assert mean_error(out[:1, :70], exact([x[:1, :70] for x in inputs])[0]) < MOST_ERROR
    assert (out[1] == 0).all() and lse[1].isneginf().all()


@pytest.mark.parametrize("backend", ["auto", *INTERPRETED])
@every_kernel
def test_a_document_is_not_spoiled_by_another(backend, kernel):
    q, k, v = draw(200, 200, outliers=30.0)
    q[:, 90:], k[:, 90:], v[:, 90:] = q[:, 90:] / 1000, -k[:, 90:] * 1000, v[:, 90:] * 5000 + 9000
    inputs, documents = placed((q, k, v)), [0, 90, 90, 200]
    out = SPAttention(backend=backend, causal=True, quantization=Quantization(kernel))(*inputs, cu_seqlens=documents)
    expected, _ = exact(inputs, oracle.visibility(200, 200, causal=True, documents=documents))
    assert mean_error(out[:, :90], expected[:, :90]) < MOST_ERROR
    assert mean_error(out[:, 90:], expected[:, 90:]) < MOST_ERROR


@every_backend
@every_kernel
@pytest.mark.parametrize("tensor", [0, 1, 2], ids="qkv")
def test_a_value_that_is_not_finite_shows_and_stays_in_its_head(backend, kernel, tensor):
    inputs = placed(draw(64, 200))
    clean, _ = exact(inputs)
    inputs[tensor][0, 9, 0, 3] = torch.inf
    out = SPAttention(backend=backend, quantization=Quantization(kernel))(*inputs)
    assert out[0, 9, 0, 3].isnan()
    assert mean_error(out[:, :, 2:], clean[:, :, 2:]) < MOST_ERROR


@every_kernel
def test_zeros_and_empty_tensors(kernel):
    q, k, v = placed(draw(64, 200))
    attn = SPAttention(causal=True, quantization=Quantization(kernel))
    assert torch.equal(attn(q * 0, k * 0, v * 0 + 3), q * 0 + 3)
    assert (attn(q, k[:, :0], v[:, :0]) == 0).all()
    assert attn(q[:, :0], k, v).shape == (1, 0, 4, 64)
    assert attn(q[:0], k[:0], v[:0]).shape == (0, 64, 4, 64)


@pytest.mark.parametrize("quantization", MODES.values(), ids=MODES)
def test_measure_error_tells_the_heads_apart(quantization):
    q, k, v = draw(200, 200, outliers=30.0)
    v[:, :, 1] += 50  # the output of the last two heads, which rounding the rest hardly changes
    inputs, attn = placed((q, k, v)), SPAttention(quantization=quantization)
    deviation = attn.measure_error(*inputs)
    assert min(deviation.by_head[:2]) > 0.005 and max(deviation.by_head[:2]) < limit_for(quantization)
    assert max(deviation.by_head[2:]) < min(deviation.by_head[:2]) / 2
    assert min(deviation.by_head) < deviation.mean < max(deviation.by_head)
    if quantization.exchange is None:
        in_float64 = mean_error(attn(*inputs)[:, :, 0], exact(inputs)[0][:, :, 0])
        assert deviation.by_head[0] == pytest.approx(in_float64, rel=0.05)


def test_one_rank_sends_nothing_and_so_rounds_nothing():
    inputs, attn = placed(draw(64, 64)), SPAttention(quantization=Quantization(exchange="fp8"))
    assert torch.equal(attn(*inputs), SPAttention()(*inputs))
    assert "8 bits     nothing" in str(attn.explain(*inputs))
    assert str(SPAttention(quantization=Quantization()).explain(*inputs)) == str(SPAttention().explain(*inputs))


@pytest.mark.parametrize("capacity", [None, 256])
def test_a_prefill_is_rounded_and_a_decode_step_is_not(capacity):
    inputs = placed(draw(161, 161, outliers=30.0))
    attn, cache = SPAttention(causal=True, quantization=FP8), ShardedKVCache(capacity=capacity)
    expected, _ = exact(inputs, oracle.visibility(161, 161, causal=True))
    for start, stop, least, most in ((0, 100, 0.02, MOST_ERROR), (100, 160, 0.02, MOST_ERROR), (160, 161, 0, 0.005)):
        new = [x[:, start:stop] for x in inputs]
        assert ("8 bits" in str(attn.explain(*new, cache=cache))) == bool(least)
        assert least < mean_error(attn(*new, cache=cache), expected[:, start:stop]) < most


def test_copies_and_compiled_graphs_keep_it():
    inputs, layout, attn = placed(draw(64, 64)), Layout.contiguous(64), SPAttention(quantization=FP8)
    out = attn(*inputs, layout)
    assert mean_error(out, exact(inputs)[0]) > 0.02
    for other in (
        copy.deepcopy(attn),
        pickle.loads(pickle.dumps(attn)),
        torch.compile(attn, backend="aot_eager", fullgraph=True),
    ):
        assert torch.equal(other(*inputs, layout), out)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@every_kernel
def test_a_cuda_graph_measures_its_new_inputs(kernel):
    inputs, attn = placed(draw(64, 200)), SPAttention(quantization=Quantization(kernel))
    attn(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attn(*inputs)
    inputs[1].add_(20)
    inputs[2].mul_(1000)
    graph.replay()
    assert mean_error(out, exact(inputs)[0]) < MOST_ERROR


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: Quantization(kernel="int4"), ValueError, "kernel must be None, 'int8' or 'fp8'"),
        (lambda x: Quantization(exchange=True), ValueError, "exchange must be None"),
        (lambda x: SPAttention(quantization="fp8"), TypeError, "must be a Quantization"),
        (lambda x: SPAttention(quantization=FP8, dropout_p=0.1), UnsupportedError, "dropout_p"),
        (lambda x: SPAttention(quantization=FP8, skip_softmax=SkipSoftmax(0.1)), UnsupportedError, "no 8-bit kernel"),
        (lambda x: SPAttention(quantization=FP8, sparse=VideoSparse((4, 4, 4), topk=1)), UnsupportedError, "sparse"),
        (lambda x: SPAttention(quantization=FP8)(x.requires_grad_(), x, x), UnsupportedError, "no backward"),
        (lambda x: SPAttention(quantization=FP8, backend="torch")(x, x, x), UnsupportedError, "backend='reference'"),
        (lambda x: SPAttention().measure_error(x, x, x), ValueError, "quantization="),
        (lambda x: SPAttention(quantization=FP8).measure_error(x, x, x, cache=ShardedKVCache()), ValueError, "cache"),
        (lambda x: SPAttention(quantization=FP8)(x, x, x, cu_seqlens=range(2**14 + 2)), UnsupportedError, "16,384"),
    ],
)
def test_refusals_name_their_cause(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(torch.zeros(1, 2**14 + 1, 1, 16, dtype=DTYPE, device=DEVICE))
