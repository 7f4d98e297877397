"""Scans and convolutions on any layout, against loops over the tokens in float64."""

import random
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sp_attn import Layout
from sp_attn.comm.group import GroupRef
from sp_attn.features.recurrent import DeltaRule, Mamba2, SplitSequence, convolve, scans
from sp_attn.layout import placement_in
from tests.distributed.harness import SIZE
from tests.random_cases import cuts, random_layout

BATCH, KEY_DIM, VALUE_DIM = 2, 3, 2
STEP_LIMIT = (0.1, 1.5)


def each_head(x, heads):
    return x.repeat_interleave(heads // x.shape[2], 2)


def delta_rule(q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=True):
    q, k = (each_head(functional.normalize(x, dim=3), v.shape[2]) for x in (q, k))
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
    outputs = []
    for t in range(v.shape[1]):
        state = state * g[:, t].exp().view(*state.shape[:2], -1, 1)
        surprise = v[:, t] - (k[:, t, :, :, None] * state).sum(2)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * surprise).unsqueeze(2)
        outputs.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(outputs, 1), state if output_final_state else None


def mamba2(x, dt, A, B, C, D, dt_bias, initial_states=None, return_final_states=False, **_):
    B, C = (each_head(each, x.shape[2]) for each in (B, C))
    steps = functional.softplus(dt + dt_bias).clamp(*STEP_LIMIT)[..., None, None]
    state = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_states is None else initial_states
    outputs = []
    for t in range(x.shape[1]):
        state = state * (steps[:, t] * A[:, None, None]).exp() + steps[:, t] * x[:, t, ..., None] * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(3) + D[:, None] * x[:, t])
    return (torch.stack(outputs, 1), state) if return_final_states else torch.stack(outputs, 1)


def draw(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=torch.float64).to(device).requires_grad_() for s in shapes]


class Layer:
    """Its leaves, and how to run it whole and split."""

    def __init__(self, kind, device, length, key_heads, heads):
        keys, values, gate = (key_heads, KEY_DIM), (heads, VALUE_DIM), (heads,)
        decay = (heads, KEY_DIM) if kind == "kda" else gate
        shapes = (keys, keys, values, gate) if kind == "mamba2" else (keys, keys, values, decay, gate)
        self.kind = kind
        self.inputs = draw(device, *((BATCH, length, *shape) for shape in shapes))
        self.weights = draw(device, gate, gate, gate) if kind == "mamba2" else []

    def tensors(self):
        if self.kind == "mamba2":
            return self.inputs
        *qkv, decay, beta = self.inputs
        return [*qkv, -functional.softplus(decay) / 8, beta.sigmoid()]  # slow to forget, so far tokens matter

    def recurrence(self):
        if self.kind != "mamba2":
            return DeltaRule(delta_rule, delta_rule, True)
        A, D, dt_bias = self.weights
        return Mamba2(mamba2, None, -A.exp() / 8, D, dt_bias, True, STEP_LIMIT, 4)

    def whole(self, start, stop):
        tensors = [x[:, start:stop] for x in self.tensors()]
        if self.kind != "mamba2":
            return delta_rule(*tensors)[0]
        (C, B, x, dt), (A, D, dt_bias) = tensors, self.weights
        return mamba2(x, dt, -A.exp() / 8, B, C, D, dt_bias)


def sequence_of(layout, device, documents=None):
    group = GroupRef(None).resolve()
    return SplitSequence(placement_in(layout, group, "layout"), group, device, documents)


def random_case(seed, device):
    rng = random.Random(seed)
    length = rng.choice([1, 2, *[rng.randint(5, 24)] * 5])
    documents = cuts(rng, length, 4) if seed % 2 else [0, length]
    layout = random_layout(rng, length, SIZE, documents if seed % 2 else None)
    return rng, layout, documents, sequence_of(layout, device, documents)


