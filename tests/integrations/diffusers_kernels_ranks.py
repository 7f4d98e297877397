"""bf16 models on the fused kernels, on each rank of a launch. On a CPU, other backends stand in for them."""

import copy
from contextlib import contextmanager
from unittest import mock

import diffusers
import pytest
import torch

from sp_attn import Quantization, SkipSoftmax, VideoSparse
from sp_attn.backends.fa3 import Fa3Kernel
from sp_attn.backends.select import ALL_BACKENDS, installed
from sp_attn.integrations.diffusers import parallelize, verify
from sp_attn.plan.schedule.rounder import Rounder
from tests.distributed.harness import SIZE
from tests.integrations import diffusers_models as tiny
from tests.integrations import diffusers_vaes

ON_GPU = torch.cuda.is_available()
WIDE_HEADS = {"num_attention_heads": 4, "attention_head_dim": 128, "num_layers": 1}


@pytest.fixture(scope="module")
def device(pytestconfig):
    return tiny.join_world(pytestconfig)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def on_gpu_or(stand_in, name):
    if ON_GPU and all(isinstance(installed(backend), str) for backend in ALL_BACKENDS if backend.name == name):
        pytest.skip(f"needs the {name} backend")
    return name if ON_GPU else stand_in


def in_bf16(arguments, device):
    def moved(x):
        return x.to(device, torch.bfloat16 if x.is_floating_point() else x.dtype)

    return {name: moved(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


@contextmanager
def fa3_calls():
    """Yields a list that gets the kind of each call to the library."""
    calls, forward = [], Fa3Kernel._forward

    def recording(kernel, q, k, v, segments):
        calls.append("dense" if segments is None else "varlen")
        return forward(kernel, q, k, v, segments)

    with mock.patch.object(Fa3Kernel, "_forward", recording):
        yield calls


@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
@pytest.mark.parametrize("valid", [(8, 8), (2, 6)], ids=["all_valid", "padded"])
def test_qwen_text_masks(device, strategy, valid):
    backend = on_gpu_or("torch", "fa3")
    native = tiny.build("qwen").to(device, torch.bfloat16)
    model = parallelize(copy.deepcopy(native), strategy=strategy, backend=backend)
    arguments = in_bf16(tiny.inputs("qwen", (1, 4, 4), text=8), device)
    mask = (torch.arange(8) < torch.tensor(valid)[:, None]).to(device)
    with fa3_calls() as calls:
        got = model(**arguments, encoder_hidden_states_mask=mask).sample
    expected = native(**arguments, encoder_hidden_states_mask=mask).sample
    print(f"\nqwen {strategy} {valid}: largest error {(got - expected).abs().max():.4f}, {len(calls)} calls of FA3")
    torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)
    assert mask.all() or not torch.allclose(native(**arguments).sample, expected, rtol=1e-2, atol=1e-2)
    if backend == "fa3":
        assert set(calls) == {"varlen"} and len(calls) >= len(model.transformer_blocks)


def first_attention(model, arguments):
    """The first self-attention's output before its projection, where no later layer dilutes an error."""
    seen = []
    with model.blocks[0].attn1.to_out[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].float())):
        assert model(**arguments).sample.isfinite().all()
    return seen[0]


def relative_error(name, local, whole):
    own = whole.tensor_split(torch.distributed.get_world_size(), 1)[torch.distributed.get_rank()]
    error = float((local - own).abs().mean() / own.abs().mean())
    print(f"\n{name}: relative error {error:.4f}")
    return error


def test_wan_with_skip_softmax(device):
    """With so large a threshold every tile but the first is dropped, whichever way a kernel rounds."""
    threshold, native = 1e4, tiny.build("wan", **WIDE_HEADS).to(device, torch.bfloat16)
    skip = SkipSoftmax(threshold=threshold, disabled_until_timestep=0.6)
    model = parallelize(copy.deepcopy(native), skip_softmax=skip, backend=on_gpu_or("reference", "trtllm"))
    late = in_bf16(tiny.inputs("wan", (4, 8, 12), batch=1), device)
    early = late | {"timestep": torch.tensor([900], device=device)}
    got_early, got_late = first_attention(model, early), first_attention(model, late)

    def by_the_rule(layer, hidden, q, k, v):
        return tiny.skipping_attention(q, k, v, threshold)[0] if layer.endswith("attn1") else None

    with tiny.attention_replaced({"": native}, by_the_rule):
        expected = first_attention(native, late)
    assert relative_error("gate closed, against dense", got_early, first_attention(native, early)) < 0.01
    assert relative_error("gate open, against dense", got_late, first_attention(native, late)) > 0.1
    if not ON_GPU or torch.cuda.get_device_capability(device) == (9, 0):  # Blackwell's tiles are not known
        assert relative_error("gate open, against the rule", got_late, expected) < 0.01


def test_wan_with_video_sparse_attention(device):
    grid, tile = (5, 9, 7), (4, 8, 8)
    native = tiny.with_gates(tiny.build("wan", **WIDE_HEADS)).to(device, torch.bfloat16)
    model = parallelize(copy.deepcopy(native), sparse=VideoSparse(grid=None, tile=tile, topk=2))
    arguments = in_bf16(tiny.inputs("wan", grid, batch=1), device)
    got = first_attention(model, arguments)
    with tiny.sparse_reference(native, grid, tile, 2):
        expected = first_attention(native, arguments)
    assert relative_error("sparse, against the definition", got, expected) < 0.01
    assert relative_error("sparse, against dense", got, first_attention(native, arguments)) > 0.1


@pytest.mark.parametrize("guidance_degree", [1] if SIZE % 2 else [1, 2])
def test_a_pipeline_with_a_step_cache_and_tiles(device, guidance_degree):
    """The cache skips the second block at every step but the first, by a margin that bf16 cannot upset."""
    model = tiny.build("wan", **WIDE_HEADS | {"num_layers": 2}).to(device, torch.bfloat16)
    stock = tiny.pipeline("wan", model)
    vae, latents = diffusers_vaes.tiled("AutoencoderKLWan")
    stock.vae, latents = vae.to(device), latents.to(device)
    pipe, calls = parallelize(copy.deepcopy(stock), guidance_degree=guidance_degree), []
    pipe.transformer.blocks[1].ffn.register_forward_hook(lambda *_: calls.append(None))
    for each in (stock, pipe):
        each.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100.0))
    expected, got = (tiny.denoise(each) for each in (stock, pipe))
    pixels = pipe.vae.decode(latents).sample
    assert (got - expected).norm() < 1e-2 * expected.norm()
    assert len(calls) == 2 // guidance_degree
    assert torch.equal(pixels, stock.vae.decode(latents).sample)


def test_wan_in_8_bits(device):
    native = tiny.build("wan", **WIDE_HEADS).to(device, torch.bfloat16)
    model = parallelize(copy.deepcopy(native), quantization=Quantization("fp8", "fp8"))
    arguments = in_bf16(tiny.inputs("wan", (4, 8, 12), batch=1), device)
    got, expected = first_attention(model, arguments), first_attention(native, arguments)
    assert 0.003 < relative_error("8 bits", got, expected) < 0.08
    with mock.patch.object(Rounder, "pack", side_effect=AssertionError("verify leaves approximations out")):
        assert verify(model, **arguments) < 0.03
