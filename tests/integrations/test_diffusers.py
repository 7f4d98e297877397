"""Launches the tests that need several ranks, and holds those that need one process."""

import copy
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.hooks import apply_layer_skip
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.transformers import transformer_wan
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from benchmarks.sweep.diffusion_models import transformer_classes
from sp_attn import SkipSoftmax, SPAttention, UnsupportedError, VideoSparse
from sp_attn.integrations.diffusers import default_backend, parallelize
from sp_attn.integrations.diffusers.families import FAMILIES, Way
from tests.integrations import diffusers_models as tiny
from tests.integrations.diffusers_models import (
    build,
    denoise,
    inputs,
    no_gradients,  # noqa: F401
)
from tests.launching import ON_CPU, pytest_on

KERNEL_TESTS = "tests/integrations/diffusers_kernels_ranks.py"


def test_on_four_cpu_ranks():
    files = (f"tests/integrations/{name}_ranks.py" for name in ("diffusers", "diffusers_jobs", "diffusers_graphs"))
    pytest_on(4, *files, KERNEL_TESTS, env=ON_CPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_fused_kernels(ranks):
    pytest_on(ranks, KERNEL_TESTS)


@pytest.fixture
def attention_calls():
    """The options and the timestep of each call of an `SPAttention`."""
    calls, forward = [], SPAttention.forward

    def recording(module, *args, **kwargs):
        calls.append((module._settings.options, kwargs.get("timestep")))
        return forward(module, *args, **kwargs)

    with mock.patch.object(SPAttention, "forward", recording):
        yield calls


def calibrated(model, a, b):
    model.register_to_config(sparse_attention_config={"threshold_scale_factor": {"prefill": {"a": a, "b": b}}})
    return model


def test_every_family_is_a_model_of_diffusers():
    assert set(FAMILIES) <= set(transformer_classes())
    assert all(getattr(diffusers, name)._cp_plan for name, family in FAMILIES.items() if family.way is Way.PLANNED)


@pytest.mark.parametrize(
    ("name", "config", "donor", "reason"),
    [
        ("WanAnimateTransformer3DModel", {}, "WanTransformer3DModel", "face adapter"),
        ("WanAnimate2Transformer3DModel", {}, "WanTransformer3DModel", "by their place"),
        ("LTX2VideoTransformer3DModel", {}, "LTX2VideoTransformer3DModel", "audio"),
        ("FluxTransformer2DModel", {"num_single_layers": 1}, "WanTransformer3DModel", "_cp_plan lacks"),
    ],
)
def test_a_borrowed_plan_does_not_make_a_model_exact(name, config, donor, reason):
    with torch.device("meta"):
        model = getattr(diffusers, name)(num_layers=1, **config)
    model._cp_plan = getattr(diffusers, donor)._cp_plan
    with pytest.raises(UnsupportedError, match=f"{name} cannot be parallelized.*{reason}"):
        parallelize(model)


@pytest.mark.parametrize("place", ["model", "subclass"])
def test_a_plan_that_leaves_the_text_whole_is_refused(place):
    model = build("flux")
    plan = copy.deepcopy(model._cp_plan)
    del plan[""]["encoder_hidden_states"], plan[""]["txt_ids"]
    if place == "model":
        model._cp_plan = plan
    else:
        model.__class__ = type("Custom", (type(model),), {"_cp_plan": plan})
    with pytest.raises(UnsupportedError, match="_cp_plan lacks encoder_hidden_states, txt_ids"):
        parallelize(model)


def test_a_plan_that_was_cut_down_on_the_stock_class_is_refused():
    model = build("qwen")
    plan = copy.deepcopy(model._cp_plan)
    del plan["transformer_blocks.0"]["encoder_hidden_states"], plan["pos_embed"][1]
    plan = {path: entry for path, entry in plan.items() if path != "transformer_blocks.*"}
    with mock.patch.object(type(model), "_cp_plan", plan), pytest.raises(UnsupportedError, match="did not split"):
        parallelize(model)(**inputs("qwen"))


def test_what_has_no_transformer_is_refused():
    with pytest.raises(TypeError, match="pipeline or its transformer; got str"):
        parallelize("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    with pytest.raises(UnsupportedError, match="DDPMPipeline has no transformer"):
        parallelize(diffusers.DDPMPipeline(unet=None, scheduler=diffusers.DDPMScheduler()))


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("wan", {"stratgy": "ring"}, TypeError, "stratgy"),
        ("wan", {"causal": True}, UnsupportedError, "causal is set by the model"),
        ("wan", {"softmax_scale": 0.5}, UnsupportedError, "softmax_scale is set by the model"),
        ("wan", {"skip_softmax": 0.5}, TypeError, "must be a SkipSoftmax"),
        ("wan", {"skip_softmax": SkipSoftmax(target_sparsity=0.5)}, ValueError, "no skip-softmax calibration"),
        (
            "wan",
            {"skip_softmax": SkipSoftmax(target_sparsity=0.5), "strategy": "ring"},
            NotImplementedError,
            "ring sequence parallelism",
        ),
        ("own_plan", {"skip_softmax": SkipSoftmax(0.1)}, UnsupportedError, "order of OwnPlan's tokens"),
        ("minimax", {"skip_softmax": SkipSoftmax(0.1, None, 0.5)}, UnsupportedError, "drop disabled_until_timestep"),
        ("flux", {"sparse": VideoSparse(grid=None, topk=1)}, UnsupportedError, "sparse needs a WanTransformer3DModel"),
    ],
)
def test_options_are_refused_at_once(kind, options, error, message):
    with pytest.raises(error, match=message):
        parallelize(build(kind), **options)


