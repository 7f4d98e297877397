"""Memory per rank against the stock model's. Runs on every rank of a torchrun launch; `pytest -s` prints it."""

import copy

import pytest
import torch

from benchmarks.sweep import language_models
from sp_attn.bench.instruments import peak_bytes
from sp_attn.bench.timing import largest
from sp_attn.integrations.comparison import tensors_in
from sp_attn.integrations.transformers import parallelize
from tests.distributed.harness import RANK, SIZE
from tests.integrations import vision_models
from tests.integrations.transformers_models import cache_of, device, pair, tokens  # noqa: F401

CPU = torch.device("cpu")
IDS = tokens(1, 2048)


def models():
    stock, model = pair(config={"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 256, "head_dim": 16})
    stock.set_attn_implementation("sdpa")  # like ours, it stores no scores
    return stock, model


def share(name, stock_bytes, own_bytes):
    """The fullest rank's bytes, in Nths of the stock model's."""
    most = largest(own_bytes, CPU)
    if RANK == 0:
        print(f"\n{name}: stock {stock_bytes / 2**20:.2f} MiB, {SIZE} ranks {most / 2**20:.2f} MiB each")
    return most * SIZE / stock_bytes


def test_cache():
    stock, model = (
        cache_of(m.generate(IDS, max_new_tokens=8, prefill_chunk_size=1024, return_dict_in_generate=True))
        for m in models()
    )
    whole = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    own = sum(layer.nbytes for layer in model.layers)
    assert 1 <= share("cache", whole, own) <= 1.3  # a quarter is spare room for appending


def test_peak_of_a_training_step():
    peaks = [peak_bytes(lambda m=m: m(IDS, labels=IDS, use_cache=False).loss.backward(), CPU) for m in models()]
    assert 0.8 <= share("peak of forward and backward", *peaks) <= 1.3


WIDE = {"num_hidden_layers": 4, "intermediate_size": 256}


def hybrid():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return language_models.build("qwen3_5_text", **WIDE, **heads), {"input_ids": IDS}


def latent_attention():
    dense = {"first_k_dense_replace": 4, "kv_lora_rank": 16}
    return language_models.build("deepseek_v3", **WIDE, **dense), {"input_ids": IDS}


def vision_language():
    return vision_models.build("Qwen3VL", **WIDE), vision_models.prompts("Qwen3VL", (2,) * 257)  # 256 images


def held_by(stock_layer):
    """Keys, values or latents, and recurrent states, which releases keep in lists or dicts."""
    return sum(x.nbytes for x in tensors_in(vars(stock_layer)).values() if x.is_floating_point())


@pytest.mark.parametrize("kind", [hybrid, latent_attention, vision_language])
def test_other_families(kind):
    stock, inputs = kind()
    stock.set_attn_implementation("sdpa")
    models = stock, parallelize(copy.deepcopy(stock))

    def step(model):
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()

    peaks = [peak_bytes(lambda model=model: step(model), CPU) for model in models]
    whole, own = (cache_of(m.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)) for m in models)
    of_peak = share(f"{kind.__name__}: peak of forward and backward", *peaks)
    of_cache = share(f"{kind.__name__}: cache", sum(map(held_by, whole.layers)), sum(x.nbytes for x in own.layers))
    assert 0.8 <= of_peak <= 1.3
    assert 1 <= of_cache <= 1.35  # a quarter is spare room, and a few rows more
