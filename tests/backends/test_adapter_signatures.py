"""Adapters against their libraries' recorded signatures. No kernel runs, so this says nothing of results."""

import sys

import pytest
import torch

from sp_attn.backends import ascend, fa2, fa3, fa4, flashinfer, trtllm
from sp_attn.backends.base import Feature, KernelParams
from sp_attn.errors import UnsupportedError
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block
from sp_attn.plan.rounding import Rounding
from tests.backends.signatures import stand_ins

BY_LABEL = {b.label: b for library in (ascend, fa2, fa3, fa4, flashinfer, trtllm) for b in library.BACKENDS}
FLASHINFER = "flashinfer-python==0.7.8"
ADAPTERS = [
    ("FlashAttention-2", "flash-attn==2.7.0.post2", None),
    ("FlashAttention-2", "flash-attn==2.8.3.post2", None),
    (
        "FlashAttention-3",
        "fa3-fwd==0.0.3",
        "flash_attn_interface",
    ),  # fa3-fwd keeps the full build's functions
    ("FlashAttention-4", "flash-attn-4==4.0.0b43", None),
    ("flash-attn-npu", "flash-attn-npu==0.3.0", None),
    ("flash-attn-npu", "flash-attn-npu==0.4.2.post1", None),
    ("flash-attn-npu", "flash-attn-npu==0.3.0", "flash_attn_npu_v3.flash_attn_interface"),
    ("flash-attn-npu 0.1", "flash-attn-npu==0.1.1", None),
    ("FlashInfer prefill", FLASHINFER, None),
    ("TRT-LLM-gen", FLASHINFER, None),
]
WITH_OTHER_NEEDS = ("FlashAttention-3", "TRT-LLM-gen")  # build flags, and downloaded kernels
ROWS, KEYS = 6, 10
PARAMS = KernelParams(torch.device("cpu"), torch.bfloat16, 1, 4, 2, 128, 128, scale=0.3)
# Each tensor is filled with its own number, to show which parameter it reached.
FILLS = {"q": 1, "k": 2, "v": 3, "dout": 4, "out": 5, "lse": 6}
SPELLINGS = {
    "query": "q",
    "key": "k",
    "k_cache": "k",
    "value": "v",
    "v_cache": "v",
    "softmax_lse": "lse",
    "is_causal": "causal",
    "sm_scale": "softmax_scale",
    "bmm1_scale": "softmax_scale",
}


def filled(name, rows=ROWS, keys=KEYS):
    if name == "lse":
        return torch.full((1, PARAMS.heads, rows), float(FILLS[name]))
    shape = (keys, PARAMS.kv_heads) if name in "kv" else (rows, PARAMS.heads)
    return torch.full((1, *shape, PARAMS.head_dim), FILLS[name], dtype=PARAMS.dtype)


def claimed_calls():
    for label, release, module in ADAPTERS:
        capabilities = BY_LABEL[label].capabilities
        bands = [FULL, CAUSAL, *[(4, 2)] * (Feature.WINDOW in capabilities.features)]
        for band in bands:
            yield label, release, module, (Block(0, ROWS, 0, KEYS, *band),)
            if capabilities.rules.batching != "single":
                yield label, release, module, (Block(0, 2, 0, 3, *band), Block(2, ROWS, 3, KEYS, *band))


def assert_describes_the_call(arguments, blocks, params, tensors):
    arguments = {SPELLINGS.get(name, name): value for name, value in arguments.items()}
    for name in tensors:
        assert (arguments[name] == FILLS[name]).all(), name
    assert arguments["softmax_scale"] == params.scale
    assert arguments.get("softcap", 0.0) == params.softcap
    assert arguments["causal"] == (blocks[0].band == CAUSAL)
    window = arguments.get("window_size") or [arguments.get(f"window_size_{s}") for s in ("left", "right")]
    expected = FULL if arguments["causal"] else blocks[0].band
    assert tuple(-1 if side is None else side for side in window) == expected
    if len(blocks) > 1:
        assert arguments["cu_seqlens_q"].tolist() == [0, 2, ROWS]
        assert arguments["cu_seqlens_k"].tolist() == [0, 3, KEYS]
        assert (arguments["max_seqlen_q"], arguments["max_seqlen_k"]) == (4, 7)


@pytest.mark.parametrize(("label", "release", "module", "blocks"), list(claimed_calls()))
def test_arguments_reach_the_right_parameters(monkeypatch, label, release, module, blocks):
    calls = stand_ins.install(monkeypatch, release, module)
    backend = BY_LABEL[label]
    features = backend.capabilities.features
    params = PARAMS._replace(softcap=7.0 if Feature.SOFTCAP in features else 0.0, deterministic=True)
    kernel = backend.kernel(blocks, params)

    out, lse = kernel.forward(*map(filled, "qkv"), None)
    assert (out.shape, lse.shape) == (filled("out").shape, filled("lse").shape)
    assert_describes_the_call(calls.pop(), blocks, params, "qkv")

    if Feature.BACKWARD in features:
        gradients = kernel.backward(*map(filled, ("dout", "q", "k", "v", "out", "lse")), None)
        assert [x.shape for x in gradients] == [filled(name).shape for name in "qkv"]
        assert_describes_the_call(calls[0], blocks, params, FILLS)
        assert calls[0]["deterministic"] is True


@pytest.mark.parametrize(("label", "release", "module"), [a for a in ADAPTERS if a[0] not in WITH_OTHER_NEEDS])
def test_probe_accepts_the_release(monkeypatch, label, release, module):
    stand_ins.install(monkeypatch, release, module)
    backend = BY_LABEL[label]
    assert backend.probe(backend.capabilities) == backend.capabilities


