"""What cannot be exact raises on every rank. Runs on every rank of a torchrun launch."""

import copy
import pickle
import pickletools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from sp_attn import RankMismatchError, SkipSoftmax, UnsupportedError
from sp_attn.integrations.transformers import last_layout, parallelize
from tests.distributed.harness import RANK, SIZE
from tests.integrations.transformers_models import (
    assert_close,
    assert_trains_alike,
    build,
    cache_of,
    device,  # noqa: F401
    from_first_rank,
    left_padded,
    packed,
    pair,
    passed,
    tokens,
)
from tests.integrations.two_threads import assert_the_second_thread_is_refused

IDS = tokens(2, 12)


@pytest.mark.parametrize(
    "option", [{"causal": False}, {"window_size": (3, 0)}, {"softmax_scale": 1.0}, {"softcap": 2.0}], ids=str
)
def test_options_that_the_model_defines(option):
    with pytest.raises(UnsupportedError, match=f"{next(iter(option))} cannot be passed"):
        parallelize(build(), **option)


def test_a_gate_on_the_denoising_time():
    with pytest.raises(UnsupportedError, match="no timestep"):
        parallelize(build(), skip_softmax=SkipSoftmax(threshold=1e-3, disabled_until_timestep=0.5))


def test_a_bad_option_leaves_the_model_as_it_was():
    model = build()
    with pytest.raises(ValueError, match="unknown strategy"):
        parallelize(model, strategy="spiral")
    with pytest.raises(ValueError, match="no layout yet"):
        last_layout(model)
    assert model(IDS, labels=IDS).logits.shape[1] == 12
    with pytest.raises(ValueError, match="already parallelized"):
        parallelize(parallelize(model))


def test_models_of_other_kinds():
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        parallelize(transformers.T5ForConditionalGeneration(config))
    with pytest.raises(TypeError, match="before wrapping"):
        parallelize(torch.nn.Sequential(build()))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.zeros(2, 1, 12, 12)}, "4-D mask"),
        ({"attention_mask": {"full_attention": None}}, "2-D padding mask"),
        ({"attention_mask": torch.ones(2, 6)}, r"cached \+ new tokens"),
        ({"output_attentions": True}, "attention weights"),
        ({"is_causal": False}, "bidirectional"),
        ({"position_ids": packed((6,))}, "whole sequence"),
        ({"position_ids": packed((12,)) - 3 * (packed((12,)) > 6)}, "fall without returning"),
        ({"labels": IDS[:, :6]}, "whole sequence"),
        ({"labels": IDS, "logits_to_keep": 1}, "logits_to_keep"),
        ({"labels": IDS.index_fill(1, torch.tensor(11), 64)}, "outside the vocabulary"),
        ({"input_ids": IDS.index_fill(1, torch.tensor(11), 64)}, "outside the vocabulary"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12, 24])}, "other documents"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inputs(inputs, message):
    with pytest.raises(ValueError, match=message):
        pair()[1](**{"input_ids": IDS, **inputs})


def test_attention_dropout_only_while_training():
    stock, model = pair(config={"attention_dropout": 0.1})
    with torch.random.fork_rng(devices=[]):
        seeded = [torch.manual_seed(seed) and model(IDS).logits for seed in (0, 0, 1)]
    assert torch.equal(seeded[0], seeded[1]) and (seeded[0] - seeded[2]).abs().max() > 1e-3
    assert_close(model.eval()(IDS).logits, stock.eval()(IDS).logits)


