"""A late step of small appends to a `ShardedKVCache` costs about what an early one does, and is as exact."""

import cProfile
import gc
import pstats
import sys

import pytest
import torch

from sp_attn import Layout, ShardedKVCache, SPAttention
from tests.distributed.harness import ON_GPU, SIZE, needs_ranks
from tests.distributed.test_cache import Conversation

# Options, the layout of a step, whether it has a key mask, and the tokens that are cropped after it.
RUNS = {
    "auto": ({}, Layout.contiguous, False, 0),
    "ring, window, key mask, crop": ({"strategy": "ring", "window_size": (50, 0)}, Layout.zigzag, True, 1),
    "ulysses": ({"strategy": "ulysses"}, Layout.zigzag, False, 0),
}


@needs_ranks(2, 3)
@pytest.mark.parametrize("run", RUNS)
def test_many_small_appends_are_exact(device, run):
    options, make_layout, masked, cropped = RUNS[run]
    talk = Conversation(device, **options)
    for step in range(30):
        tokens = 2 * SIZE + step % 3
        talk.say(make_layout(tokens), torch.rand(2, tokens, generator=talk.generator) < 0.7 if masked else None)
        talk.crop(talk.cache.seq_len - cropped)
    talk.verify()


@needs_ranks(2)
@pytest.mark.skipif(ON_GPU, reason="counts the host's work, which is the same on every device")
@pytest.mark.parametrize(
    ("run", "last"), [*((run, 500) for run in RUNS), *(pytest.param(run, 2000, marks=pytest.mark.slow) for run in RUNS)]
)
def test_a_late_step_takes_the_calls_and_the_memory_of_an_early_one(device, run, last):
    options, make_layout, masked, cropped = RUNS[run]
    attention, cache, layout = SPAttention(causal=True, check=False, **options), ShardedKVCache(), make_layout(4)
    x = layout.shard(torch.ones(1, 4, 2, 8))
    key_mask = torch.ones(1, x.shape[1], dtype=torch.bool) if masked else None

    def steps(count):
        for _ in range(count):
            attention(x, x, x, layout, key_mask=key_mask, cache=cache)
            cache.crop(cache.seq_len - cropped)

    def calls_of_ten_steps():
        with cProfile.Profile() as profile:
            steps(10)
        return pstats.Stats(profile).total_calls

    def python_blocks():
        gc.collect()
        return sys.getallocatedblocks()

    steps(90)
    early_calls = calls_of_ten_steps()
    steps(100)  # so that the bounded caches of plans are full
    early_blocks = python_blocks()
    steps(last - 210)
    late_calls = calls_of_ten_steps()
    assert late_calls < 1.5 * early_calls
    assert python_blocks() - early_blocks < 40_000  # about 2 MB