def test_a_refused_pipeline_is_left_as_it_was(attention_calls):
    pipe = tiny.pipeline("wan", build("wan"), build("wan"))
    pipe.transformer_2.set_attn_processor(AttnProcessor2_0())
    with pytest.raises(UnsupportedError, match=r"blocks\.0\.attn1 has the processor AttnProcessor2_0"):
        parallelize(pipe)
    pipe.transformer(**inputs("wan"))
    assert attention_calls == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.reset_attention_backend(), "backend of blocks.0.attn1 was replaced"),
        (lambda model: model.blocks.append(build("wan").blocks[0]), "modules were added, removed or replaced"),
        (lambda model: apply_layer_skip(model, diffusers.LayerSkipConfig([0])), "Hook on blocks.0 cannot be used"),
    ],
)
def test_changes_after_the_call_are_caught(change, message):
    model = parallelize(build("wan"))
    change(model)
    with pytest.raises(RuntimeError, match=message):
        model(**inputs("wan"))


def test_a_processor_that_attends_on_its_own_is_caught():
    class Local(WanAttnProcessor):
        def __call__(self, *arguments):
            return WanAttnProcessor()(*arguments)

    model = build("wan")
    model.set_attn_processor(Local())
    with pytest.raises(UnsupportedError, match=r"Local in blocks\.0\.attn1 did not call dispatch_attention_fn"):
        parallelize(model)(**inputs("wan"))


@pytest.mark.parametrize("trained", [False, True])
def test_calling_forward_directly_is_caught(trained):
    """It would run with the last forward's grid and time."""
    model = parallelize(build("wan"))
    with torch.set_grad_enabled(trained):
        loss = model(**inputs("wan")).sample.sum()
    if trained:
        loss.backward()
    with pytest.raises(RuntimeError, match=r"not model\.forward"):
        model.forward(**inputs("wan"))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(2, 1, 22, 22, dtype=torch.bool).tril(), "differs between queries"),
        (torch.full((2, 22), -0.5), "a bias on the scores"),
        (torch.ones(2, 7, dtype=torch.bool), "must cover text and image, 22 keys"),
    ],
)
def test_masks_that_are_not_of_keys_are_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        parallelize(build("flux"))(**inputs("flux"), joint_attention_kwargs={"attention_mask": mask})


def test_the_reference_cache_of_flux2_is_refused():
    with pytest.raises(UnsupportedError, match="kv_cache_mode"):
        parallelize(build("flux2"))(**inputs("flux2"), kv_cache_mode="extract", num_ref_tokens=2)


def test_skip_softmax_refuses_a_text_mask():
    with pytest.raises(UnsupportedError, match="does not support attn_mask"):
        denoise(parallelize(tiny.pipeline("qwen"), skip_softmax=SkipSoftmax(threshold=0.1)))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("asked", [{"is_causal": True}, {"dropout_p": 0.5}])
@pytest.mark.parametrize(
    "options", [{"skip_softmax": SkipSoftmax(threshold=0.1)}, {"sparse": VideoSparse(grid=None, topk=1)}]
)
def test_approximations_refuse_a_causal_mask_and_dropout(options, asked, cached):
    """First Block Cache makes the tokens tracked, which is another way to the same layers."""
    model = parallelize(tiny.with_gates(build("wan")), **options)
    if cached:
        model.enable_cache(diffusers.FirstBlockCacheConfig())
    stock = transformer_wan.dispatch_attention_fn
    asking = mock.patch.object(transformer_wan, "dispatch_attention_fn", lambda *a, **k: stock(*a, **k | asked))
    with asking, model.cache_context("cond"), pytest.raises(UnsupportedError, match="dropout or a causal mask"):
        model(**inputs("wan"))


