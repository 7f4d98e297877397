"""Whole diffusion jobs on each of four CPU ranks: any model, step caches, guidance and the VAE's tiles.

The reference is the same job, unparallelized.
"""

import copy
import io
from itertools import product

import cache_dit
import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models import attention_processor
from torch import nn

from benchmarks.sweep import diffusion as sweep
from benchmarks.sweep import diffusion_models as any_class
from sp_attn import RankMismatchError, UnsupportedError
from sp_attn.integrations.diffusers import parallelize, verify
from sp_attn.integrations.diffusers.decoding import KNOWN_VAES
from sp_attn.integrations.diffusers.tracking.tensor import Split
from tests.distributed.harness import RANK, SIZE
from tests.integrations import diffusers_models as tiny
from tests.integrations import diffusers_vaes
from tests.integrations.diffusers_models import (
    assert_exact,
    build,
    denoise,
    inputs,
    no_gradients,  # noqa: F401
)

STEPS = 8


@pytest.fixture(scope="module", autouse=True)
def world(pytestconfig):
    tiny.join_world(pytestconfig)


def calls_of(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(None))
    return calls


SAMPLE = {
    **dict.fromkeys(("CogVideoXTransformer3DModel", "HunyuanVideoTransformer3DModel"), sweep.FULL),
    **dict.fromkeys(("LTX2VideoTransformer3DModel", "SD3Transformer2DModel", "ZImageTransformer2DModel"), sweep.FULL),
    **dict.fromkeys(("WanAnimateTransformer3DModel", "WanVACETransformer3DModel"), sweep.FULL),
    "LatteTransformer3DModel": sweep.ATTENTION,
    "SanaTransformer2DModel": sweep.WHOLE,
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_sweep(name):
    with torch.enable_grad():
        result = sweep.examine(name)
    assert result.verdict == SAMPLE[name], result.detail


def test_helios_with_amplified_history_is_tracked():
    model = build("helios", is_amplify_history=True)
    expected = model(**inputs("helios"))[0]
    assert_exact(parallelize(model)(**inputs("helios"))[0], expected)


def test_an_unknown_model_warns_that_only_its_attention_is_split():
    with pytest.warns(UserWarning, match="only the attention of LatteTransformer3DModel is split"):
        parallelize(any_class.build("LatteTransformer3DModel"))


@pytest.mark.parametrize("place", ["", "ff", "ff.net.2", "attn.to_k"])
@pytest.mark.parametrize("before", [False, True])
def test_a_hook_that_mixes_tokens_is_exact_where_they_are_tracked(place, before):
    def mix(x):
        return x.cumsum(1) / 10 - x.mean(1, keepdim=True) if torch.is_tensor(x) else tuple(map(mix, x))

    model, arguments = any_class.build("SD3Transformer2DModel"), any_class.inputs("SD3Transformer2DModel")
    layer = model.transformer_blocks[0].get_submodule(place)
    (layer.register_forward_pre_hook if before else layer.register_forward_hook)(lambda *given: mix(given[-1]))
    expected = model(**arguments).sample
    assert_exact(parallelize(model)(**arguments).sample, expected)


def with_hook(change):
    model = any_class.build("SD3Transformer2DModel")
    model.transformer_blocks[0].ff.register_forward_hook(lambda _, __, out: change(out.clone()))
    return model, any_class.inputs("SD3Transformer2DModel")


def written_to_copies(x):
    for stop in range(2, x.shape[1]):  # one of them is just the first rank's tokens
        x[:, :stop].contiguous().mul_(2)
        x[:, :stop].unsqueeze(2).contiguous().mul_(2)
    return x


def causal_with_bias(x):
    bias = torch.arange(x.shape[1] ** 2.0).view(x.shape[1], -1).sin()
    return nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, bias, is_causal=True)[:, 0]


def view_after_write(x):
    x.mul_(2)
    return x + x[:, :1]


@pytest.mark.parametrize("change", [written_to_copies, causal_with_bias, view_after_write])
def test_tracked_tokens_act_as_a_plain_tensor(change):
    model, arguments = with_hook(change)
    expected = model(**arguments).sample
    assert_exact(parallelize(model)(**arguments).sample, expected)


@pytest.mark.slow
def test_a_tracked_model_compiles_and_is_still_split():
    torch.compiler.reset()
    model, arguments = with_hook(view_after_write)
    expected, seen = model(**arguments).sample, []
    model.transformer_blocks[0].norm2.register_forward_hook(lambda _, __, out: seen.append(isinstance(out, Split)))
    parallelize(model).compile(backend="eager")
    assert_exact(model(**arguments).sample, expected)
    assert seen == [True]


