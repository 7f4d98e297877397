"""Runs on each of four CPU ranks; `test_diffusers.py` launches it. The reference is the same model, unparallelized."""

import copy
from datetime import timedelta
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from sp_attn import RankMismatchError, SkipSoftmax, UnsupportedError, VideoSparse
from sp_attn.integrations.diffusers import parallelize
from tests.distributed.harness import RANK, SIZE, counted_bytes, every_strategy
from tests.integrations import diffusers_models as tiny
from tests.integrations.diffusers_models import (
    assert_exact,
    build,
    denoise,
    inputs,
    no_gradients,  # noqa: F401
    text_mask,
)
from tests.integrations.two_threads import (
    assert_an_interrupted_forward_does_not_keep_the_group,
    assert_the_second_thread_is_refused,
)

MAIN = ("qwen", "wan", "flux")
LONG = (3, 9, 11)  # three tiles of keys for skip-softmax


@pytest.fixture(scope="module", autouse=True)
def groups(pytestconfig):
    """This rank's group by size. The rank left over by 3 is on its own."""
    tiny.join_world(pytestconfig)
    assert SIZE == 4
    splits = {1: [[0], [1], [2], [3]], 2: [[0, 2], [1, 3]], 3: [[1, 2, 3], [0]]}
    split = partial(dist.new_subgroups_by_enumeration, timeout=timedelta(seconds=180))
    return {4: None} | {size: split(ranks)[0] for size, ranks in splits.items()}


def assert_differs(a, b):
    assert (a - b).abs().max() > 1e-3


def compare(model, arguments, group=None, **options):
    expected = model(**copy.deepcopy(arguments))
    got = parallelize(model, group, **options)(**arguments)
    assert type(got) is type(expected)
    assert len(got) == len(expected)
    for index in range(len(expected)):
        assert_exact(got[index], expected[index])
    return got[0]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
def test_qwen_text_masks(groups, size, strategy):
    whole, split = build("qwen"), parallelize(build("qwen"), groups[size], strategy=strategy)
    results = []
    for rows in (("xxxxxxxx", "xxxxxxxx"), ("xx......", "xxxxxx.."), (".x..x.x.", "x......x")):
        arguments = inputs("qwen", (1, 4, 4), text=8) | {"encoder_hidden_states_mask": text_mask(*rows)}
        results.append(split(**arguments).sample)
        assert_exact(results[-1], whole(**arguments).sample)
    assert_differs(*results[:2])
    assert_differs(*results[1:])


@every_strategy
@pytest.mark.parametrize("kind", MAIN)
def test_pipelines_denoise_to_the_same_latents(kind, strategy):
    pipe = tiny.pipeline(kind, build(kind), *([build(kind, seed=1)] if kind == "wan" else []))
    grid = (3, 3, 5) if kind == "wan" else (1, 3, 5)
    expected = denoise(pipe, grid, steps=3, guidance_scale=2.0)
    assert parallelize(pipe, **strategy) is pipe
    assert_exact(denoise(pipe, grid, steps=3, guidance_scale=2.0), expected)


def test_blocks_of_both_experts_see_only_this_ranks_tokens():
    pipe, seen = parallelize(tiny.pipeline("wan", build("wan"), build("wan", seed=1))), {}
    for name in ("transformer", "transformer_2"):
        for index, block in enumerate(getattr(pipe, name).blocks):
            block.ffn.register_forward_pre_hook(lambda _, args, key=(name, index): seen.update({key: args[0].shape[1]}))
    denoise(pipe, steps=2, guidance_scale=1.0)
    assert list(seen.values()) == [[4, 4, 4, 3][RANK]] * 4


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize(("size", "strategy"), [(3, "ring"), (4, "auto")])
def test_every_model_with_a_plan(groups, kind, size, strategy):
    compare(build(kind), inputs(kind, (1, 5, 5)), groups[size], strategy=strategy)


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize(("grid", "text"), [((1, 1, 1), 1), ((1, 1, 3), 9), ((1, 7, 2), 2)])
def test_fewer_tokens_than_ranks(kind, grid, text):
    compare(build(kind), inputs(kind, grid, text) | {"return_dict": False})


def test_latents_that_stay_whole_are_the_same_bits_on_every_rank():
    """If they were not, the second step's check would refuse them."""
    run = {"grid": (1, 1, 3), "steps": 2}
    split = parallelize(tiny.pipeline("flux"), strategy="ring")
    assert_exact(denoise(split, **run), denoise(tiny.pipeline("flux"), **run))


