"""Random layouts x masks x strategies x head counts. Each number of ranks draws different cases."""

import os
import random

import pytest
import torch

from tests.distributed.harness import DTYPE, HEAD_DIM, ON_GPU, SIZE, STRATEGIES, Case, check
from tests.random_cases import HEAD_COUNTS, cuts, random_layout, random_window


def random_key_mask(rng, batch, heads, keys):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    shape = rng.choice([(batch, keys), (batch, keys), (batch, heads, keys)])
    mask = torch.rand(shape, generator=generator) < rng.choice([0.1, 0.6, 0.9])
    mask[0, ..., slice(*cuts(rng, keys, 3)[1:3])] = False  # a long hole, which may swallow a rank
    return mask


def random_case(rng):
    length = rng.choice([rng.randint(1, SIZE), rng.randint(1, 60), rng.randint(20, 60), rng.randint(100, 330)])
    documents = cuts(rng, length, rng.randint(1, 7)) if rng.random() < 0.35 else None
    layout = random_layout(rng, length, SIZE, documents)
    cross = documents is None and rng.random() < 0.3
    kv_layout = random_layout(rng, rng.randint(0, 2 * length), SIZE) if cross else None
    heads = rng.choice(HEAD_COUNTS if length < 100 else HEAD_COUNTS[:6])
    batch, masked = rng.randint(1, 2), rng.random() < 0.4
    options = {
        **rng.choice(STRATEGIES),
        "causal": rng.random() < 0.5,
        "window_size": random_window(rng, length),
        "softcap": rng.choice([0.0, 0.0, 0.0, 0.0, 2.0]),
    }
    return Case(
        layout,
        options,
        kv_layout,
        heads,
        dims=(24, 16) if not ON_GPU and rng.random() < 0.1 else (HEAD_DIM, HEAD_DIM),
        batch=batch,
        dtype=DTYPE if ON_GPU else rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
        documents=documents,
        key_mask=random_key_mask(rng, batch, heads[0], (kv_layout or layout).seq_len) if masked else None,
        sinks=rng.random() < 0.25,
        grain=rng.choice([None, (heads[0], True), (max(heads[0] // 3, 1), rng.random() < 0.5), (2, True, True)]),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SP_ATTN_RANDOM_CASES", 60))))
def test_random_case(device, seed):
    check(random_case(random.Random(f"{SIZE} ranks, case {seed}")), device, seed)
