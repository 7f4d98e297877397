"""`cuda_graphs=True` for diffusers. Runs on every rank of a launch, over NCCL if there is a GPU.

Graphs must give the bits of the same model without them, which the other tests compare with the stock one.
"""

import copy
import io

import diffusers
import pytest
import torch
from peft import LoraConfig

from benchmarks.sweep import diffusion_models as every_class
from sp_attn import SkipSoftmax, UnsupportedError
from sp_attn.integrations import graphs as graph_set
from sp_attn.integrations.diffusers import parallelize, verify
from sp_attn.integrations.diffusers.skipping import Clock
from sp_attn.integrations.nested import map_tensors, tensors_in
from tests import graphs
from tests.distributed.harness import DTYPE, ON_GPU, RANK, needs_ranks
from tests.integrations import diffusers_models as tiny
from tests.integrations import diffusers_vaes

_WIDE = {"num_attention_heads": 4, "attention_head_dim": 128, "num_layers": 2}
_ROPE = {"axes_dims_rope": (16, 56, 56)}
ON_FUSED_KERNELS = {"wan": _WIDE, "flux": _WIDE | _ROPE, "qwen": _WIDE | _ROPE} if ON_GPU else {}
_KEPT = []


@pytest.fixture(scope="module")
def device(pytestconfig):
    return tiny.join_world(pytestconfig)


@pytest.fixture(autouse=True)
def counts(device):
    with torch.no_grad(), graphs.counted() as counted:
        yield counted


@pytest.fixture
def build(device):
    return lambda kind: tiny.build(kind, **ON_FUSED_KERNELS.get(kind, {})).to(device, DTYPE)


def both(target, **options):
    return parallelize(copy.deepcopy(target), **options), parallelize(target, cuda_graphs=True, **options)


def called(model, arguments):
    weight = next(model.parameters())
    return model(
        **map_tensors(lambda x: x.to(weight if x.is_floating_point() else weight.device, copy=True), arguments)
    )


def assert_same(got, expected):
    got, expected = list(tensors_in(got)), list(tensors_in(expected))
    assert expected and all(x.isfinite().all() for x in expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_replays_alike(models, *calls):
    """All outputs are made before any is compared, so one that a later step writes over shows."""
    expected, got = ([called(model, arguments) for arguments in calls] for model in models)
    assert_same(got, expected)
    return got


def test_a_pipelines_images_across_shapes(build, device, counts):
    pipe = tiny.pipeline("flux", build("flux"))
    pipe.vae = diffusers_vaes.tiled("AutoencoderKL")[0].to(device, DTYPE)
    pipe.vae.register_to_config(shift_factor=0.0)
    pipes = both(pipe)
    for seed, grid in enumerate([(1, 3, 5), (1, 4, 4), (1, 3, 5)]):
        assert_same(*(tiny.denoise(each, steps=3, grid=grid, seed=seed, output_type="pt") for each in pipes))
    assert counts == {"capture": 2, "replay": 7}
    _KEPT.append(pipes)  # NCCL would never end if its group were destroyed before their graphs


@needs_ranks(2, 4)
def test_guidance_on_two_halves(build, counts):
    pipes = (parallelize(tiny.pipeline("wan", build("wan")), guidance_degree=2, cuda_graphs=on) for on in (True, False))
    assert_same(*(tiny.denoise(pipe, steps=3) for pipe in pipes))
    assert counts == {"capture": 1, "replay": 2}


@pytest.mark.parametrize("strategy", ["ulysses", "ring", "gather"])
def test_lengths_of_which_a_rank_holds_equal_parts(build, counts, strategy):
    calls = [tiny.inputs("flux", (1, 1, length), seed=seed) for seed, length in enumerate([15, 16, 15, 16])]
    assert_replays_alike(both(build("flux"), strategy=strategy), *calls)
    assert counts == {"capture": 2, "replay": 2}


def test_changed_masks(build, counts):
    masks = [("xxxxxxx", "xxxxxxx"), ("xx.....", "xxxxx.."), ("x.x.x.x", "xxx....")]
    calls = [tiny.inputs("qwen") | {"encoder_hidden_states_mask": tiny.text_mask(*rows)} for rows in masks]
    got = assert_replays_alike(both(build("qwen")), *calls)
    assert counts == {"capture": 1, "replay": 2} and not torch.equal(got[1].sample, got[2].sample)


def test_the_gate_of_skip_softmax(build, counts, monkeypatch):
    if not ON_GPU:  # the stand-in takes every tensor for the device's, and this one is the host's
        monkeypatch.setattr(Clock, "time", lambda clock, timestep, stock=Clock.time: float(stock(clock, timestep)))
    models = both(
        build("wan"), skip_softmax=SkipSoftmax(threshold=1e4, disabled_until_timestep=0.6), backend="reference"
    )
    arguments = tiny.inputs("wan", (2, 8, 12), batch=1)
    assert_replays_alike(models, *(arguments | {"timestep": torch.tensor([t])} for t in (900, 800, 500, 400, 700)))
    assert counts == {"capture": 2, "replay": 3}


def test_adapters_that_come_change_and_go(build, counts):
    def add(model, name):
        torch.manual_seed(len(name))
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False), name)

    def swap_in_place(model):
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.neg_()

    changes = [
        (lambda model: None, 1),
        (lambda model: add(model, "a"), 1),
        (swap_in_place, 0),
        (lambda model: model.set_adapters(["a"], [0.3]), 1),
        (lambda model: add(model, "other"), 1),
        (lambda model: model.disable_adapters(), 1),
        (lambda model: model.enable_adapters(), 1),
    ]
    models, earlier = both(build("flux")), None
    arguments = tiny.inputs("flux") | {"joint_attention_kwargs": {"scale": 0.7}}
    for change, captures in changes:
        counts.clear()
        for model in models:
            change(model)
        got = assert_replays_alike(models, arguments, arguments)[1].sample
        assert (counts["capture"], counts["replay"]) == (captures, 2 - captures)
        assert earlier is None or not torch.equal(got, earlier)
        earlier = got