def assert_alike_with_gradients(layout, out, expected, leaves):
    out = layout.gather(out)
    got = torch.autograd.grad(out.square().sum() / SIZE, leaves, materialize_grads=True)
    got = torch.cat([x.flatten() for x in got])
    dist.all_reduce(got)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        got, torch.cat([x.flatten() for x in torch.autograd.grad(expected.square().sum(), leaves)])
    )


@pytest.mark.parametrize("kind", ["gated delta", "kda", "mamba2"])
@pytest.mark.parametrize("seed", range(12))
def test_both_methods_scan_each_document_alone(device, kind, seed):
    rng, layout, documents, sequence = random_case(seed, device)
    layer = Layer(kind, device, layout.seq_len, *rng.choice([(1, 1), (1, 4), (2, 6), (5, 5)]))
    passes_states = not (sequence.placement.replicated or sequence.is_whole_here)
    for method in (scans.by_heads, scans.by_passing_states if passes_states else scans.scan):

        def split(*shards, method=method):
            return method(layer.recurrence(), shards, sequence, None, False)[0]

        shards = [layout.shard(x) for x in layer.tensors()]
        out = checkpoint(split, *shards, use_reentrant=False) if seed % 3 == 0 else split(*shards)
        expected = torch.cat([layer.whole(start, stop) for start, stop in pairwise(documents) if start < stop], 1)
        assert_alike_with_gradients(layout, out, expected, layer.inputs + layer.weights)


@pytest.mark.parametrize("kind", ["gated delta", "kda", "mamba2"])
def test_a_kept_state_continues_under_either_method(device, kind):
    layer = Layer(kind, device, 30, 1, 2)
    calls = [
        (Layout.zigzag(9), scans.by_passing_states),
        (Layout.replicated(3), scans.by_heads),
        (Layout.from_lengths([0] * (SIZE - 1) + [8]), scans.by_passing_states),
        (Layout.contiguous(10), scans.by_heads),
    ]
    outputs, state, start = [], None, 0
    with torch.no_grad():
        for layout, method in calls:
            shards = [layout.shard(x[:, start : start + layout.seq_len]) for x in layer.tensors()]
            out, state = method(layer.recurrence(), shards, sequence_of(layout, device), state, True)
            outputs.append(layout.gather(out))
            start += layout.seq_len
    torch.testing.assert_close(torch.cat(outputs, 1), layer.whole(0, 30))


def by_shifts(x, weight):
    """Output t is the sum of weight[i] times input t - i."""
    return sum(w * functional.pad(x, (0, 0, shift, 0))[:, : x.shape[1]] for shift, w in enumerate(weight)).tanh()


@pytest.mark.parametrize("seed", range(20))
def test_a_convolution_crosses_shards_and_stops_at_documents(device, seed):
    rng, layout, documents, sequence = random_case(seed, device)
    reach = rng.choice([0, 1, 3, 3, 7])
    x, weight = draw(device, (BATCH, layout.seq_len, 3), (reach + 1, 3))
    out, _ = convolve(lambda tokens: by_shifts(tokens, weight), layout.shard(x), reach, sequence)
    expected = torch.cat([by_shifts(x[:, start:stop], weight) for start, stop in pairwise(documents)], 1)
    assert_alike_with_gradients(layout, out, expected, [x, weight])


def test_a_convolution_continues_from_its_last_inputs(device):
    x, weight = draw(device, (BATCH, 16, 3), (4, 3))
    outputs, last, start = [], None, 0
    for layout in (Layout.contiguous(2), Layout.replicated(1), Layout.zigzag(11), Layout.zigzag(2)):
        shard = layout.shard(x.detach()[:, start : start + layout.seq_len])
        out, last = convolve(
            lambda tokens: by_shifts(tokens, weight.detach()), shard, 3, sequence_of(layout, device), last
        )
        outputs.append(layout.gather(out))
        start += layout.seq_len
    torch.testing.assert_close(torch.cat(outputs, 1), by_shifts(x, weight))