def test_an_older_checkpoints_curve_and_the_time_reach_the_layer(attention_calls):
    skip = SkipSoftmax(target_sparsity=0.65, disabled_until_timestep=0.86)
    model = parallelize(calibrated(build("wan"), 7.93, 8.61), skip_softmax=skip)
    model(**inputs("wan") | {"timestep": torch.tensor([250, 100])})
    assert len(attention_calls) == 2
    for options, time in attention_calls:
        assert time == 0.25
        assert options.skip_softmax.factor(15, time) == pytest.approx(7.93 * torch.e ** (8.61 * 0.65))


@pytest.mark.parametrize("kind", ["qwen", "wan", "flux", "flux2", "chronoedit", "helios", "pan2"])
def test_each_models_timestep_becomes_the_gates_time(attention_calls, kind):
    """The inputs are those of step 500 of 1000, as each model's pipeline passes it."""
    parallelize(build(kind), skip_softmax=SkipSoftmax(threshold=0.1, disabled_until_timestep=0.6))(**inputs(kind))
    assert {float(time) for _, time in attention_calls} == {0.5}


def test_a_copy_of_a_pipeline_follows_its_own_scheduler(attention_calls):
    pipe = parallelize(tiny.pipeline("wan"), skip_softmax=SkipSoftmax(threshold=0.1, disabled_until_timestep=0.6))
    twin = copy.deepcopy(pipe)
    twin.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=2000)
    for each in (pipe, twin):
        each.transformer(**inputs("wan"))
    assert [time for _, time in attention_calls] == [0.5, 0.5, 0.25, 0.25]


def test_compiled_blocks_follow_the_gate_and_the_ignored_layers():
    """The blocks share their graphs, so what tells layers and steps apart must not be compiled in."""
    group = {"threshold_scale_factor": {"coefficients": {"a": 1.0, "b": 1.0}}, "ignore": ["blocks.1"]}
    eager, compiled = models = [build("wan", num_layers=3) for _ in range(2)]
    for model in models:
        model.register_to_config(sparse_attention_config={"config_groups": {"group_0": group}})
        parallelize(model, skip_softmax=SkipSoftmax(threshold=9.0, disabled_until_timestep=0.6))
    compiled.compile_repeated_blocks(backend="eager", fullgraph=True)
    for timestep in (900, 300, 800):
        arguments = inputs("wan", (3, 9, 11), batch=1) | {"timestep": torch.tensor([timestep])}
        got, dense = compiled(**arguments).sample, build("wan", num_layers=3)(**arguments).sample
        torch.testing.assert_close(got, eager(**arguments).sample, rtol=0, atol=1e-5)
        assert torch.allclose(got, dense, rtol=0, atol=1e-5) == (timestep > 600)


def test_an_expert_without_a_curve_stays_dense(attention_calls):
    pipe = tiny.pipeline("wan", calibrated(build("wan"), 2.0, 1.0), build("wan"))
    with pytest.warns(UserWarning, match="transformer_2 has no skip-softmax calibration"):
        parallelize(pipe, skip_softmax=SkipSoftmax(target_sparsity=0.5))
    denoise(pipe, steps=2, guidance_scale=1.0)
    assert [options.skip_softmax is not None for options, _ in attention_calls] == [True, True, False, False]


def test_a_bad_curve_is_reported_with_its_expert():
    pipe = tiny.pipeline("wan", calibrated(build("wan"), 2.0, 1.0), calibrated(build("wan"), "n/a", 1.0))
    with pytest.raises(ValueError, match=r"config\.json of transformer_2.*prefill\.a must be a finite number"):
        parallelize(pipe, skip_softmax=SkipSoftmax(target_sparsity=0.5))


def test_mask_free_pipelines():
    names = ("WanPipeline", "WanVACEPipeline", "FluxPipeline", None)
    assert [default_backend.is_mask_free(name) for name in names] == [True, True, False, False]


def test_only_a_mask_free_pipeline_on_blackwell_defaults_to_trtllm(attention_calls):
    def backend_of(target, **options):
        model = getattr(parallelize(target, **options), "transformer", target)
        with mock.patch("sp_attn.attention.attend", side_effect=StopIteration), pytest.raises(StopIteration):
            model(**inputs("wan"))
        return attention_calls[-1][0].backend

    wide = build("wan", attention_head_dim=128, num_attention_heads=1)
    pipe = tiny.pipeline("wan", copy.deepcopy(wide))
    with mock.patch.object(default_backend, "_trtllm_runs", return_value=True):
        assert backend_of(pipe) == "auto"
    with mock.patch.object(default_backend, "_is_blackwell", return_value=True):
        assert backend_of(pipe) == "auto"  # the kernel cannot run here
        with mock.patch.object(default_backend, "_trtllm_runs", return_value=True):
            assert backend_of(pipe) == "trtllm"
            assert backend_of(pipe, backend="torch") == "torch"
            assert backend_of(tiny.pipeline("wan")) == "auto"
            assert backend_of(wide) == "auto"