def view_before_write(x):
    first = x[:, 0][:, None]
    x.transpose(1, 2).mul_(2)
    return x + first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (view_before_write, "after its base was written"),
        (lambda x: setattr(x, "data", x * 2), r"setting \.data"),
        (lambda x: x.unsqueeze_(3)[..., 0], "unsqueeze_ cannot"),
        (lambda x: x.as_strided(x.shape, x.stride()), "as_strided cannot"),
    ],
)
def test_tracking_refuses_what_a_gathered_copy_would_get_wrong(change, message):
    model, arguments = with_hook(change)
    with torch.inference_mode(), pytest.raises(UnsupportedError, match=message):
        parallelize(model)(**arguments)


def test_verify_passes_an_exact_model_and_names_a_module_that_mixes_tokens():
    model = parallelize(build("wan"))
    assert verify(model, **inputs("wan")) < 1e-5
    model.blocks[1].ffn.register_forward_hook(lambda _, __, out: out.cumsum(1))
    with pytest.raises(UnsupportedError, match=r"blocks\.1\.ffn.* gives another result split than whole"):
        verify(model, **inputs("wan"))


def test_a_plan_of_your_own_is_verified_before_it_is_trusted():
    model = build("own_plan")
    model.attn.register_forward_hook(lambda _, __, out: (out[0].cumsum(1), *out[1:]))
    with pytest.raises(UnsupportedError, match="Mend the model's _cp_plan"):
        parallelize(model)(**inputs("own_plan"))


def test_saving_a_model_works_or_says_what_to_do():
    model, file = parallelize(build("wan")), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_exact(loaded(**inputs("wan")).sample, build("wan")(**inputs("wan")).sample)
    with pytest.raises(UnsupportedError, match="state_dict"):
        torch.save(parallelize(model, dist.group.WORLD), io.BytesIO())


def test_fullgraph_takes_blocks_and_says_so_for_a_whole_model():
    model = parallelize(build("wan"))
    with pytest.raises(Exception, match="compile_repeated_blocks"):
        torch.compile(model, backend="eager", fullgraph=True)(**inputs("wan"))
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_exact(model(**inputs("wan")).sample, build("wan")(**inputs("wan")).sample)


def from_diffusers(config):
    return lambda pipe: pipe.transformer.enable_cache(config(pipe))


def from_cache_dit(pipe):
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.3)
    cache_dit.enable_cache(pipe, cache_config=config)


CACHES = {
    "first block": from_diffusers(lambda _: diffusers.FirstBlockCacheConfig(threshold=0.3)),
    "mag": from_diffusers(
        lambda _: diffusers.MagCacheConfig(num_inference_steps=STEPS, mag_ratios=torch.linspace(1, 0.9, STEPS))
    ),
    "sea": from_diffusers(lambda _: diffusers.SeaCacheConfig(threshold=0.9)),
    "faster": from_diffusers(
        lambda pipe: diffusers.FasterCacheConfig(
            current_timestep_callback=lambda: pipe.current_timestep,
            attention_weight_callback=lambda _: 0.5,
            is_guidance_distilled=True,
        )
    ),
    "cache-dit": from_cache_dit,
}


def cached_job(kind, cache, options=None, cache_first=False):
    """The latents, and how often the last block's attention ran. Without options, on one process."""
    pipe = tiny.pipeline(kind)
    pipe.__class__ = type(type(pipe).__name__, (type(pipe),), {})  # cache-dit changes the pipeline's class
    queries = [layer for name, layer in pipe.transformer.named_modules() if name.endswith(("attn.to_q", "attn1.to_q"))]
    changes = [CACHES[cache]] if cache else []
    if options is not None:
        changes.insert(cache_first, lambda pipe: parallelize(pipe, **options))
    for change in changes:
        change(pipe)
    calls = calls_of(queries[-1])
    return denoise(pipe, steps=STEPS), len(calls)


@pytest.mark.parametrize("cache_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "cache"),
    [*product(("wan", "flux"), ("first block", "mag", "cache-dit")), ("wan", "sea"), ("flux", "faster")],
)
def test_a_cache_skips_the_steps_that_it_skips_on_one_device(kind, cache, cache_first):
    expected, expected_calls = cached_job(kind, cache)
    got, calls = cached_job(kind, cache, {}, cache_first)
    assert calls == expected_calls < cached_job(kind, None)[1]
    assert_exact(got, expected)


@pytest.mark.parametrize("cache", [None, "first block", "mag"])
def test_guidance_in_two_calls_runs_one_on_each_half(cache):
    expected, expected_calls = cached_job("wan", cache)
    got, calls = cached_job("wan", cache, {"guidance_degree": 2})
    dist.all_reduce(total := torch.tensor(calls))
    assert 0 < calls < expected_calls and total == expected_calls * SIZE // 2
    assert_exact(got, expected)


