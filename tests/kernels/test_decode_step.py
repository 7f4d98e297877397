"""A decode step's kernels against float64 attention. One process plays all ranks."""

from itertools import product

import pytest
import torch

from sp_attn.kernels.decode import FREED, SEQ_LEN, CacheBuffers, StepShape
from sp_attn.kernels.decode.plain import PlainStep
from sp_attn.plan.retention import Retention, Slots
from tests import oracle

pytest.importorskip("triton")
from sp_attn.kernels.decode.launch import TritonStep

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter does not round to bf16
NO_WINDOW = 2**30
BASE = StepShape(DEVICE, torch.float32, 1, 1, 2, 1, 16, 16, 0.25, 0.0, NO_WINDOW, 0, Retention(8), None)

# The number of ranks and of steps, whether there are sinks and a key mask, and what differs from `BASE`.
CASES = {
    "one token": (1, 3, False, {"dtype": HALF, "heads": 4, "kv_heads": 2}),
    "split keys": (1, 3, False, {"tokens": 32, "head_dim": 128, "value_dim": 128, "retention": Retention(96)}),
    "rolling": (2, 9, False, {"tokens": 5, "left": 6, "right": 2, "retention": Retention(9, 6, 3)}),
    "masks, odd dims": (3, 2, True, {"batch": 2, "tokens": 3, "head_dim": 24, "value_dim": 10, "softcap": 2.0}),
}


class Ranks:
    def __init__(self, kernels, shape, size):
        shapes = [shape._replace(slots=Slots.for_rank(shape.retention, rank, size)) for rank in range(size)]
        self.kernels, self.caches = list(map(kernels, shapes)), list(map(self.poisoned_cache, shapes))

    @staticmethod
    def poisoned_cache(shape):
        slots = shape.batch, shape.slots.total + 1
        k, v = (torch.full((*slots, shape.kv_heads, dim), torch.nan) for dim in (shape.head_dim, shape.value_dim))
        buffers = k.to(shape.dtype), v.to(shape.dtype), torch.ones(*slots, 1).bool(), torch.zeros(3).int()
        return CacheBuffers(*(x.to(DEVICE) for x in buffers))

    def step(self, *tensors):
        q, k, v, key_mask, sinks = (x if x is None else x.to(DEVICE) for x in tensors)
        messages = []
        for kernels, cache in zip(self.kernels, self.caches, strict=True):
            kernels.append(cache, k, v, key_mask)
            parts = kernels.attend(cache, q, cache.k.shape[1] - 1)
            messages.append(kernels.for_each_rank(parts))
        arrived = parts if len(messages) == 1 else torch.stack([message[-1] for message in messages])
        return self.kernels[-1].finish(arrived, sinks)


@pytest.mark.parametrize(("kernels", "case"), list(product([PlainStep, TritonStep], CASES)))
def test_steps_match_float64(kernels, case):
    size, steps, masked, changes = CASES[case]
    shape = BASE._replace(**changes)
    torch.manual_seed(0)
    total, ranks = steps * shape.tokens, Ranks(kernels, shape, size)
    sizes = (shape.heads, shape.head_dim), (shape.kv_heads, shape.head_dim), (shape.kv_heads, shape.value_dim)
    q, k, v = (torch.randn(shape.batch, heads, total, dim).to(shape.dtype).transpose(1, 2) for heads, dim in sizes)
    kept = torch.rand(shape.batch, total) < (0.6 if masked else 2)
    sinks = torch.randn(shape.heads) if masked else None
    poisoned = [x.masked_fill(~kept[:, :, None, None], torch.nan) for x in (k, v)]
    for stop in range(shape.tokens, total + 1, shape.tokens):
        new = slice(stop - shape.tokens, stop)
        out, lse = ranks.step(q[:, new], *(x[:, new] for x in poisoned), kept[:, new] if masked else None, sinks)

        seen = oracle.visibility(shape.tokens, stop, window=(shape.left, shape.right)) & kept[:, None, None, :stop]
        inputs = q[:, new], k[:, :stop], v[:, :stop]
        wide = *(x.double() for x in inputs), seen, shape.scale
        exact, exact_lse = oracle.plain_attention(*wide, shape.softcap, sinks)
        sdpa_error = oracle.sdpa(*inputs, seen, shape.scale, sinks) - oracle.plain_attention(*wide, 0.0, sinks)[0]
        oracle.assert_as_accurate(f"up to token {stop}", out, exact, sdpa_error, shape.dtype, exact)
        torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=0, atol=1e-3 if shape.dtype == HALF else 1e-5)
    freed = total - 9 if case == "rolling" else 0
    assert all(cache.counts[[SEQ_LEN, FREED]].tolist() == [total, freed] for cache in ranks.caches)


@pytest.mark.parametrize("kernels", [PlainStep, TritonStep])
@pytest.mark.parametrize("retention", [Retention(3), Retention(3, 1)], ids=["full", "freed"])
def test_a_step_that_does_not_fit_gives_nan_and_changes_nothing(kernels, retention):
    ranks = Ranks(kernels, BASE._replace(tokens=2, retention=retention), 2)
    q, k = torch.ones(1, 2, 2, 16), torch.ones(1, 2, 1, 16)
    assert torch.equal(ranks.step(q, k, k, None, None)[0].cpu(), q)
    before = [(cache.v[:, :-1].clone(), cache.counts[[SEQ_LEN, FREED]]) for cache in ranks.caches]
    assert ranks.step(q, 2 * k, 2 * k, None, None)[0].isnan().all()
    after = [(cache.v[:, :-1], cache.counts[[SEQ_LEN, FREED]]) for cache in ranks.caches]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