@pytest.mark.parametrize("kind", ["wan", "chronoedit"])
def test_timestep_per_token(kind):
    compare(build(kind), inputs(kind) | {"timestep": torch.arange(30.0).view(2, 15) * 30})


def test_a_pipeline_with_a_timestep_per_token():
    pipe = tiny.pipeline("wan", expand_timesteps=True)
    expected = denoise(pipe, steps=2)
    assert_exact(denoise(parallelize(pipe), steps=2), expected)


def test_cross_attention_to_text_and_image_stays_local():
    model = build("wan", image_dim=8, added_kv_proj_dim=36)
    arguments = inputs("wan", text=512) | {"encoder_hidden_states_image": tiny.drawing(1)(2, 5, 8)}
    compare(model, arguments)
    calls = {}
    with counted_bytes() as totals:
        for name, module in model.blocks[0].named_children():
            module.register_forward_pre_hook(lambda *_, name=name: calls.update({name: -totals["calls"]}))
            module.register_forward_hook(lambda *_, name=name: calls.update({name: calls[name] + totals["calls"]}))
        model(**arguments)
    assert calls["attn1"] > 0
    assert calls["attn2"] == 0


def test_qwen_edit_with_a_second_image():
    arguments = inputs("qwen", (1, 3, 7)) | {"img_shapes": [[(1, 3, 5), (1, 2, 3)]] * 2}
    compare(build("qwen", zero_cond_t=True), arguments)


@pytest.mark.parametrize("form", ["bool", "additive", "two_dimensions", "per_head"])
def test_flux_key_mask(form):
    kept = tiny.drawing(2)(2, 3 if form == "per_head" else 1, 1, 22) > 0
    mask = {"additive": torch.where(kept, 0, -torch.inf), "two_dimensions": kept[:, 0, 0]}.get(form, kept)
    given = {"attention_mask": mask}
    out = compare(build("flux"), inputs("flux") | {"joint_attention_kwargs": given}, strategy="ring")
    assert given["attention_mask"] is mask
    assert_differs(out, build("flux")(**inputs("flux")).sample)


def test_flux_ip_adapter():
    model = build("flux")
    for block in model.transformer_blocks:
        block.attn.set_processor(FluxIPAdapterAttnProcessor(36, 8))
    images = {"ip_hidden_states": [tiny.drawing(1)(2, 6, 8)]}  # as many keys as three of the ranks hold
    compare(model, inputs("flux") | {"joint_attention_kwargs": images})


@pytest.mark.parametrize("kind", ["qwen", "flux"])
def test_controlnet_residuals(kind):
    draw, width = tiny.drawing(1), build(kind).inner_dim
    residuals = {"controlnet_block_samples": [draw(2, 15, width), draw(2, 15, width)]}
    if kind == "flux":
        residuals["controlnet_single_block_samples"] = (draw(2, 15, width),)
    model = build(kind)
    compare(model, inputs(kind) | residuals)
    with pytest.raises(ValueError, match="controlnet_block_samples has 16"):
        model(**inputs(kind), controlnet_block_samples=[draw(2, 16, width)])
    with pytest.raises(RankMismatchError, match="controlnet_block_samples"):
        model(**inputs(kind), controlnet_block_samples=[draw(2, 15, width) * RANK])


def gradients(model, kind, batches, call=None):
    """Of the parameters and the latents, for one loss over several forwards."""
    batches = [inputs(kind, grid, text) for grid, text in batches]
    if kind == "qwen":
        for batch in batches:
            batch["encoder_hidden_states_mask"] = batch["encoder_hidden_states"][..., 0] > 0
    leaves = {f"latents {index}": batch["hidden_states"].requires_grad_() for index, batch in enumerate(batches)}
    with torch.enable_grad():
        sum((call or model)(**batch)[0].square().mean() for batch in batches).backward()
    leaves |= {name.replace("._checkpoint_wrapped_module", ""): p for name, p in model.named_parameters()}
    return {name: x.grad for name, x in leaves.items() if x.grad is not None}


def averaged(found):
    flat = torch.cat([x.flatten() for x in found.values()])
    dist.all_reduce(flat)
    parts = (flat / SIZE).split([x.numel() for x in found.values()])
    return {name: part.view_as(found[name]) for name, part in zip(found, parts, strict=True)}


def assert_same_gradients(got, expected):
    assert_exact(averaged(got), expected)
    assert max(x.abs().max() for name, x in expected.items() if "to_k.weight" in name) > 1e-4


