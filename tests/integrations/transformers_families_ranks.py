"""Hybrids, latent attention, chunks, shared K/V and dropout. Runs on every rank of a torchrun launch."""

import copy
import io
import sys
from functools import cache

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.sweep import language_models
from sp_attn import Quantization, UnsupportedError
from sp_attn.features.recurrent import scans
from sp_attn.integrations.transformers import last_layout, latent, parallelize, verify
from tests import graphs
from tests.distributed.harness import RANK, SIZE
from tests.integrations.transformers_models import (
    assert_close,
    assert_generates_alike,
    assert_trains_alike,
    averaged,
    build,
    cache_of,
    device,  # noqa: F401
    gradients,
    left_padded,
    packed,
    pair,
    passed,
    tokens,
)

IDS = tokens(2, 29)
TWO_LAYERS = {"num_hidden_layers": 2}
HYBRID = {**TWO_LAYERS, "layer_types": ["linear_attention", "full_attention"]}
NARROW_LATENT = {"kv_lora_rank": 8, "first_k_dense_replace": 2}  # fewer bytes than one head's keys and values
FAMILIES = {
    "qwen3_5_text": {**HYBRID, "linear_num_key_heads": 1, "linear_num_value_heads": 3},
    "kimi_linear": {**HYBRID, **NARROW_LATENT},
    "falcon_h1": {**TWO_LAYERS, "mamba_d_ssm": 32, "mamba_n_heads": 4},  # Mamba 2 and attention in each layer
    "lfm2": {**TWO_LAYERS, "layer_types": ["conv", "full_attention"]},
    "deepseek_v3": {**TWO_LAYERS, **NARROW_LATENT},
    "llama4_text": {**TWO_LAYERS, "no_rope_layers": [1, 0], "attention_chunk_size": 6, "floor_scale": 15},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 5,
    },
}
RECURRENT = list(FAMILIES)[:4]


@cache
def _built(family):
    model = language_models.build(family, eos_token_id=None, **FAMILIES[family])
    for layer in model.model.layers if family == "gemma4_text" else ():
        # With random weights its unscaled scores are so large that `eager` and `sdpa` differ by 1e-4.
        layer.self_attn.scaling = layer.self_attn.head_dim**-0.5
    return model


def pair_of(family, **options):
    return copy.deepcopy(_built(family)), parallelize(copy.deepcopy(_built(family)), **options)


@pytest.fixture(params=["by heads", "by states"])
def either_method(request, monkeypatch):
    """Short shards would always be split by head."""
    if request.param == "by states":
        monkeypatch.setattr(scans, "_states_are_cheaper", lambda _, __, sequence: not sequence.is_whole_here)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_with_padding_and_checkpointing(family):
    stock, model = pair_of(family)
    model.gradient_checkpointing_enable()
    inputs = left_padded(29, 18, 3)
    real = inputs["attention_mask"].bool()
    labels = inputs["input_ids"].masked_fill(~real.roll(1, 1) | ~real, -100)
    assert_trains_alike(stock.train(), model.train(), rows=real, labels=labels, **inputs)


@pytest.mark.parametrize("length", [2, SIZE + 1, 2 * SIZE])
@pytest.mark.parametrize("family", ["kimi_linear", "falcon_h1"])
def test_short_sequences(family, length):
    assert_trains_alike(*pair_of(family), input_ids=IDS[:, :length], labels=IDS[:, :length])


def assert_documents_run_alone(family, rows):
    """The stock model lets states cross a boundary, so it is given one document at a time."""
    stock, model = pair_of(family)
    documents = [part for row, lengths in zip(IDS, rows, strict=True) for part in row.split(lengths)]
    expected = torch.cat([stock(part[None], use_cache=False).logits[0] for part in documents]).view(*IDS.shape, -1)
    got = model(IDS, position_ids=packed(*rows)).logits
    for logits in (expected, got):
        logits.square().mean().backward()
    assert_close(averaged(gradients(model)), gradients(stock))
    assert_close(got, expected)


@pytest.mark.parametrize("rows", [([13, 1, 15], [13, 1, 15]), ([2, 27], [20, 5, 4])], ids=["alike", "unlike"])
@pytest.mark.parametrize("family", RECURRENT)
def test_packed_documents_share_no_state(family, rows, either_method):
    assert_documents_run_alone(family, rows)


def mamba2_pair():
    stock = language_models.build("mamba2", eos_token_id=None, **TWO_LAYERS)
    return stock, parallelize(copy.deepcopy(stock))


