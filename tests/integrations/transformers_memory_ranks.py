"""Memory per rank against the stock model's. Runs on every rank of a torchrun launch; `pytest -s` prints it."""

import torch

from sp_attn.bench.instruments import peak_bytes
from sp_attn.bench.timing import largest
from tests.distributed.harness import RANK, SIZE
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