SIZES = [((1, 3, 5), 7), ((1, 2, 7), 2), ((1, 1, 3), 5)]  # with four ranks, 2 and 3 tokens stay whole


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize(("strategy", "checkpointing"), [("ulysses", False), ("ring", True)])
def test_gradients_averaged_over_ranks(kind, strategy, checkpointing):
    model = parallelize(build(kind), strategy=strategy)
    if checkpointing:
        model.enable_gradient_checkpointing()
    assert_same_gradients(gradients(model, kind, SIZES), gradients(build(kind), kind, SIZES))


@pytest.mark.parametrize("kind", [kind for kind in tiny.KINDS if kind not in (*MAIN, "own_plan")])
def test_gradients_of_the_other_models_under_checkpointing(kind):
    """Helios gathers inside its blocks, which are recomputed before a gradient reaches that point."""
    model = parallelize(build(kind))
    model.enable_gradient_checkpointing()
    assert_same_gradients(gradients(model, kind, SIZES[:2]), gradients(build(kind), kind, SIZES[:2]))


def test_pytorchs_own_checkpointing_of_blocks_and_of_the_model():
    model = parallelize(build("wan"))
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    got = gradients(model, "wan", SIZES, partial(checkpoint, model, use_reentrant=False))
    assert_same_gradients(got, gradients(build("wan"), "wan", SIZES))


def test_ddp_gives_the_gradients_of_one_device():
    model = parallelize(build("wan"))
    with torch.enable_grad():
        got = gradients(model, "wan", SIZES[:1], nn.parallel.DistributedDataParallel(model))
    expected = gradients(build("wan"), "wan", SIZES[:1])
    del got["latents 0"], expected["latents 0"]
    assert_exact(got, expected)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, tiny.drawing(3)(base.in_features, base.out_features) / 10

    def forward(self, x):
        return self.base(x) + x @ self.extra


def test_an_adapter_around_the_gathering_module_added_later():
    whole, split = build("flux"), parallelize(build("flux"))
    for model in (whole, split):
        model.proj_out = LowRank(model.proj_out)
    assert_exact(split(**inputs("flux")).sample, whole(**inputs("flux")).sample)


@pytest.mark.parametrize("cache", ["broadcast", "taylor"])
def test_caches_that_decide_by_the_step(cache):
    pipe, run = tiny.pipeline("wan"), {"steps": 5, "guidance_scale": 1.0}
    uncached = denoise(pipe, **run)
    pipe.transformer.enable_cache(
        diffusers.TaylorSeerCacheConfig(
            cache_interval=3,
            disable_cache_before_step=2,
            cache_identifiers=[r"blocks\.\d\.attn1"],
            taylor_factors_dtype=torch.float,
        )
        if cache == "taylor"
        else diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2, current_timestep_callback=lambda: pipe.current_timestep
        )
    )
    expected = denoise(pipe, **run)
    assert_exact(denoise(parallelize(pipe), **run), expected)
    assert_differs(expected, uncached)