def test_weights_that_move_on_one_rank(build, counts):
    models, arguments = both(build("wan")), tiny.inputs("wan")
    assert_replays_alike(models, arguments)
    if RANK == 0:
        weight = models[1].proj_out.weight
        old, weight.data = weight.data, weight.data.clone()
        old.zero_()
    assert_replays_alike(models, arguments, arguments)
    assert counts == {"capture": 2, "replay": 1}


def test_the_set_of_graphs_is_bounded(build, counts, monkeypatch):
    monkeypatch.setattr(graph_set, "MOST_GRAPHS", 2)
    calls = [tiny.inputs("wan", text=text, seed=seed) for seed, text in enumerate([5, 6, 5, 7, 6, 5])]
    assert_replays_alike(both(build("wan")), *calls)
    assert counts == {"capture": 4, "replay": 2}


def test_compiled_blocks(build, counts):
    models = both(build("wan"))
    for model in models:
        model.compile_repeated_blocks(backend="inductor" if ON_GPU else "eager", fullgraph=ON_GPU)
    assert_replays_alike(models, *(tiny.inputs("wan", seed=seed) for seed in range(3)))
    assert counts == {"capture": 1, "replay": 2}


def test_autocast_and_inference_mode(build, device, counts):
    models = both(build("wan").float())
    for seed, mode in enumerate([torch.no_grad, torch.inference_mode] * 2):
        with mode(), torch.autocast(device.type, torch.bfloat16):
            assert_replays_alike(models, tiny.inputs("wan", seed=seed))
    assert counts == {"capture": 2, "replay": 2}


@pytest.mark.filterwarnings("ignore:only the attention")
@pytest.mark.parametrize("name", ["SD3Transformer2DModel", "PriorTransformer"], ids=["tracked", "attention"])
def test_models_without_a_plan(device, counts, name):
    first = every_class.inputs(name)
    second = first | {"hidden_states": first["hidden_states"].flip(-1)}
    assert_replays_alike(both(every_class.build(name).to(device)), first, second)
    assert counts == {"capture": 1, "replay": 1}


def test_copies_and_verify(build, counts):
    eager, model = both(build("wan"))
    arguments = tiny.inputs("wan")
    called(model, arguments)
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_replays_alike((eager, twin), arguments, arguments)
    assert verify(model, **map_tensors(lambda x: x.to(model.device, DTYPE), arguments)) < 0.05
    assert counts == {"capture": 3, "replay": 2}


def count_calls(model):
    class Counting(torch.nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model.proj_out = torch.nn.Sequential(model.proj_out, Counting())
    parallelize(model, cuda_graphs=True)


def read_a_value(model):
    class Reading(torch.nn.Identity):
        def forward(self, x):
            return x / x.abs().max().item()

    model.proj_out = torch.nn.Sequential(Reading(), model.proj_out)


REFUSED = {
    "a forward with gradients": lambda model: torch.set_grad_enabled(True),
    "First Block Cache": lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig()),
    "as offloading does": lambda model: model.enable_group_offload(model.device, num_blocks_per_group=1),
    r"the hook .* on blocks\.0": lambda model: model.blocks[0].register_forward_hook(lambda *_: None),
    "compiled whole": lambda model: model.compile(backend="eager"),
    r"changes itself in each forward \(proj_out\.1\.calls\)": count_calls,
    r"proj_out\.0 \(Reading\), which fails in a capture": read_a_value,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_replayed_is_refused(build, device, cause):
    model = parallelize(build("wan"), cuda_graphs=True)
    arguments = map_tensors(lambda x: x.to(device, DTYPE), tiny.inputs("wan"))
    REFUSED[cause](model)
    with pytest.raises(UnsupportedError, match=cause) as refusal:
        model(**arguments)
    _KEPT.append(refusal)  # its traceback must hold no live graph, or NCCL would never end


def test_a_plan_of_ones_own_is_refused():
    with pytest.raises(UnsupportedError, match="the _cp_plan of OwnPlan"):
        parallelize(tiny.build("own_plan"), cuda_graphs=True)
