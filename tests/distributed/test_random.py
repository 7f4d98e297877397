"""Random layouts x masks x strategies x head counts. Each number of ranks draws different cases."""

import os
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from sp_attn import Layout, SPAttention
from tests import oracle
from tests.distributed.harness import DTYPE, HEAD_DIM, ON_GPU, SIZE, STRATEGIES, Case, check
from tests.random_cases import HEAD_COUNTS, cuts, random_flaw, random_layout, random_window, tile_edge

CASES = int(os.environ.get("SP_ATTN_RANDOM_CASES", 60))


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


@pytest.mark.parametrize("seed", range(CASES))
def test_random_case(device, seed):
    check(random_case(random.Random(f"{SIZE} ranks, case {seed}")), device, seed)


def random_extreme_case(rng):
    """Each rank's keys end at some remainder of a tile, and the scores are far from zero."""
    case = random_case(rng)
    lengths = [tile_edge(rng) if rank < 2 else rng.choice([0, 1, 64]) for rank in range(SIZE)]
    rng.shuffle(lengths)
    return replace(
        case,
        layout=Layout.from_lengths(lengths),
        options={**case.options, "softcap": 0.0},  # it would make all scores equal
        kv_layout=None,
        heads=rng.choice(HEAD_COUNTS[:5]),
        documents=case.documents and cuts(rng, sum(lengths), 3),
        key_mask=None if case.key_mask is None else random_key_mask(rng, case.batch, 1, sum(lengths)),
        sinks=False,  # one would take all the weight, or none
        score_level=rng.choice([-1000, -180, -95, 95, 180]),
    )


@pytest.mark.parametrize("seed", range(CASES // 5))
def test_random_extreme_case(device, seed):
    check(random_extreme_case(random.Random(f"{SIZE} ranks, extreme case {seed}")), device, seed)


@pytest.mark.parametrize("seed", range(CASES // 3))
def test_random_non_finite_case(device, seed):
    """A run of keys or values is spoilt. Rows that see it must show it, unless its scores are -inf."""
    rng = random.Random(f"{SIZE} ranks, non-finite case {seed}")
    length = rng.choice([SIZE, rng.randint(2, 40), tile_edge(rng)])
    layout = random_layout(rng, length, SIZE)
    options = {**rng.choice(STRATEGIES), "causal": rng.random() < 0.5, "window_size": random_window(rng, length)}
    tensor, number, run = random_flaw(rng, length, torch.finfo(DTYPE).min)
    vanishes = tensor == "k" and number < 0
    if vanishes and ON_GPU:  # FA3's limit
        run = slice(run.start, min(run.stop, run.start + 32))
    q, k, v = torch.randn(3, 2, length, 2, HEAD_DIM, generator=torch.Generator().manual_seed(seed)).to(DTYPE)
    q[..., 0], k[..., 0] = 32, 0  # scores take the sign of a spoilt key, and overflow with the lowest number
    spoilt = {"k": k.clone(), "v": v.clone()}
    spoilt[tensor][0, run, :, 0] = number
    out = SPAttention(**options)(*(layout.shard(x.to(device)) for x in (q, spoilt["k"], spoilt["v"])), layout)
    out, positions = out.cpu().double(), layout.positions()

    visible = oracle.visibility(length, length, options["causal"], options["window_size"]).repeat(2, 1, 1, 1)
    sees_it = visible[0, 0, positions, run].any(1)
    if vanishes:
        visible[0, :, :, run] = False
    exact = oracle.plain_attention(q.double(), k.double(), v.double(), visible)[0][:, positions]
    assert_close = partial(torch.testing.assert_close, rtol=0, atol=4 * oracle.epsilon(DTYPE))
    assert_close(out[1], exact[1])
    if vanishes:
        assert_close(out[0], exact[0])
    else:
        assert not out[0, sees_it, :, 0].isfinite().any()
    if tensor == "k":  # a value reaches hidden rows too, as 0 * NaN
        assert_close(out[0, ~sees_it], exact[0, ~sees_it])
