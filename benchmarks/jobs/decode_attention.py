"""One layer's attention in a decode step, with 32/8 heads of dim 128."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch

from benchmarks.jobs.contest import ONE_GPU, OURS, Contender, Stage, group_of_one
from benchmarks.replay.kernels import fa3_decode
from benchmarks.replay.timing import graph_capturer
from sp_attn import Layout, ShardedKVCache, SPAttention
from sp_attn.bench.instruments import Call

_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_LAYERS = 3  # each with a cache of its own, so that none is found in the GPU's L2 cache
_SPARE_TOKENS = 8192  # for the steps that are timed
_STEPS_OF_A_CAPTURE = 2
_TINY_TOKENS = 64


def one_layer(tokens: int, stage: Stage) -> Iterator[Contender]:
    """One GPU is the faster of sp_attn on one rank and FlashAttention-3, which appends nothing."""
    tokens, layers = tokens if stage.on_gpu else _TINY_TOKENS, stage.layers or _LAYERS
    capture = graph_capturer() if stage.on_gpu else None
    builders: list[tuple[str, Callable[[Stage, int, int], Call]]] = [
        (OURS, partial(_our_step, None)),
        (ONE_GPU, partial(_our_step, group_of_one())),
        *([(ONE_GPU, _fa3_step)] if stage.on_gpu else []),
    ]
    for name, build in builders:
        yield Contender("eager", name, build(stage, tokens, layers), layers)
        if capture:  # on other caches, since eager calls wait for the device once their cache has been captured
            step = build(stage, tokens, layers)
            yield Contender("CUDA graphs", name, partial(_replay, capture(step), step, count(1)), layers)


def _replay(graph: Call, _captured: Call, replays: Iterator[int]) -> None:
    """A graph does not keep alive the tensors that it reads, and does no work on a full cache."""
    if next(replays) > _SPARE_TOKENS - _STEPS_OF_A_CAPTURE:
        raise RuntimeError("the caches are full; pass fewer --rounds")
    graph()


def _our_step(group: Any, stage: Stage, tokens: int, layers: int) -> Call:
    prompt, one = Layout.zigzag(tokens, group), Layout.replicated(1, group)
    caches = [ShardedKVCache(group, capacity=tokens + _SPARE_TOKENS) for _ in range(layers)]
    fill = SPAttention(group, causal=True, window_size=(1, 0))  # a narrow window makes the prefill quick
    for cache in caches:
        x = stage.randn(1, len(prompt.positions()), _KV_HEADS, _HEAD_DIM)
        fill(x, x, x.flip(1), prompt, cache=cache)
    attention = SPAttention(group, causal=True)
    q, k, v = (stage.randn(1, 1, heads, _HEAD_DIM) for heads in (_HEADS, _KV_HEADS, _KV_HEADS))

    def step() -> list[torch.Tensor]:
        return [attention(q, k, v, one, cache=cache) for cache in caches]

    return step


def _fa3_step(stage: Stage, tokens: int, layers: int) -> Call:
    q = stage.randn(1, 1, _HEADS, _HEAD_DIM)
    caches = [stage.randn(2, 1, tokens, _KV_HEADS, _HEAD_DIM).unbind() for _ in range(layers)]

    def step() -> list[torch.Tensor]:
        return [fa3_decode(q, k, v) for k, v in caches]

    return step
