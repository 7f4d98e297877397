"""generate() and the cache against the stock model. Runs on every rank of a torchrun launch."""

import copy

import pytest
import torch
from transformers import DynamicCache

from sp_attn import Quantization
from tests.distributed.harness import RANK, every_strategy
from tests.integrations.transformers_models import (
    FIVE,
    assert_close,
    assert_generates_alike,
    cache_of,
    device,  # noqa: F401
    left_padded,
    pair,
    passed,
    tokens,
)

BATCH = left_padded(17, 1, 9)


@pytest.mark.parametrize("chunk", [None, 5])
@pytest.mark.parametrize("family", FIVE)
def test_greedy_with_left_padding(family, chunk):
    assert_generates_alike(*pair(family), **BATCH, prefill_chunk_size=chunk)


@every_strategy
def test_chunks_under_every_strategy(strategy):
    assert_generates_alike(*pair("Gemma2", **strategy), **BATCH, prefill_chunk_size=7, max_new_tokens=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"input_ids": tokens(1, 1)},
        {"input_ids": tokens(2, 5), "prefill_chunk_size": 1},
        {**BATCH, "num_beams": 3, "num_return_sequences": 2},
        {**BATCH, "use_cache": False},
        {"input_ids": tokens(1, 4).repeat(1, 3), "prompt_lookup_num_tokens": 4},
        {"inputs_embeds": torch.randn(1, 9, 32, generator=torch.Generator().manual_seed(0))},
        {"input_ids": tokens(1, 9), "guidance_scale": 2.0, "negative_prompt_ids": tokens(1, 5, seed=1)},
    ],
    ids=["one token", "chunks of one", "beams", "no cache", "speculation", "embeddings", "guidance"],
)
def test_ways_to_generate(settings):
    assert_generates_alike(*pair(), **settings)


def test_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    assert_generates_alike(*pair(config={"rope_parameters": rope, "max_position_embeddings": 8}), **BATCH)


@pytest.mark.parametrize("own_seeds", [True, False])
def test_sampling_follows_the_first_rank(own_seeds):
    stock, model = pair()
    settings = {**BATCH, "do_sample": True, "max_new_tokens": 8, "eos_token_id": [5, 6, 7]}
    torch.manual_seed(0)
    expected, advanced = stock.generate(**settings), torch.get_rng_state()
    before = torch.manual_seed(RANK * own_seeds).get_state()
    assert torch.equal(model.generate(**settings), expected)
    assert torch.equal(torch.get_rng_state(), before if own_seeds and RANK else advanced)


def test_sampling_with_a_parallelized_assistant():
    def sampled(model, assistant, seed):
        torch.manual_seed(seed)
        return model.generate(tokens(1, 9), assistant_model=assistant, do_sample=True, max_new_tokens=4)

    (stock, model), (stock_assistant, assistant) = pair("Mistral"), pair("Mistral", config={"seed": 1})
    assert torch.equal(sampled(model, assistant, RANK), sampled(stock, stock_assistant, 0))


def test_a_passed_cache_fills_in_place_and_carries_a_second_turn():
    def two_turns(model):
        cache = DynamicCache()
        first = model.generate(tokens(1, 9), max_new_tokens=3, **passed(model, cache))
        ids = torch.cat([first, tokens(1, 6, seed=1)], 1)
        settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3}
        return model.generate(ids, **settings, **passed(model, cache)).tolist(), cache.get_seq_length()

    stock, model = pair()
    assert two_turns(model) == two_turns(stock)


@torch.no_grad()
def test_editing_a_returned_cache():
    def edited(model):
        original = cache_of(model(**BATCH))
        cache = copy.deepcopy(original)
        original.reset()
        cache.crop(-2)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 0, 1]))
        mask = torch.cat([BATCH["attention_mask"][[2, 0, 0], :-2], torch.ones(3, 4, dtype=torch.long)], 1)
        return model(tokens(3, 4), attention_mask=mask, **passed(model, cache)).logits

    stock, model = pair()
    assert_close(edited(model), edited(stock))


@torch.no_grad()
def test_generation_in_8_bits():
    """Rounding may change a token, so the stock model is asked about the tokens that ours chose."""
    stock, model = pair(strategy="ulysses", quantization=Quantization("int8", "int8"))
    got = model.eval().generate(tokens(2, 40), max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    expected = stock.eval()(got.sequences[:, :-1]).logits[:, -3:]
    assert 1e-3 < (torch.stack(got.logits, 1) - expected).abs().mean() / expected.abs().mean() < 0.08