def test_different_noise_raises_on_every_rank():
    pipe = parallelize(tiny.pipeline("flux"))
    with pytest.raises(RankMismatchError, match=r"hidden_states \(the latents"):
        denoise(pipe, seed=RANK // 3)
    assert_exact(denoise(pipe, steps=2), denoise(tiny.pipeline("flux"), steps=2))


@pytest.mark.parametrize("name", ["timestep", "encoder_hidden_states", "encoder_hidden_states_mask", "img_shapes"])
def test_any_different_input_is_named(name):
    arguments = inputs("qwen") | {"encoder_hidden_states_mask": text_mask("xxxx...", "xxxxxxx")}
    if RANK == 2 and name == "img_shapes":
        arguments[name] = [[(1, 5, 3)]] * 2
    elif RANK == 2:
        arguments[name].view(-1)[0] = 0
    with pytest.raises(RankMismatchError, match=rf"\n  {name}(\[\d\])*: "):
        parallelize(build("qwen"))(**arguments)


def test_gradients_on_one_rank_only_raise():
    with torch.set_grad_enabled(RANK == 0), pytest.raises(RankMismatchError, match="gradients enabled"):
        parallelize(build("wan"))(**inputs("wan"))


def test_ranks_that_left_out_different_blocks_raise_at_the_next_forward():
    """As under a cache from outside diffusers, which decides by one rank's tokens."""
    model = parallelize(build("wan", num_layers=3))
    expected = model(**inputs("wan")).sample
    with mock.patch.object(model.blocks[1 + RANK % 2], "forward", lambda hidden_states, *_: hidden_states):
        model(**inputs("wan"))
    with pytest.raises(RankMismatchError, match=r"left out.*blocks\.1\.attn1.* on ranks 0, 2"):
        model(**inputs("wan"))
    assert_exact(model(**inputs("wan")).sample, expected)


def test_a_processor_swapped_on_one_rank_raises_on_all():
    model = parallelize(build("wan"))
    if RANK == 1:
        model.set_attn_processor(WanAttnProcessor())
    with pytest.raises(RuntimeError, match=r"blocks\.0\.attn1 was replaced after parallelize"):
        model(**inputs("wan"))
    assert_exact(parallelize(model)(**inputs("wan")).sample, build("wan")(**inputs("wan")).sample)


def test_copies_and_models_that_share_the_processor_are_independent():
    shared, split, whole = WanAttnProcessor(), build("wan"), build("wan")
    for model in (split, whole):
        model.set_attn_processor(shared)
    expected = compare(split, inputs("wan"))
    twin = copy.deepcopy(split)
    assert_exact(twin(**inputs("wan")).sample, expected)
    assert_exact(parallelize(twin, strategy="ring")(**inputs("wan")).sample, expected)
    assert_exact(split(**inputs("wan")).sample, expected)
    if RANK == 0:
        with counted_bytes() as totals:
            assert_exact(whole(**inputs("wan")).sample, expected)
        assert totals["calls"] == 0


def test_a_plan_alone_cannot_serve_fewer_tokens_than_ranks():
    with pytest.raises(UnsupportedError, match="encoder_hidden_states has 3 tokens, too few for 4 ranks"):
        parallelize(build("own_plan"))(**inputs("own_plan", text=3))


def calibrated(model, folder, a, ignore):
    """The model as loaded from a checkpoint whose config has the curve a * exp(2 * sparsity)."""
    scale = {"formula": "a * exp(b * target_sparsity)", "coefficients": {"a": a, "b": 2.0}}
    group = {"algorithm": "skip_softmax", "threshold_scale_factor": scale, "ignore": ignore}
    model.register_to_config(sparse_attention_config={"config_groups": {"group_0": group}})
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def skipping_reference(pipe, threshold_of, **arguments):
    """The latents when each layer skips by `threshold_of(layer, timestep)`, and the (layer, timestep)s that did."""
    engaged = set()

    def attend(layer, hidden, q, k, v):
        timestep = round(float(pipe.current_timestep))
        threshold = None if layer.endswith("attn2") else threshold_of(layer, timestep)
        if threshold is None:
            return None
        out, dropped = tiny.skipping_attention(q, k, v, threshold)
        engaged.update([(layer, timestep)] * dropped)
        return out

    experts = {name: model for name, model in pipe.components.items() if "transformer" in name and model}
    with tiny.attention_replaced(experts, attend):
        return denoise(pipe, **arguments), engaged


@pytest.mark.parametrize("mode", ["sparsity", "threshold"])
def test_skip_softmax_follows_the_gate_the_experts_and_their_ignored_layers(tmp_path, mode):
    first = calibrated(build("wan"), tmp_path / "first", a=500.0, ignore=["blocks.0.attn1"])
    second = calibrated(build("wan", seed=1), tmp_path / "second", a=800.0, ignore=["transformer_2.blocks.1"])
    pipe, run = tiny.pipeline("wan", first, second), {"grid": LONG, "guidance_scale": 1.0}
    scales = {"transformer.blocks.1.attn1": 500.0, "transformer_2.blocks.0.attn1": 800.0}

    def threshold_of(layer, timestep):
        if timestep > 860 or layer not in scales:
            return None
        return 6.0 if mode == "threshold" else scales[layer] * torch.e / 297

    dense = denoise(pipe, **run)
    expected, engaged = skipping_reference(pipe, threshold_of, **run)
    controls = {"threshold": 6.0} if mode == "threshold" else {"target_sparsity": 0.5}
    parallelize(pipe, skip_softmax=SkipSoftmax(**controls, disabled_until_timestep=0.86))
    assert_exact(denoise(pipe, **run), expected)
    assert_differs(expected, dense)
    assert engaged == {("transformer.blocks.1.attn1", 667), *(("transformer_2.blocks.0.attn1", t) for t in (334, 1))}


def test_two_pipelines_keep_their_own_time():
    """Flux hands its model thousandths, and this scheduler has 2000 steps. Wan runs in the middle of Flux's steps."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=2000)
    flux, wan = tiny.pipeline("flux", build("flux", num_single_layers=0)), tiny.pipeline("wan")
    wan_inputs = inputs("wan", LONG, batch=1) | {"timestep": torch.tensor([900])}
    run, dense_wan, results = {"grid": (1, 13, 21), "steps": 2}, wan.transformer(**wan_inputs).sample, []
    flux.scheduler, usual = scheduler, flux.scheduler
    expected, engaged = skipping_reference(flux, lambda _, timestep: 9.0 if timestep <= 1200 else None, **run)
    flux.scheduler = usual
    for pipe in (flux, wan):
        parallelize(pipe, skip_softmax=SkipSoftmax(threshold=9.0, disabled_until_timestep=0.6))
    flux.scheduler = scheduler
    block = flux.transformer.transformer_blocks[1]
    block.register_forward_pre_hook(lambda *_: results.append(wan.transformer(**wan_inputs).sample))
    assert_exact(denoise(flux, **run), expected)
    assert {timestep for _, timestep in engaged} == {1000}
    assert_exact(results, [dense_wan] * 2)


@pytest.mark.parametrize("place", ["blocks.{}", "blocks.{}.attn1", None])
def test_video_sparse_attention_with_the_checkpoints_gates(tmp_path, place):
    experts = [build("wan", seed=seed) for seed in (0, 1)]
    if place:
        tiny.with_gates(experts[1], place)
    for name, model in zip(("transformer", "transformer_2"), experts, strict=True):
        model.save_pretrained(tmp_path / name, max_shard_size="50KB")
    model = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, subfolder="transformer_2")
    parallelize(model, sparse=VideoSparse(grid=None, tile=(4, 4, 4), topk=2))
    for grid in ((5, 3, 6), (2, 9, 3)):
        arguments = inputs("wan", grid, batch=1)
        with tiny.sparse_reference(experts[1], grid, (4, 4, 4), 2):
            expected = experts[1](**arguments).sample
        assert_exact(model(**arguments).sample, expected)
        assert_differs(expected, experts[1](**arguments).sample)


def test_video_sparse_attention_trains_its_gates():
    whole, batches = tiny.with_gates(build("wan")), [((5, 3, 6), 7)]
    model = parallelize(copy.deepcopy(whole), sparse=VideoSparse(grid=None, tile=(4, 4, 4), sparsity=0.5))
    model.enable_gradient_checkpointing()
    with tiny.sparse_reference(whole, (5, 3, 6), (4, 4, 4), 2):
        expected = gradients(whole, "wan", batches)
    assert_same_gradients(gradients(model, "wan", batches), expected)
    assert expected["blocks.0.to_gate_compress.weight"].abs().max() > 1e-4


def test_inputs_that_are_already_sharded_are_refused_without_the_check():
    model, whole = parallelize(build("wan"), check=False, timeout=30), inputs("wan", (4, 3, 5))
    own = whole | {"hidden_states": whole["hidden_states"].tensor_split(SIZE, 2)[RANK]}
    with pytest.raises(RankMismatchError, match="hidden_states"):
        model(**own)
    assert_exact(model(**whole).sample, build("wan")(**whole).sample)


def test_a_convolution_in_a_block_is_refused(groups):
    model, alone = parallelize(build("wan")), build("wan")
    for each in (model, alone):
        each.blocks[1].ffn = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv2d(1, 1, 3, padding=1), nn.Flatten(1, 2))
    with pytest.raises(UnsupportedError, match=r"blocks\.1\.ffn\.1 \(Conv2d\) mixes tokens"):
        model(**inputs("wan"))
    compare(alone, inputs("wan"), groups[1])


def test_a_copy_of_the_models_own_plan_is_taken():
    model = build("flux")
    model._cp_plan = copy.deepcopy(model._cp_plan)
    compare(model, inputs("flux"))


def test_a_second_threads_forward_is_refused():
    parallelize(model := build("wan"))
    batches = [inputs("wan", seed=seed) for seed in range(2)]
    assert_the_second_thread_is_refused(build("wan"), model, model.blocks[0].ffn, batches)


def test_ctrl_c_in_a_forward_does_not_lock_other_threads_out():
    parallelize(model := build("wan"))
    assert_an_interrupted_forward_does_not_keep_the_group(build("wan"), model, model.blocks[0].ffn, inputs("wan"))
