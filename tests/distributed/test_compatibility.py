"""Every backend x strategy x feature gives the right result or an `UnsupportedError`; and skip-softmax, sharded."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from sp_attn import Layout, SkipSoftmax, SPAttention, UnsupportedError
from sp_attn.backends.select import BACKEND_NAMES
from tests import sparse_oracle
from tests.distributed.harness import (
    DTYPE,
    HEAD_DIM,
    ON_GPU,
    SIZE,
    Case,
    available_backends,
    check,
    every_strategy,
    needs_ranks,
)
from tests.distributed.test_cache import Conversation
from tests.distributed.test_video_sparse import SMALL, draw, results, whole

LENGTH = 40
HOLES = (torch.arange(LENGTH) % 3 > 0).unsqueeze(0)
FEATURES = {
    "dense": ({}, {"backward": False}),
    "backward": ({"causal": True}, {}),
    "deterministic": ({"deterministic": True}, {}),
    "window": ({"window_size": (7, 2)}, {}),
    "softcap": ({"softcap": 2.0}, {}),
    "key_mask": ({}, {"key_mask": HOLES}),
    "causal_key_mask": ({"causal": True}, {"key_mask": HOLES}),
    "documents": ({"causal": True}, {"documents": [0, 1, 1, 18, LENGTH]}),
    "sinks": ({}, {"sinks": True}),
    "value_dim": ({}, {"dims": (192, 128)}),
    "float32": ({}, {"dtype": torch.float32}),
    "skip_softmax": ({"skip_softmax": SkipSoftmax(threshold=1e-9)}, {"backward": False}),
    "skip_softmax_backward": ({"skip_softmax": SkipSoftmax(threshold=1e-9)}, {}),
}
SKIPPING_BACKENDS = [name for name in available_backends() if name in ("trtllm", "reference")]
# Triton's interpreter is slow, and has tests of its own.
every_backend = pytest.mark.parametrize("backend", ["auto", *(b for b in BACKEND_NAMES if ON_GPU or b != "triton")])


@needs_ranks(4)
@every_backend
@every_strategy
@pytest.mark.parametrize("feature", FEATURES)
def test_right_or_refused(device, backend, strategy, feature):
    options, fields = FEATURES[feature]
    try:
        check(Case(Layout.zigzag(LENGTH), {"backend": backend, **strategy, **options}, **fields), device)
    except UnsupportedError as refusal:
        assert "skip" in feature or backend not in ("auto", "reference"), "these two serve all the rest"
        can_skip = backend in SKIPPING_BACKENDS and strategy["strategy"] in ("auto", "ulysses")
        assert not (feature == "skip_softmax" and can_skip)
        assert "skip_softmax" in str(refusal) or "These would work: backend=" in str(refusal)


@needs_ranks(4)
@every_backend
@every_strategy
def test_video_sparse_is_right_or_refused(device, backend, strategy):
    layout, inputs = Layout.zigzag(SMALL.tokens), draw(SMALL, 2, 1)
    served = backend in ("auto", "triton", "reference") and strategy["strategy"] in ("auto", "ulysses")
    with nullcontext() if served else pytest.raises(UnsupportedError, match="video sparse attention"):
        got = whole(results(SPAttention(backend=backend, sparse=SMALL, **strategy), inputs, layout, device), layout)
        sparse_oracle.assert_raster_accurate(got, inputs, SMALL.grid, SMALL.tile, SMALL.topk, HEAD_DIM**-0.5)


@needs_ranks(4)
@every_backend
@every_strategy
def test_a_cache_is_right_or_refused(device, backend, strategy):
    served = backend in ("auto", *available_backends()) and backend != "cudnn"
    with nullcontext() if served else pytest.raises(UnsupportedError, match=r"would work: backend=|Use backend="):
        talk = Conversation(device, backend=backend, **strategy)
        for layout in (Layout.zigzag(LENGTH), Layout.contiguous(3), Layout.replicated(1)):
            talk.say(layout)
        talk.verify()


@pytest.mark.parametrize("backend", SKIPPING_BACKENDS)
@pytest.mark.parametrize("strategy", ["ulysses", "auto"])
@pytest.mark.parametrize(
    "skip",
    [SkipSoftmax(threshold=2.0), SkipSoftmax(target_sparsity=0.5, calibration=(1500.0, 0.0))],
    ids=["threshold", "sparsity"],
)
def test_sharded_skip_softmax_equals_one_device(device, backend, strategy, skip):
    alone = dist.new_subgroups(1)[0]
    layout = Layout.zigzag(601)
    inputs = torch.randn(3, 1, 601, 3, HEAD_DIM, generator=torch.Generator().manual_seed(0)).to(device, DTYPE)
    attention = SPAttention(strategy=strategy, backend=backend, skip_softmax=skip)
    shards = [layout.shard(x) for x in inputs]
    out = layout.gather(attention(*shards, layout)).float()
    whole = SPAttention(alone, backend=backend, skip_softmax=skip)(*inputs).float()
    dense = SPAttention(alone, backend=backend)(*inputs).float()
    assert attention.explain(*shards, layout).strategy == "ulysses"
    assert (whole - dense).abs().mean() > 0.02 * dense.abs().mean(), "nothing was skipped"
    torch.testing.assert_close(out, whole, rtol=torch.finfo(DTYPE).eps, atol=1e-6)


@needs_ranks(4, 6, 8)
def test_skip_softmax_is_refused_by_a_hybrid_only_if_it_has_a_ring(device):
    skip = SkipSoftmax(threshold=0.1)
    SPAttention(strategy="hybrid", ulysses_degree=SIZE, skip_softmax=skip)
    with pytest.raises(UnsupportedError, match="ring sequence parallelism"):
        SPAttention(strategy="hybrid", ulysses_degree=2, skip_softmax=skip)
