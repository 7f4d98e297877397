"""Forwards and training against the stock model. Runs on every rank of a torchrun launch."""

import copy
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from sp_attn import Layout
from sp_attn.integrations.transformers import last_layout, parallelize
from tests.distributed.harness import RANK, SIZE, every_strategy, needs_ranks
from tests.integrations.transformers_models import (
    FIVE,
    assert_close,
    assert_trains_alike,
    averaged,
    build,
    device,  # noqa: F401
    from_first_rank,
    gradients,
    left_padded,
    packed,
    pair,
    tokens,
)

IDS = tokens(2, 23)
OTHERS = (
    *("Cohere2", "Gemma", "Gemma3", "Granite", "Mixtral", "Olmo2", "Olmo3", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3Moe"),
    "SmolLM3",
)


@every_strategy
@pytest.mark.parametrize("family", FIVE)
def test_logits_loss_and_gradients(family, strategy):
    got = assert_trains_alike(*pair(family, **strategy), input_ids=IDS, labels=IDS)
    assert got.logits.shape[1] == len(Layout.zigzag(23).positions())


@needs_ranks(2)
@pytest.mark.parametrize("family", OTHERS)
def test_other_families(family):
    stock, model = pair(family)
    assert_trains_alike(stock, model, input_ids=IDS, labels=IDS)
    prompt = {**left_padded(9, 4), "max_new_tokens": 3}
    assert torch.equal(model.eval().generate(**prompt), stock.eval().generate(**prompt))


def test_layers_see_only_this_ranks_tokens():
    _, model = pair()
    seen = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    model(tokens(1, 8 * SIZE))
    assert seen == [8, 8]


@pytest.mark.parametrize("length", [2, 3, 5])
def test_short_sequences(length):
    assert_trains_alike(*pair("GptOss"), input_ids=IDS[:, :length], labels=IDS[:, :length])


def test_ranks_without_targets():
    assert_trains_alike(*pair(), input_ids=IDS, labels=IDS.masked_fill(torch.arange(23) < 22, -100))


def test_shift_labels_and_ignore_index():
    assert_trains_alike(*pair(), input_ids=IDS, labels=IDS, shift_labels=tokens(2, 23, seed=1), ignore_index=7)


@pytest.mark.parametrize("family", ["Llama", "GptOss"])
def test_padding_on_either_side_and_inside(family):
    mask = torch.ones(3, 23, dtype=torch.long)
    mask[0, :15], mask[1, 6:], mask[2, 8:11] = 0, 0, 0
    ids, counted = tokens(3, 23), (mask * mask.roll(1, 1)).bool()
    labels = ids.masked_fill(~counted, -100)
    assert_trains_alike(*pair(family), rows=mask.bool(), input_ids=ids, attention_mask=mask, labels=labels)


@pytest.mark.parametrize("family", ["Qwen3", "Mistral"])
@pytest.mark.parametrize("rows", [[(3, 19, 1)] * 2, [(9, 14), (2, 1, 13, 7)]], ids=["alike", "differing"])
def test_packed_documents(family, rows):
    assert_trains_alike(*pair(family), input_ids=IDS, labels=IDS, position_ids=packed(*rows))


def test_packed_documents_with_padding_stay_apart():
    positions, mask = packed((9, 10, 4), (2, 21)), torch.ones_like(IDS)
    positions[0, 19:], mask[0, 19:] = 0, 0
    inputs = {"input_ids": IDS, "labels": IDS.masked_fill(mask == 0, -100), "position_ids": positions}
    assert_trains_alike(*pair(), {"attention_mask": None}, mask.bool(), attention_mask=mask, **inputs)


def test_packed_documents_equal_separate_ones():
    stock, model = pair()
    with torch.no_grad():
        got = model(IDS[:1], position_ids=packed((9, 14)), cu_seq_lens_q=torch.tensor([0, 9, 23])).logits
        assert_close(got, torch.cat([stock(part).logits for part in IDS[:1].split((9, 14), 1)], 1))


@pytest.mark.parametrize("inputs", [{"attention_mask": torch.ones_like(IDS)}, {}, {"use_cache": False}])
@pytest.mark.parametrize("step", [40, -1], ids=["jump", "repeat"])
def test_positions_that_do_not_restart_mean_what_they_do_to_the_stock_model(inputs, step):
    stock, model = pair()
    positions = (torch.arange(23) + step * (torch.arange(23) > 9)).unsqueeze(0)
    assert_close(*(m(IDS, position_ids=positions, **inputs).logits for m in (model, stock)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_each_forwards_own_layout(reentrant):
    stock, model = pair("Gemma2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = [{"input_ids": IDS, "position_ids": packed((9, 14), (20, 3))}, {"input_ids": tokens(1, 12)}]
    for each in (stock, model):
        sum(each(**batch, labels=batch["input_ids"], use_cache=False).loss for batch in batches).backward()
    assert_close(averaged(gradients(model)), gradients(stock))


def test_accumulation_equals_one_large_batch():
    stock, model = pair()
    labels = IDS.clone()
    labels[0, 5:] = -100
    expected = stock(IDS, labels=labels).loss
    expected.backward()
    wrapped, count, total = DistributedDataParallel(model), (labels[:, 1:] != -100).sum(), 0
    for row in (0, 1):
        with nullcontext() if row else wrapped.no_sync():
            loss = wrapped(IDS[[row]], labels=labels[[row]], num_items_in_batch=count).loss
            loss.backward()
        total += loss.detach()
    assert_close(total, expected)
    assert_close(gradients(model), gradients(stock))


def test_balancing_loss_counts_all_tokens_once():
    stock, model = pair("GptOss", config={"router_aux_loss_coef": 0.5})
    batch = left_padded(23, 11)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"].roll(1, 1) == 0, -100)
    got = assert_trains_alike(stock, model, **batch, labels=labels, output_router_logits=True)
    assert_close(got.aux_loss, stock(**batch, output_router_logits=True).aux_loss)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_follows_the_whole_length(rope):
    limit = {"original_max_position_embeddings": 21} if rope["rope_type"] == "longrope" else {}
    config = {"rope_parameters": {"rope_theta": 100.0, **rope, **limit}, "max_position_embeddings": 42 if limit else 8}
    assert_trains_alike(*pair(config=config), input_ids=IDS, labels=IDS)


def test_outputs_without_labels_are_whole_and_differentiable():
    stock, model = pair()
    expected, got = (m(IDS, output_hidden_states=True) for m in (stock, model))
    for outputs in (expected, got):
        outputs.logits.square().mean().backward()
    assert_close(averaged(gradients(model)), gradients(stock))
    assert_close((got.logits, got.hidden_states), (expected.logits, expected.hidden_states))
    assert type(got) is type(expected) and list(got) == list(expected)


@pytest.mark.parametrize("keep", [1, 5, 20, 99, torch.tensor([0, 7, 22])], ids=str)
def test_logits_to_keep(keep):
    stock, model = pair()
    assert_close(*(m(IDS, logits_to_keep=keep).logits for m in (model, stock)))


def test_embeddings_tuples_and_the_bare_decoder():
    stock, model = pair()
    embeds = stock.model.embed_tokens(IDS).detach()
    assert_close(*(m(inputs_embeds=embeds, use_cache=False, return_dict=False) for m in (model, stock)))
    assert_close(*(m.model(IDS, None, None, use_cache=False, return_dict=False) for m in (model, stock)))
    assert_close(*(m.model(IDS, labels=IDS, logits_to_keep=1).last_hidden_state for m in (model, stock)))


def test_wrapped_embeddings():
    stock, model = pair()
    inner = model.model.embed_tokens
    model.model.embed_tokens = torch.nn.Sequential(inner)
    model.model.embed_tokens.weight = inner.weight  # all that an adapter's wrapper shows
    assert_trains_alike(stock, model, input_ids=IDS, labels=IDS)


def test_a_saved_model_loads_as_a_stock_one(tmp_path_factory):
    stock, model = pair()
    folder = from_first_rank(lambda: tmp_path_factory.mktemp("model"))
    if RANK == 0:
        model.save_pretrained(folder)
    torch.distributed.barrier()
    assert_close(type(stock).from_pretrained(folder)(IDS, labels=IDS).logits, stock(IDS).logits)


def test_autocast():
    stock, model = pair()
    exact = stock(IDS).logits
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(m(IDS).logits - exact).norm() for m in (model, stock)]
    assert errors[0] <= 2 * errors[1]


def test_only_that_model_is_affected():
    model = build()
    sibling = type(model)(model.config)
    before = sibling(IDS).logits
    parallelize(model)
    if RANK == 0:  # alone, so any collective would hang
        assert torch.equal(sibling(IDS).logits, before)


def test_a_deep_copy_runs_on_its_own_weights():
    stock, model = pair()
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.norm.weight)
    assert_trains_alike(stock, twin, input_ids=IDS, labels=IDS)
    assert last_layout(twin) == Layout.zigzag(23)


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (SIZE,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def loss_curve(model, rows=slice(None)):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step in range(20):
        ids = tokens(2, 19, seed=step % 2)[rows]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@cache
def stock_curve(family):
    return loss_curve(build(family))


@needs_ranks(2)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, with_fsdp], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("family", FIVE)
def test_twenty_steps(family, wrap):
    got, expected = loss_curve(wrap(parallelize(build(family)))), stock_curve(family)
    assert expected[-1] < 0.7 * expected[0]
    assert_close(got, expected)


@needs_ranks(4)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, with_fsdp], ids=["ddp", "fsdp2"])
def test_twenty_steps_beside_data_parallelism(wrap):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
    model = parallelize(build("Qwen3"), mesh["sp"])
    assert_close(averaged(loss_curve(wrap(model), [mesh["dp"].get_local_rank()])), stock_curve("Qwen3"))


def test_fsdp2_gradients_with_checkpointing_and_packing():
    stock, model = pair("GptOss")
    model.gradient_checkpointing_enable()
    rows = (9, 14), (20, 3)
    positions = packed(*rows)
    with_fsdp(model)(IDS, labels=IDS.masked_fill(positions == 0, -100), position_ids=positions).loss.backward()
    for ids, lengths in zip(IDS, rows, strict=True):
        for document in ids[None].split(lengths, 1):  # in some versions the stock gpt-oss does not see packing
            stock(document, labels=document, num_items_in_batch=(positions > 0).sum()).loss.backward()
    assert_close(torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()]), gradients(stock))