def test_a_grid_that_is_not_the_latents_is_refused():
    model = parallelize(build("wan"), sparse=VideoSparse(grid=(1, 5, 3), topk=1))
    with pytest.raises(ValueError, match=r"these latents make a grid of \(1, 3, 5\)"):
        model(**inputs("wan"))


def test_without_gates_keeping_every_tile_is_dense_attention():
    arguments, model = inputs("wan", (5, 3, 6)), build("wan")
    expected = model(**arguments).sample
    with pytest.warns(UserWarning, match="not loaded by from_pretrained.* a gate of 0"):
        parallelize(model, sparse=VideoSparse(grid=None, tile=(4, 4, 4), sparsity=0.0))
    torch.testing.assert_close(model(**arguments).sample, expected, rtol=0, atol=1e-5)


def test_compiled_blocks_apply_their_own_gates():
    grid, tile, whole = (5, 3, 6), (4, 4, 4), tiny.with_gates(build("wan"))
    model = parallelize(copy.deepcopy(whole), sparse=VideoSparse(grid=None, tile=tile, topk=2))
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    with tiny.sparse_reference(whole, grid, tile, 2):
        expected = whole(**inputs("wan", grid)).sample
    torch.testing.assert_close(model(**inputs("wan", grid)).sample, expected, rtol=0, atol=1e-5)


def test_an_output_changed_in_place_still_trains_under_checkpointing():
    """With a patch of one pixel, Wan's output is a view."""
    whole, split = models = [build("wan", patch_size=(1, 1, 1)) for _ in range(2)]
    parallelize(split).enable_gradient_checkpointing()
    with torch.enable_grad():
        for model in models:
            model(**inputs("wan")).sample.mul_(2).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (split, whole)), rtol=0, atol=1e-5)


def test_gates_are_found_in_the_hub_cache(tmp_path):
    trained, repository = tiny.with_gates(build("wan")), tmp_path / "models--maker--wan"
    trained.save_pretrained(repository / "snapshots" / ("0" * 40) / "transformer")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    model, sparse = build("wan"), VideoSparse(grid=None, topk=1)
    model.register_to_config(_name_or_path="maker/wan")
    with mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty")):  # noqa: SIM117
        with pytest.raises(ValueError, match="found no safetensors weights at 'maker/wan'"):
            parallelize(model, sparse=sparse)
    with mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path)):
        parallelize(model, sparse=sparse)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_gates_are_those_of_the_subfolder_that_was_loaded(tmp_path):
    other, own = tiny.with_gates(build("wan", seed=1)), tiny.with_gates(build("wan"))
    own.blocks[0].to_gate_compress.bias.add_(1)
    other.save_pretrained(tmp_path / "transformer")
    own.save_pretrained(tmp_path / "distilled")
    load = partial(diffusers.WanTransformer3DModel.from_pretrained, tmp_path, subfolder="distilled")
    sparse = VideoSparse(grid=None, topk=1)
    gate = parallelize(load(dtype=torch.bfloat16), sparse=sparse).blocks[0].to_gate_compress
    torch.testing.assert_close(gate.bias, own.blocks[0].to_gate_compress.bias.bfloat16(), rtol=0, atol=0)

    changed = load()
    changed.patch_embedding.bias.add_(0.1)
    with pytest.raises(ValueError, match="is found in none of the files"):
        parallelize(changed, sparse=sparse)
    own.save_pretrained(tmp_path / "twin")
    with pytest.raises(ValueError, match=r"is found in \S*distilled and \S*twin"):
        parallelize(load(), sparse=sparse)


def test_a_loaded_pipeline_finds_each_experts_gates(tmp_path):
    trained = tiny.pipeline("wan", tiny.with_gates(build("wan")), build("wan", seed=1))
    trained.save_pretrained(tmp_path)
    pipe = diffusers.WanPipeline.from_pretrained(tmp_path, vae=None, text_encoder=None, tokenizer=None)
    parallelize(pipe, sparse=VideoSparse(grid=None, topk=1))
    for name in ("transformer", "transformer_2"):
        torch.testing.assert_close(*(getattr(p, name).state_dict() for p in (pipe, trained)), rtol=0, atol=0)


def test_gates_in_some_layers_only_are_refused():
    model = tiny.with_gates(build("wan"))
    del model.blocks[1].to_gate_compress
    with pytest.raises(ValueError, match=r"but not blocks\.1\.attn1"):
        parallelize(model, sparse=VideoSparse(grid=None, topk=1))


def test_cuda_graphs_refuse_a_model_on_the_cpu():
    model = parallelize(tiny.build("wan"), cuda_graphs=True)
    with pytest.raises(UnsupportedError, match=r"cuda_graphs=True cannot replay a model whose .* is on the CPU"):
        model(**tiny.inputs("wan"))