def test_stand_ins_reject_a_misspelt_keyword(monkeypatch):
    stand_ins.install(monkeypatch, "fa3-fwd==0.0.3")
    with pytest.raises(TypeError, match="causal"):
        sys.modules["fa3_fwd_interface"]._flash_attn_backward(*map(filled, FILLS), causal=True)


@pytest.fixture
def hopper_calls(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return stand_ins.install(monkeypatch, FLASHINFER)


@pytest.mark.parametrize("label", ["TRT-LLM FMHA v2", "TRT-LLM-gen"])
@pytest.mark.parametrize(("threshold", "factor"), [(None, 0), (0.25, 0.25 * KEYS)])
def test_trtllm_gets_the_threshold_times_its_keys(hopper_calls, label, threshold, factor):
    kernel = BY_LABEL[label].kernel((Block(0, ROWS, 0, KEYS),), PARAMS._replace(skip_threshold=threshold))
    kernel.forward(*map(filled, "qkv"), None)
    assert hopper_calls[0]["skip_softmax_threshold_scale_factor"] == factor


@pytest.mark.parametrize(
    ("rows", "keys", "band", "mode"),
    [(6, 10, CAUSAL, "causal"), (10, 6, FULL, "padding"), (10, 10, FULL, "padding")],
)
def test_fmha_v2_gets_dense_buffers_of_one_length(hopper_calls, rows, keys, band, mode):
    q, k, v = (filled(name, rows, keys).transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv")
    out, lse = trtllm.FmhaV2Kernel((Block(0, rows, 0, keys, *band),), PARAMS).forward(q, k, v, None)
    assert (out.shape, lse.shape) == (q.shape, (1, PARAMS.heads, rows))

    (call,) = hopper_calls
    assert (call["input_layout"], call["mask_mode"]) == ("CONTIGUOUS_Q_KV", mode)
    assert call["max_q_len"] <= call["max_kv_len"]
    assert (call["cum_seq_lens_q"].tolist(), call["cum_seq_lens_kv"].tolist()) == ([0, rows], [0, keys])
    queries, kv = call["qkv"]
    assert queries.is_contiguous() and kv.is_contiguous()
    assert queries[:, 0, 0].tolist() == [1] * rows + [0] * (10 - rows)
    assert kv[:, :, 0, 0].tolist() == [[2, 3]] * keys + [[0, 0]] * (10 - keys)


@pytest.mark.parametrize(
    ("blocks", "changes", "message"),
    [
        ([Block(0, 6, 0, 10)], {"head_dim": 72, "value_dim": 72}, "unsupported head dim"),
        ([Block(0, 6, 0, 10)], {"head_dim": 192}, "unsupported head dim"),
        ([Block(0, 6, 0, 10)], {"dtype": torch.float16}, "unsupported dtype"),
        ([Block(0, 6, 0, 10)], {"scale": 0.0}, "unsupported softmax_scale"),
        ([Block(0, 6, 0, 10, 4, 0)], {}, "unsupported blocks"),
        ([Block(0, 10, 0, 6, *CAUSAL)], {}, "unsupported blocks"),
        ([Block(0, 2, 0, 3), Block(2, 6, 3, 10)], {}, "unsupported blocks"),
    ],
)
def test_fmha_v2_refuses_what_it_would_get_wrong(hopper_calls, blocks, changes, message):
    with pytest.raises(UnsupportedError, match=message):
        trtllm.FmhaV2Kernel(tuple(blocks), PARAMS._replace(**changes))


def test_fmha_v2_refuses_tensors_that_were_not_planned(hopper_calls):
    kernel = trtllm.FmhaV2Kernel((Block(0, ROWS, 0, KEYS),), PARAMS)
    q, k, v = map(filled, "qkv")
    with pytest.raises(UnsupportedError, match="does not support attn_mask"):
        kernel.forward(q, k, v, torch.ones(1, 1, KEYS, dtype=torch.bool))
    with pytest.raises(ValueError, match="planned"):
        kernel.forward(q, k, v[..., :64], None)
    assert not hopper_calls


def test_fmha_v2_refuses_a_first_gpu_of_another_kind(hopper_calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if device == 0 else (9, 0))
    with pytest.raises(UnsupportedError, match="CUDA_VISIBLE_DEVICES"):
        trtllm.FmhaV2Kernel((Block(0, ROWS, 0, KEYS),), PARAMS)


@pytest.mark.parametrize("blocks", [(Block(0, ROWS, 0, KEYS),), (Block(0, 2, 0, 3), Block(3, ROWS, 3, KEYS))])
def test_fa3_gets_fp8_tensors_and_a_row_of_scales_for_each_segment(monkeypatch, blocks):
    calls = stand_ins.install(monkeypatch, "fa3-fwd==0.0.3", "flash_attn_interface")
    params = PARAMS._replace(batch=2, rounding=Rounding("fp8", None, 128, 128, scales_by_head=True))
    q, k, v = (filled(name).expand(2, -1, -1, -1).to(torch.float8_e4m3fn).view(torch.uint8) for name in "qkv")
    scales = torch.arange(8.0).view(2, 2, 2)
    out, _ = (
        BY_LABEL["FlashAttention-3"].kernel(blocks, params).with_head_scales(scales.unbind()).forward(q, k, v, None)
    )
    (arguments,) = calls
    assert out.dtype == params.dtype and {arguments[name].dtype for name in "qkv"} == {torch.float8_e4m3fn}
    assert [arguments[name].float().unique().item() for name in "qkv"] == [FILLS[name] for name in "qkv"]
    batch_rows = [0, 1] if len(blocks) == 1 else [0, 0, 0, 1, 1, 1]  # the gap is a segment too
    assert torch.equal(torch.stack([arguments["q_descale"], arguments["k_descale"]]), scales[:, batch_rows])