def test_documents_are_kept_apart_where_the_head_drops_position_ids():
    stock, model = mamba2_pair()
    backbone = model.backbone.forward  # as in Transformers 5.17
    model.backbone.forward = lambda *args, position_ids=None, **kwargs: backbone(*args, **kwargs)
    expected = torch.cat([stock(part).logits for part in IDS.split([8, 21], dim=1)], dim=1)
    assert_close(model(IDS, position_ids=packed([8, 21])).logits, expected)


@torch.no_grad()
def test_a_cache_by_the_name_that_mamba_gives_it():
    stock, model = mamba2_pair()
    past = transformers.DynamicCache()
    hidden = [model.backbone(part, cache_params=past).last_hidden_state for part in IDS.split([15, 13, 1], dim=1)]
    assert_close(torch.cat(hidden, 1), stock.backbone(IDS).last_hidden_state)
    assert_generates_alike(stock, model, **left_padded(17, 3), num_beams=2)
    stock.backbone(IDS, cache_params=(past := transformers.DynamicCache(config=stock.config)))
    with pytest.raises(UnsupportedError, match="filled by another model"):
        model.backbone(IDS, cache_params=past)


def test_chunks_start_anew_in_each_document():
    stock, model = pair_of("llama4_text")
    for each in (stock, model):  # it goes by a token's index in the row, and so differs for a document alone
        each.model.layers[1].self_attn.attn_temperature_tuning = False
    expected = torch.cat([stock(part).logits for part in IDS.split([8, 21], dim=1)], dim=1)
    assert_close(model(IDS, position_ids=packed([8, 21])).logits, expected)


