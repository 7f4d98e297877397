"""Models are taken or refused by how they behave. Runs on every rank of a torchrun launch."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn

from benchmarks.sweep import language as sweep
from sp_attn import UnsupportedError
from sp_attn.integrations.transformers import parallelize, verify
from tests.distributed.harness import RANK
from tests.integrations.transformers_models import (
    assert_close,
    assert_trains_alike,
    averaged,
    build,
    device,  # noqa: F401
    gradients,
    left_padded,
    pair,
    tokens,
)

IDS = tokens(2, 23)
MIXERS = {
    "running sum": lambda x: x.cumsum(1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "shift": lambda x: x + x.roll(1, 1),
    "first token": lambda x: x + x[:, :1],
    "index": lambda x: x * torch.arange(x.shape[1])[:, None].cos(),
    "length": lambda x: x * x.shape[1] ** -0.5,
}
every_mixer = pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@every_mixer
def test_a_function_that_mixes_tokens_is_named_even_after_a_first_step(mixer):
    _, model = pair()
    model(IDS)
    model.model.layers[1].mlp.act_fn = Applies(mixer)
    with pytest.raises(UnsupportedError, match=r"model.layers.1.mlp.act_fn \(Applies\) mixes tokens"):
        model(IDS)


def test_a_mixer_behind_a_gate_that_starts_at_zero():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(32))

        def forward(self, x):
            return x + self.gate * x.cumsum(1)

    _, model = pair()
    model.model.layers[0].mlp = Gated()
    with pytest.raises(UnsupportedError, match="Gated"):
        model(IDS, labels=IDS)
    assert not model.model.layers[0].mlp.gate.any()


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("path", ["model.layers.0.mlp", "lm_head"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_mixes_tokens(in_place, path, mode):
    def mix(_, __, output):
        if not in_place:
            return output.cumsum(1)
        output.cumsum_(1)

    _, model = pair()
    model.get_submodule(path).register_forward_hook(mix)
    with mode(), pytest.raises(UnsupportedError, match="mixes tokens"):
        model(IDS, labels=IDS)


def test_a_hook_that_steers_each_token_stays_exact():
    stock, model = pair()
    for each in (stock, model):
        each.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.5)
    assert_trains_alike(stock, model, input_ids=IDS, labels=IDS)


def test_the_probe_leaves_no_trace():
    _, model = pair()
    calls, weights = [], copy.deepcopy(model.state_dict())
    if RANK == 0:
        model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    random_state = torch.get_rng_state()
    model(IDS, labels=IDS)
    assert calls == ([1] if RANK == 0 else [])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(x, weights[name]) for name, x in model.state_dict().items())
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


class PassesOn(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        return super().forward(input_ids=input_ids, labels=labels, **kwargs)


class AddsToTheLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        outputs = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        outputs.loss = outputs.loss + outputs.logits.logsumexp(-1).square().mean()
        return outputs


@pytest.mark.parametrize(("subclass", "shards_logits"), [(PassesOn, True), (AddsToTheLoss, False)])
@pytest.mark.filterwarnings("ignore:.*computes its loss in code of its own")
def test_subclasses(subclass, shards_logits):
    stock = subclass(build().config)
    got = assert_trains_alike(stock, parallelize(copy.deepcopy(stock)), input_ids=IDS, labels=IDS)
    assert (got.logits.shape[1] < 23) == shards_logits


def test_offloaded_weights(tmp_path):
    from accelerate import disk_offload

    stock, model = pair()
    disk_offload(model.eval(), tmp_path, execution_device=torch.device("cpu"))
    with torch.no_grad():
        assert_close(model(IDS).logits, stock(IDS).logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=3), stock.generate(IDS, max_new_tokens=3))


ENCODER = {"num_hidden_layers": 3, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "classifier_dropout": 0.0}
PADDED = {name: x.flip(1) for name, x in left_padded(23, 9).items()}


@pytest.mark.parametrize(
    ("family", "head", "labels", "config"),
    [
        ("Llama", "ForSequenceClassification", torch.tensor([1, 0]), {}),
        ("Qwen3", "ForTokenClassification", IDS % 2, NO_DROPOUT),
        ("ModernBert", "ForMaskedLM", IDS, ENCODER),
        ("ModernBert", "ForSequenceClassification", torch.tensor([1, 0]), {**ENCODER, "classifier_pooling": "mean"}),
        ("Bert", "ForTokenClassification", IDS % 2, NO_DROPOUT),
        ("Roberta", "ForSequenceClassification", torch.tensor([1, 0]), NO_DROPOUT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_encoders_and_classifiers(family, head, labels, config):
    stock = build(family, head=head, **config)
    model, real = parallelize(copy.deepcopy(stock)), PADDED["attention_mask"].bool()
    if labels.ndim == 2:
        labels = labels.masked_fill(~real, -100)
    expected, got = (each(**PADDED, labels=labels) for each in (stock, model))
    expected.loss.backward()
    got.loss.backward()
    assert_close(averaged(gradients(model)), gradients(stock))
    assert_close(got.loss, expected.loss)
    assert_close(*(x.logits[real] if labels.ndim == 2 else x.logits for x in (got, expected)))


@pytest.mark.parametrize(("family", "config"), [("Llama", {}), ("Bert", NO_DROPOUT)])
def test_base_models(family, config):
    stock = build(family, head="Model", **config)
    expected, got = stock(IDS), parallelize(copy.deepcopy(stock))(IDS)
    for name in {"last_hidden_state", "pooler_output"} & expected.keys():
        assert_close(got[name], expected[name])


@pytest.mark.parametrize("family", ["Llama", "GptOss"])
def test_verify_returns_the_difference(family):
    assert 0 < verify(pair(family)[1], **left_padded(23, 9)) < 1e-5


def test_verify_finds_what_only_long_inputs_show():
    _, model = pair()
    model.model.layers[1].mlp.act_fn = Applies(lambda x: x.cumsum(1) if x.shape[1] > 20 else x)
    with pytest.raises(UnsupportedError, match=r"model.layers.1.mlp.act_fn \(Applies\) gives another result"):
        verify(model, input_ids=IDS)
    with pytest.raises(ValueError, match="call parallelize"):
        verify(build(), input_ids=IDS)


SWEEP_SAMPLE = {
    **dict.fromkeys(("deepseek_v3", "diffllama", "gemma4_text", "gpt2", "opt", "zamba2"), sweep.EXACT),
    **dict.fromkeys(("bloom", "jamba"), sweep.REFUSED),
    "moshi": sweep.TRAINING_ONLY,  # its stock cache rolls, though its mask has no window
}


@pytest.mark.parametrize("model_type", SWEEP_SAMPLE)
def test_a_sample_of_the_sweep(model_type):
    result = sweep.examine(model_type)
    assert result.verdict == SWEEP_SAMPLE[model_type], result.detail


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "xglm"])
def test_a_layer_that_reads_its_mask_is_told_so(model_type):
    assert "it computes with the attention mask itself" in sweep.examine(model_type).detail