def test_changes_after_parallelize():
    _, model = pair()
    with pytest.raises(RuntimeError, match="did not come through a parallelized model"):
        type(model)(model.config)(IDS)
    model.loss_function = lambda logits, **_: logits.max()
    with pytest.raises(UnsupportedError, match="loss_function of its own"):
        model(IDS, labels=IDS)
    model.set_attn_implementation("sdpa")
    with pytest.raises(UnsupportedError, match="changed to 'sdpa'"):
        model(IDS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"cache_implementation": "offloaded"}, "offloaded"),
        ({"max_time": 9.0}, "own clock"),
        ({"position_ids": packed((5, 7))}, "one document a row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_generation_settings(settings, message):
    with pytest.raises(UnsupportedError, match=message):
        pair()[1].generate(IDS, max_new_tokens=2, **settings)


def test_continuous_batching_and_pickling():
    _, model = pair()
    with pytest.raises(UnsupportedError, match="continuous batching"):
        model.generate_batch(IDS.tolist())
    with pytest.raises(UnsupportedError, match="save_pretrained"):
        pickle.dumps(model)


def test_caches():
    stock, model = pair()
    with torch.no_grad():
        theirs, ours, padded = cache_of(stock(IDS)), cache_of(model(IDS)), cache_of(model(**left_padded(12, 3)))
    with pytest.raises(UnsupportedError, match="no backward"):
        model(IDS, **passed(model, ours))
    unfilled = cache_of(model(IDS))
    for user, cache, message in (
        (model, theirs, "filled by another model"),
        (stock, ours, "spread over ranks"),
        (model, unfilled, "was not filled"),
        (model, padded, "differs on the cached tokens"),
    ):
        with torch.no_grad(), pytest.raises(UnsupportedError, match=message):
            user(IDS, **passed(model, cache))


@torch.no_grad()
def test_a_refused_forward_appends_nothing():
    stock, model = pair()
    cache, last = cache_of(model(IDS[:, :7])), model.model.layers[-1].self_attn
    last.attention_dropout = 0.1
    with pytest.raises(UnsupportedError, match="dropout"):
        model(IDS[:, 7:], **passed(model, cache))
    last.attention_dropout = 0.0
    assert_close(model(IDS[:, 7:], **passed(model, cache)).logits, stock(IDS).logits[:, 7:])


@pytest.mark.parametrize(
    ("name", "odd"),
    [
        ("input_ids", IDS.flip(1)),
        ("labels", IDS.flip(1)),
        ("attention_mask", left_padded(12, 3)["attention_mask"]),
        ("position_ids", packed((12,)) + 1),
        ("num_items_in_batch", 5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ranks_that_disagree_raise_and_recover(name, odd):
    stock, model = pair()
    inputs = {"input_ids": IDS, "labels": IDS}
    with pytest.raises(RankMismatchError, match=name):
        model(**{**inputs, **({name: odd} if RANK == 1 else {})})
    assert_close(model(**inputs).loss, stock(**inputs).loss)


def test_other_disagreements():
    with pytest.raises(RankMismatchError, match="weights"):
        parallelize(build(seed=RANK))(IDS)
    _, model = pair()
    with pytest.raises(RankMismatchError, match="max_new_tokens"):
        model.generate(IDS, max_new_tokens=2 + RANK)
    with pytest.raises(RankMismatchError, match="gradients"), torch.set_grad_enabled(RANK == 0):
        model(IDS)
    with pytest.raises(UnsupportedError if RANK == 1 else RankMismatchError, match="attention weights"):
        model(IDS, output_attentions=RANK == 1)


@torch.no_grad()
def test_ranks_that_reorder_their_caches_differently():
    _, model = pair()
    cache = cache_of(model(IDS))
    cache.reorder_cache(torch.tensor([RANK % 2, 0]))
    with pytest.raises(RankMismatchError, match="reordered"):
        model(IDS[:, :1], **passed(model, cache))


def test_a_rank_that_leaves_generate_alone_takes_the_others_along():
    def fails(ids, scores):
        return scores if RANK or ids.shape[1] < 13 else 1 / 0

    def stops(ids, scores):
        return torch.full((len(ids),), RANK == 0)

    def chooses(ids, scores):
        return scores.roll(RANK, 1)

    stock, model = pair(timeout=30)
    with pytest.raises(RankMismatchError if RANK else ZeroDivisionError, match="division by zero"):
        model.generate(IDS, max_new_tokens=4, logits_processor=[fails])
    with pytest.raises(RankMismatchError, match="has ended"):
        model.generate(IDS, max_new_tokens=4, stopping_criteria=[stops])
    with pytest.raises(RankMismatchError, match="has ended"):
        model.generate(IDS, max_new_tokens=1, logits_processor=[chooses])
    with pytest.raises(RankMismatchError if RANK else UnsupportedError, match="one document a row"):
        model.generate(IDS, max_new_tokens=1, position_ids=packed((12,) if RANK else (5, 7)))
    assert torch.equal(model.generate(IDS, max_new_tokens=2), stock.generate(IDS, max_new_tokens=2))


@pytest.mark.parametrize("check", [True, False])
@torch.no_grad()
def test_a_stored_cache_serves_its_own_rank_only(check):
    stock, model = pair(group=dist.group.WORLD, check=check, timeout=30)
    batch = left_padded(12, 7)
    file = pickle.dumps(cache_of(model(**{name: x[:, :9] for name, x in batch.items()})), protocol=2)
    rest = {**batch, "input_ids": batch["input_ids"][:, 9:]}
    with pytest.raises(ValueError if RANK else RankMismatchError, match=f"belongs to rank 0 of {SIZE}"):
        model(**rest, **passed(model, pickle.loads(from_first_rank(lambda: file))))
    assert_close(model(**rest, **passed(model, pickle.loads(file))).logits, stock(**batch).logits[:, 9:])
    names = {name.split()[0] for code, name, _ in pickletools.genops(file) if code.name == "GLOBAL"}
    assert {name for name in names if "sp_attn" in name} == {"sp_attn.kv_cache", "sp_attn.integrations.transformers"}


@pytest.mark.parametrize("call", ["train", "train after evaluating", "generate"])
def test_inputs_that_are_already_sharded_are_refused_without_the_check(call):
    stock, model = pair(check=False, timeout=30)
    own = IDS.tensor_split(SIZE, 1)[RANK]
    if call == "train after evaluating":
        with torch.no_grad():
            model(IDS)
    for _ in range(2):  # a refused call does not count as the first
        with pytest.raises(RankMismatchError, match="input_ids"):
            model.generate(own, max_new_tokens=2) if call == "generate" else model(own, labels=own)
    assert_close(model(IDS, labels=IDS).loss, stock(IDS, labels=IDS).loss)


def test_later_forwards_are_not_compared_without_the_check():
    stock, model = pair(check=False)
    model(IDS)
    model.train(RANK == 0)  # which the check would refuse, and which changes nothing in this model
    assert_close(model(IDS).logits, stock(IDS).logits)


class OverTokens(nn.Module):
    """Hands a layer the tokens as its last dimension."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.mT).mT.contiguous()


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("path", "mixer"),
    [
        ("model.layers.1.mlp", OverTokens(nn.Conv1d(32, 32, 3, padding=1))),
        ("model.layers.0.mlp.act_fn", OverTokens(nn.AvgPool1d(3, 1, 1))),
        ("model.layers.0.mlp", Recurrent(32, 32, batch_first=True)),
        ("model.layers.0.mlp", nn.TransformerEncoderLayer(32, 4, 8, batch_first=True)),
        ("model.layers.0.input_layernorm", OverTokens(nn.BatchNorm1d(32))),
        ("model.norm", OverTokens(nn.GroupNorm(4, 32))),
    ],
    ids=["convolution", "pooling", "recurrent", "attention", "batch norm", "group norm"],
)
def test_layers_that_mix_tokens(path, mixer, when):
    model = parallelize(build()) if when == "after" else build()
    model.set_submodule(path, mixer)
    with pytest.raises(UnsupportedError, match=f"{path.removeprefix('model.')}.* mixes tokens"):
        (model if when == "after" else parallelize(model))(IDS, labels=IDS)


def test_a_head_that_mixes_tokens_gets_the_whole_sequence():
    stock = build()
    stock.lm_head = OverTokens(nn.Conv1d(32, 64, 3, padding=1))
    with pytest.warns(UserWarning, match="whole sequence"):
        assert_trains_alike(stock, parallelize(copy.deepcopy(stock)), input_ids=IDS, labels=IDS)


def test_layers_that_take_each_token_alone_stay_exact():
    stock = build()
    stock.model.layers[0].mlp = OverTokens(nn.Sequential(nn.Conv1d(32, 32, 1), nn.BatchNorm1d(32).eval()))
    stock.never_called = nn.MaxPool1d(3)
    assert_trains_alike(stock, parallelize(copy.deepcopy(stock)), input_ids=IDS, labels=IDS)


def test_one_rank_takes_layers_that_mix_tokens():
    stock = build()
    stock.model.layers[0].mlp = OverTokens(nn.Conv1d(32, 32, 3, padding=1))
    alone, _ = dist.new_subgroups(1)
    assert_close(parallelize(copy.deepcopy(stock), alone)(IDS).logits, stock(IDS).logits)


def adapted(config):
    """The stock and the parallelized model, with equal adapters."""
    models = []
    for model in pair():
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, config))
    return models


LORA = {"task_type": "CAUSAL_LM", "target_modules": ["v_proj", "up_proj"], "init_lora_weights": False}
INVOCATION = IDS[0, 7:9].tolist()


@pytest.mark.parametrize("call", ["train", "train with checkpointing", "generate"])
def test_activated_lora(call):
    _, model = adapted(peft.LoraConfig(**LORA, alora_invocation_tokens=INVOCATION))
    if call == "train with checkpointing":
        model.gradient_checkpointing_enable()
    with pytest.raises(UnsupportedError, match="activated LoRA"):
        model.generate(IDS, max_new_tokens=2) if call == "generate" else model(IDS, labels=IDS)


def test_plain_lora_stays_exact_beside_an_activated_one_that_is_off():
    stock, model = adapted(peft.LoraConfig(**LORA, alora_invocation_tokens=INVOCATION))
    with model.disable_adapter():
        assert_close(model(IDS).logits, build()(IDS).logits)
    for each in (stock, model):
        torch.manual_seed(2)
        each.add_adapter("plain", peft.LoraConfig(**LORA))
        each.set_adapter("plain")
    assert_close(model(IDS, labels=IDS).loss, stock(IDS, labels=IDS).loss)


def test_an_adapter_that_averages_over_tokens():
    with pytest.raises(UnsupportedError, match="Lily"):
        adapted(peft.LilyConfig(target_modules=["up_proj"]))[1](IDS)


def test_a_second_threads_forward_is_refused():
    stock, model = pair()
    batches = [{"input_ids": tokens(1, 8, seed)} for seed in range(2)]
    assert_the_second_thread_is_refused(stock, model, model.model.layers[0], batches)