def test_guidance_on_a_doubled_batch_gives_each_half_its_rows():
    model, draw = any_class.build("SD3Transformer2DModel"), tiny.drawing(0)
    encoders = [f"{part}{number}" for part in ("text_encoder", "tokenizer") for number in ("", "_2", "_3")]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.StableDiffusion3Pipeline(model, scheduler, vae=None, **dict.fromkeys(encoders))
    pipe.set_progress_bar_config(disable=True)
    given = any_class.inputs("SD3Transformer2DModel")
    text, pooled = given["encoder_hidden_states"], given["pooled_projections"]
    arguments = {"prompt_embeds": text[:1], "negative_prompt_embeds": text[1:], "num_inference_steps": 3}
    arguments |= {"pooled_prompt_embeds": pooled[:1], "negative_pooled_prompt_embeds": pooled[1:]}
    arguments |= {"latents": draw(given["hidden_states"][:1].shape), "output_type": "latent"}
    expected, batches = pipe(**arguments)[0], set()
    model.pos_embed.register_forward_hook(lambda _, __, out: batches.add(len(out)))
    assert_exact(parallelize(pipe, guidance_degree=2)(**arguments)[0], expected)
    assert batches == {1}


class SharingAcrossTheBatch(attention_processor.JointAttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask):
        return super().__call__(attn, hidden_states, encoder_hidden_states.flip(0), attention_mask)


@pytest.mark.parametrize("processor", [attention_processor.PAGJointAttnProcessor2_0, SharingAcrossTheBatch])
def test_guidance_keeps_the_batch_whole_for_a_processor_that_mixes_it(processor):
    model = any_class.build("SD3Transformer2DModel")
    arguments = {name: torch.cat([x, x]) for name, x in any_class.inputs("SD3Transformer2DModel").items()}
    arguments["encoder_hidden_states"][0] += 1
    model.transformer_blocks[0].attn.set_processor(processor())
    expected = model(**arguments).sample
    with pytest.warns(UserWarning, match="does not divide the batch|were idle") as caught:
        assert_exact(parallelize(model, guidance_degree=2)(**arguments).sample, expected)
    assert any(processor.__name__ in str(warning.message) for warning in caught)


def test_a_copy_of_one_branch_keeps_its_values_when_that_is_written():
    def guided(model):
        first = model(**inputs("wan"))[0]
        early = first.clone()
        first.sub_(model(**inputs("wan"))[0] / 2)
        late = first.clone()
        first.mul_(3)
        return torch.stack([early, late, first])

    assert_exact(guided(parallelize(build("wan"), guidance_degree=2)), guided(build("wan")))


def test_guidance_degree_without_guidance_is_exact_and_warns():
    expected = denoise(tiny.pipeline("wan"), guidance_scale=1.0)
    with pytest.warns(UserWarning, match="half of the ranks were idle"):
        assert_exact(denoise(parallelize(tiny.pipeline("wan"), guidance_degree=2), guidance_scale=1.0), expected)


def test_guidance_refuses_what_it_cannot_keep_exact():
    with pytest.raises(UnsupportedError, match="cache-dit must see both branches"):
        cached_job("wan", "cache-dit", {"guidance_degree": 2})
    pipe = parallelize(tiny.pipeline("wan"), guidance_degree=2)
    with pytest.raises(RankMismatchError, match="hidden_states"):
        denoise(pipe, seed=RANK // 2)
    with torch.enable_grad(), pytest.raises(UnsupportedError, match="takes no gradients"):
        pipe.transformer(**inputs("wan"))


def with_vae(name):
    pipe = tiny.pipeline("wan")
    pipe.vae, latents = diffusers_vaes.tiled(name)
    return pipe, latents


def first_layer_of(decoder):
    return next(layer for layer in decoder.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))


@pytest.mark.parametrize("name", KNOWN_VAES)
def test_each_rank_decodes_some_tiles_and_gets_the_stock_pixels(name):
    pipe, latents = with_vae(name)
    calls = calls_of(first_layer_of(pipe.vae.decoder))
    expected, all_calls = pipe.vae.decode(latents).sample, len(calls)
    calls.clear()
    got = parallelize(pipe).vae.decode(latents).sample
    assert 0 < len(calls) < all_calls
    assert torch.equal(got, expected)


def test_a_pipeline_paints_the_stock_pixels():
    pipe, _ = with_vae("AutoencoderKLWan")
    expected = denoise(copy.deepcopy(pipe), grid=(2, 3, 5), steps=2, output_type="pt")
    got = denoise(parallelize(pipe, guidance_degree=2), grid=(2, 3, 5), steps=2, output_type="pt")
    assert_exact(got, expected)


def test_a_rank_that_decodes_alone_does_all_tiles(monkeypatch):
    monkeypatch.setattr("sp_attn.integrations.diffusers.decoding._PATIENCE", 0.1)
    pipe, latents = with_vae("AutoencoderKL")
    expected = pipe.vae.decode(latents + 1).sample
    parallelize(pipe)
    if RANK == 0:
        with pytest.warns(UserWarning, match="not all ranks came"):
            assert torch.equal(pipe.vae.decode(latents + 1).sample, expected)
    dist.barrier()
