"""Building a `Mask`, and what is refused."""

import copy
import pickle
import tracemalloc

import pytest
import torch

from sp_attn import Layout, Mask, SkipSoftmax, SPAttention, UnsupportedError
from sp_attn.plan.geometry import balance

X = torch.zeros(1, 8, 1, 8)
ALL = torch.ones(8, 8, dtype=torch.bool)
MILLION = 2**20

REFUSALS = {
    "dtype bool": (ValueError, lambda: Mask.from_dense(ALL.float())),
    "all batch rows and heads": (ValueError, lambda: Mask.from_dense(ALL[None])),
    "must be a bool tensor": (TypeError, lambda: Mask.from_dense([[True]])),
    "must be a function": (TypeError, lambda: Mask.from_function(ALL, 8, 8)),
    "head": (UnsupportedError, lambda: Mask.from_function(lambda b, h, q, k: q >= k + h, 8, 8)),
    "batch": (UnsupportedError, lambda: Mask.from_function(lambda b, h, q, k: ALL[b, k], 8, 8)),
    "one bool tensor": (TypeError, lambda: Mask.from_function(lambda b, h, q, k: q - k, 8, 8)),
    "from_slices": (UnsupportedError, lambda: Mask.from_function(lambda b, h, q, k: q >= k, MILLION, MILLION)),
    "larger blocks": (UnsupportedError, lambda: Mask.block_causal(2**29, 2)),
    "block must be": (ValueError, lambda: Mask.block_causal(8, 0)),
    "causal": (ValueError, lambda: Mask.from_slices([((0, 8), (0, 8), "lower")], 8, 8)),
    r"slices\[0\]": (ValueError, lambda: Mask.from_slices([((0, 9), (0, 8), "full")], 8, 8)),
    "must be a Mask": (TypeError, lambda: SPAttention()(X, X, X, mask=ALL)),
    "Mask.from_function for": (TypeError, lambda: SPAttention()(X, X, X, mask=lambda b, h, q, k: q >= k)),
    "for the whole sequence": (ValueError, lambda: SPAttention()(X, X, X, mask=Mask.block_causal(9, 2))),
    "dropout_p": (ValueError, lambda: SPAttention(dropout_p=1.0)),
    "does not support dropout_p": (
        UnsupportedError,
        lambda: SPAttention(dropout_p=0.1, skip_softmax=SkipSoftmax(threshold=0.1))(X, X, X),
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    error, attempt = REFUSALS[message]
    with pytest.raises(error, match=message):
        attempt()


def test_a_few_rows_that_see_everything_are_dealt_to_all_ranks():
    tokens, ranks = 32_768, 8
    blocks = [((start, start + 32), (start, start + 32), "full") for start in range(0, tokens, 32)]
    mask = Mask.from_slices([*blocks, ((5000, 5016), (0, tokens), "full")], tokens, tokens)
    seen = torch.full((tokens,), 32)
    seen[5000:5016] = tokens
    placement = balance.balanced_by_work(balance.work_profile(mask._geometry), ranks)
    assert (
        max(sum(seen[start:stop].sum() for start, stop in runs) for runs in placement.owned) < 1.2 * seen.sum() / ranks
    )
    assert max(placement.local_lengths) < 1.05 * tokens / ranks


def test_a_mask_is_a_value():
    visible = torch.rand(8, 8, generator=torch.Generator().manual_seed(0)) < 0.5
    mask, before = Mask.from_dense(visible), visible.clone()
    visible[3] ^= True
    assert mask == Mask.from_dense(before) == copy.deepcopy(mask) == pickle.loads(pickle.dumps(mask))
    assert mask != Mask.from_dense(visible)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Mask.block_causal(MILLION, 4096, window=8, sink=4096),
        lambda: Mask.from_slices(
            [((x, MILLION), (x, x + 4096), "full") for x in range(0, MILLION, 4096)], *[MILLION] * 2
        ),
    ],
    ids=["causal blocks", "slices"],
)
def test_a_million_tokens_cost_memory_by_their_pieces(build):
    x = X[:, :1].expand(1, MILLION, 1, 8)
    SPAttention().explain(X, X, X)  # what it imports is not counted
    tracemalloc.start()
    mask = build()
    SPAttention().explain(x, x, x, Layout.balanced(mask), mask=mask)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * MILLION