def test_chunks_after_old_tokens_are_freed():
    stock, model = pair_of("llama4_text")
    settings = {**left_padded(60, 41), "max_new_tokens": 8}
    assert torch.equal(model.generate(**settings, prefill_chunk_size=13), stock.generate(**settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family):
    stock, model = pair_of(family)
    assert_generates_alike(stock, model, **left_padded(17, 3, 10), max_new_tokens=8)
    assert_generates_alike(stock, model, input_ids=IDS, num_beams=2, max_new_tokens=4)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_cache_continues_after_calls_of_any_length_and_a_reload(family, monkeypatch):
    monkeypatch.setattr(scans, "_states_are_cheaper", lambda _, __, sequence: sequence.placement.length > 9)
    stock, model = pair_of(family)
    ids, mask = left_padded(40, 36).values()
    past, logits, start = transformers.DynamicCache(), [], 0
    for stop in (11, 12, 21, 23, 24, 39, 40):
        logits.append(model(ids[:, start:stop], attention_mask=mask[:, :stop], **passed(model, past)).logits)
        start = stop
        if stop == 21:
            torch.save(past, file := io.BytesIO())
            past = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = stock(ids, attention_mask=mask, use_cache=False).logits
    assert_close(torch.cat(logits, 1)[mask.bool()], expected[mask.bool()])


@torch.no_grad()
def test_a_state_cannot_go_back():
    with pytest.raises(UnsupportedError, match="without an assistant or prompt lookup"):
        pair_of("lfm2")[1].generate(IDS[:1], prompt_lookup_num_tokens=3, max_new_tokens=4)
    stock, model = pair_of("falcon_h1")
    past = cache_of(model(IDS[:, :-1]))
    with pytest.raises(UnsupportedError, match="recurrent layer's state"):
        past.crop(-1)
    with model.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(IDS[:, -1:], **passed(model, past))
    assert_close(model(IDS[:, -1:], **passed(model, past)).logits, stock(IDS).logits[:, -1:])


@pytest.mark.parametrize("family", ["mamba", "falcon_mamba", "jamba"])
def test_a_recurrence_that_we_do_not_split_is_refused_however_faint(family):
    model = language_models.build(family).bfloat16()
    for name, weight in model.named_parameters():
        if name.endswith("dt_proj.bias"):  # the state takes in little of each token
            torch.nn.init.constant_(weight, -12)
    with pytest.raises(UnsupportedError, match=r"layers.0.\w+ \(\w*MambaMixer\) mixes tokens in a recurrence"):
        parallelize(model)(IDS, use_cache=False)


def test_a_file_whose_kernel_did_not_import_keeps_its_convolution_refused(monkeypatch):
    """Remote code sets the name to None then, and takes a path of its own."""
    model = copy.deepcopy(_built("lfm2"))
    layer = model.model.layers[0].conv
    monkeypatch.setattr(sys.modules[type(layer).__module__], "causal_conv1d_fn", None)
    layer.forward = lambda hidden_states, **_: layer.conv(hidden_states.mT)[..., : hidden_states.shape[1]].mT
    with pytest.raises(UnsupportedError, match=r"layers.0.conv.conv \(Conv1d\) mixes tokens, but"):
        parallelize(model)(IDS)


@pytest.mark.parametrize("family", ["kimi_linear", "llama4_text"])
def test_verify(family):
    assert verify(pair_of(family)[1], input_ids=IDS) < 1e-5


def test_ddp_with_ranks_that_scan_no_head():
    stock = language_models.build("falcon_h1", **{**FAMILIES["falcon_h1"], "mamba_n_heads": 1})
    trained = DistributedDataParallel(parallelize(copy.deepcopy(stock)))
    for model in (stock, stock, trained, trained):  # DDP reports a missing gradient in the next step
        model(IDS, labels=IDS).loss.backward()
    assert_close(gradients(trained), gradients(stock))


def test_fsdp2():
    stock, model = pair_of("kimi_linear")
    mesh = torch.distributed.init_device_mesh("cpu", (SIZE,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for each in (stock, model):
        each(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_close(torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()]), gradients(stock))


@pytest.mark.parametrize(("strategy", "adapts"), [("auto", False), ("auto", True), ("ring", False)])
def test_the_latent_travels_unless_a_strategy_is_named(strategy, adapts, monkeypatch):
    from peft import LoraConfig, inject_adapter_in_model

    calls, by_heads = [], latent.attend_by_heads
    monkeypatch.setattr(latent, "attend_by_heads", lambda *arguments: calls.append(1) or by_heads(*arguments))
    stock, model = pair_of("deepseek_v3", strategy=strategy)
    for each in (stock, model) if adapts else ():
        torch.manual_seed(0)
        inject_adapter_in_model(LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), each)
        each.requires_grad_()
    assert_trains_alike(stock, model, input_ids=IDS, labels=IDS, position_ids=packed([9, 20]))
    assert_generates_alike(stock, model, input_ids=IDS, max_new_tokens=2)
    assert len(calls) == (4 if strategy == "auto" and 4 % SIZE == 0 else 0)


@torch.no_grad()
def test_latent_attention_follows_an_8_bit_exchange():
    stock, model = pair_of("deepseek_v3", quantization=Quantization(exchange="fp8"))
    got, expected = model.eval()(IDS).logits, stock.eval()(IDS).logits
    assert 1e-3 < (got - expected).abs().mean() / expected.abs().mean() < 0.08


@torch.no_grad()
def test_layers_that_share_keys_share_a_cache_even_in_a_graph():
    stock, model = pair_of("gemma4_text", cuda_graphs=True)
    with graphs.counted() as counts:
        assert_generates_alike(stock, model, **left_padded(17, 9), max_new_tokens=5)
    assert counts["replay"] == 3
    assert [layer.nbytes > 0 for layer in cache_of(model(IDS)).layers] == [True, True, True, False]


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("qwen3_5_text", r"layers.0.linear_attn \(Qwen3_5GatedDeltaNet\), whose recurrent state"),
        ("deepseek_v3", r"layers.0.self_attn \(DeepseekV3Attention\), which expands a latent cache"),
        ("llama4_text", r"layers.0.self_attn \(Llama4TextAttention\), whose chunks"),
    ],
)
def test_what_a_graph_cannot_replay_is_named(family, cause):
    with pytest.raises(UnsupportedError, match=f"cuda_graphs=True cannot replay model.{cause}"):
        pair_of(family, cuda_graphs=True)[1].generate(IDS, max_new_tokens=2)


def test_attention_dropout_is_that_of_one_rank_and_survives_checkpointing():
    """Which weights drop is checked in tests/distributed/test_dropout.py."""
    own_group = [torch.distributed.new_group([rank]) for rank in range(SIZE)][RANK]
    alone = parallelize(build(attention_dropout=0.5), own_group)
    stock, model = pair(config={"attention_dropout": 0.5})
    model.gradient_checkpointing_enable()
    outputs = []
    for each in (alone, model):
        torch.manual_seed(0)
        outputs.append(each.train()(IDS, labels=IDS))
        outputs[-1].loss.backward()
    logits = last_layout(model).gather(outputs[1].logits)
    assert_close(averaged(gradients(model)), gradients(alone))
    assert_close(logits, outputs[0].logits)
    assert (logits - stock.eval()(IDS).logits).abs().max() > 0.1
