"""Running one case on all ranks and comparing it with float64.

Checks come after a case's last collective, so a failure on one rank leaves the ranks in step.
"""

import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sp_attn import Layout, SPAttention
from sp_attn.backends.select import ALL_BACKENDS, installed
from sp_attn.call.admission import forget_calls
from sp_attn.plan import choose
from sp_attn.plan.model import Tactic
from sp_attn.support.devices import arch_of
from tests import oracle
from tests.random_cases import all_strategies

SIZE = int(os.environ.get("WORLD_SIZE", 1))
RANK = int(os.environ.get("RANK", 0))
ON_GPU = torch.cuda.is_available()
# Kernels are compiled per dtype and head dim, so most GPU cases share these.
DTYPE, HEAD_DIM = (torch.bfloat16, 128) if ON_GPU else (torch.float32, 16)

STRATEGIES = [
    {"strategy": strategy, "ulysses_degree": degree} if degree else {"strategy": strategy}
    for strategy, degree in all_strategies(SIZE)
]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda s: "".join(map(str, s.values())))


def needs_ranks(*sizes):
    return pytest.mark.skipif(SIZE not in sizes, reason=f"written for {sizes} ranks")


several_ranks = pytest.mark.skipif(SIZE == 1, reason="needs several ranks")


def available_backends():
    device = "cuda" if ON_GPU else "cpu"
    arch = arch_of(torch.device(device, 0))
    builds = [b for b in ALL_BACKENDS if device in b.capabilities.devices]
    builds = [b for b in builds if arch is None or arch in (b.capabilities.archs or [arch])]
    usable = (b for b in builds if not isinstance(installed(b), str))
    return [name for name in dict.fromkeys(b.name for b in usable) if ON_GPU or name != "triton"]


@dataclass
class Case:
    layout: Layout
    options: dict = field(default_factory=dict)
    kv_layout: Layout | None = None
    heads: tuple = (4, 2)
    dims: tuple = (HEAD_DIM, HEAD_DIM)
    batch: int = 1
    dtype: torch.dtype = DTYPE
    documents: list | None = None
    key_mask: torch.Tensor | None = None  # of the whole sequence; masked slots are filled with NaN
    mask: tuple | None = None  # a `Mask`, and what it should show, as bool [queries, keys]
    sinks: bool = False
    score_level: float = 0  # added to all scores
    backward: bool = True
    pass_layout: bool = True
    grain: tuple | None = None  # (heads per wave, split queries), in place of the cost model's choice
    prepare: object = None  # applied to each shard of q, k, v and dout
    group: object = None
    host_group: object = None  # the same ranks over gloo; needed with `group`


@contextmanager
def forced_grain(heads_per_wave, split_queries, taper=False):
    """The cost model pipelines only large calls; tests need it on small ones."""

    def tactics(load, strategy, _):
        return [Tactic(strategy, load.degree, heads_per_wave, split_queries, taper)]

    forget_calls()
    remembers_nothing = choose._remembered_best.__wrapped__
    with mock.patch.multiple(choose, _tactics=tactics, _remembered_best=remembers_nothing):
        yield
    forget_calls()


def check(case, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keys = case.kv_layout or case.layout

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(case.dtype)

    q, dout = (draw(case.batch, case.layout.seq_len, case.heads[0], dim) for dim in case.dims)
    k, v = (draw(case.batch, keys.seq_len, case.heads[1], dim) for dim in case.dims)
    if case.score_level:
        oracle.shift_scores(q, k, case.score_level)
    inputs = [q, k, v, *([draw(case.heads[0]).float()] if case.sinks else [])]
    positions = case.layout.positions()
    holders = _summed(torch.zeros(q.shape[1]).index_fill(0, positions, 1), case)
    # A replicated row's gradient is the sum over ranks: one rank gets all of it, but not always the same one.
    share = (holders[positions] == 1) | (positions % dist.get_world_size(case.group) == dist.get_rank(case.group))
    out, lse, gradients = _sharded(case, inputs, dout[:, positions] * share[:, None, None], device)
    whole_out = torch.zeros(dout.shape, dtype=torch.float64)
    whole_out[:, positions] = out.cpu().double() / holders[positions, None, None]
    got = [_summed(x.cpu().double(), case) for x in (whole_out, *gradients)]

    in_float64, softcap = ([x.double() for x in inputs], dout.double()), case.options.get("softcap", 0.0)
    exact_lse, exact = _single_device(case, *in_float64, partial(oracle.plain_attention, softcap=softcap))
    # SDPA has no softcap, so its error is that on the same inputs without one.
    uncapped = _single_device(case, *in_float64, oracle.plain_attention)[1] if softcap else exact
    _, fused = _single_device(case, [x.to(device) for x in inputs], dout.to(device), oracle.sdpa)
    assert out.dtype == case.dtype and out.is_contiguous()
    for index, name in enumerate(("out", "dq", "dk", "dv")[: len(got)]):
        sdpa_error, terms = fused[index].cpu() - uncapped[index], exact[0 if name in ("out", "dq") else 3]
        # The merge's weights reach dq through the output, and are multiplied there by the keys' common part.
        level = case.score_level and case.score_level * (k.float().square().mean().sqrt().item() if name == "dq" else 1)
        oracle.assert_as_accurate(name, got[index], exact[index], sdpa_error, case.dtype, terms, level)
    if case.sinks and case.backward:  # SDPA has none. It is a sum of terms that are each as accurate as `out`
        weights = (inputs[3].double()[:, None] - exact_lse).exp().mT.unsqueeze(3)
        spread = (weights * dout.double() * exact[0]).square().sum((0, 1, 3)).sqrt()
        assert ((got[4] - exact[4]).abs() <= 3 * oracle.epsilon(case.dtype) * spread).all(), "the sinks' gradient"
    assert lse.dtype == torch.float32
    slack = 1e-3 if case.dtype.itemsize == 2 else 1e-5
    slack += 4 * torch.finfo(torch.float32).eps * abs(case.score_level)
    torch.testing.assert_close(lse.cpu().double(), exact_lse[:, :, positions], rtol=0, atol=slack)


def _sharded(case, inputs, dout, device):
    keys, prepare = case.kv_layout or case.layout, case.prepare or (lambda x: x)
    leaves = [x.to(device, copy=True).requires_grad_(case.backward) for x in inputs]
    q, k, v = leaves[:3]
    if case.key_mask is not None:
        kept = case.key_mask.to(device).reshape(case.batch, -1, k.shape[1]) if k.shape[1] else None
        if kept is not None and kept.shape[1] > 1:  # a K/V head is free only if all its query heads drop the key
            kept = kept.unflatten(1, (case.heads[1], -1)).any(2)
        k, v = (x if kept is None else x.masked_fill(~kept.mT.unsqueeze(3), torch.nan) for x in (k, v))
    shards = [prepare(layout.shard(x)) for layout, x in ((case.layout, q), (keys, k), (keys, v))]
    before = [x.detach().clone() for x in shards]
    with forced_grain(*case.grain) if case.grain else nullcontext():
        out, lse = SPAttention(case.group, **case.options)(
            *shards,
            case.layout if case.pass_layout else None,
            kv_layout=case.kv_layout if case.pass_layout else None,
            key_mask=None if case.key_mask is None else keys.shard(case.key_mask.to(device), dim=-1),
            mask=case.mask and case.mask[0],
            cu_seqlens=case.documents,
            sinks=leaves[3] if case.sinks else None,
            return_lse=True,
        )
    gradients = torch.autograd.grad(out, leaves, prepare(dout.to(device))) if case.backward else ()
    torch.testing.assert_close(shards, before, rtol=0, atol=0, equal_nan=True, msg="an input was modified")
    return out.detach(), lse.detach(), gradients


def _single_device(case, inputs, dout, attention):
    leaves = [x.detach().requires_grad_() for x in inputs]
    q, k, v = leaves[:3]
    options = case.options
    window = options.get("window_size", (-1, -1))
    visible = oracle.visibility(q.shape[1], k.shape[1], options.get("causal"), window, case.documents)
    if case.mask:
        visible = visible & case.mask[1]
    if case.key_mask is not None:
        visible = visible & (case.key_mask[:, None] if case.key_mask.ndim == 2 else case.key_mask).unsqueeze(2)
    sinks = leaves[3] if case.sinks else None
    result = attention(q, k, v, visible.to(q.device), options.get("softmax_scale"), sinks=sinks)
    out, lse = result if isinstance(result, tuple) else (result, None)
    gradients = torch.autograd.grad(out, leaves, dout, allow_unused=True) if case.backward else ()
    return lse, [out.detach(), *gradients]


@cache
def host_group():
    """The tests' own sums go over gloo: NCCL is slow where ranks share a GPU."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=180))


def _summed(x, case):
    x = x.cpu().contiguous()
    dist.all_reduce(x, group=case.host_group or host_group())
    return x


def counting_inputs(length, device, heads=(4, 4), batch=1, keys=None):
    """q = 0 and v[j] = j, so that each output is the mean of the visible positions and the LSE their log count."""
    keys = length if keys is None else keys
    q = torch.zeros(batch, length, heads[0], HEAD_DIM, dtype=DTYPE, device=device)
    k = torch.ones(batch, keys, heads[1], HEAD_DIM, dtype=DTYPE, device=device)
    return q, k, k * torch.arange(keys, device=device)[:, None, None]


def assert_values(got, expected):
    """`expected` broadcasts to `got`; the slack is two roundings in the dtype."""
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(got.shape)
    slack = max(torch.finfo(got.dtype).eps, 1e-5)
    torch.testing.assert_close(got.cpu().double(), expected, rtol=slack, atol=1e-6)


@contextmanager
def counted_bytes():
    """Yields {"sent": ..., "received": ..., "calls": ...} for other ranks, as seen at torch.distributed."""
    totals = {"sent": 0, "received": 0, "calls": 0}
    all_to_all, batch = dist.all_to_all_single, dist.batch_isend_irecv

    def counted_all_to_all(output, message, receive_sizes, send_sizes, group, **rest):
        totals["calls"] += 1
        for name, sizes in (("sent", send_sizes), ("received", receive_sizes)):
            totals[name] += (sum(sizes) - sizes[group.rank()]) * message.element_size()
        return all_to_all(output, message, receive_sizes, send_sizes, group=group, **rest)

    def counted_batch(operations):
        totals["calls"] += 1
        for operation in operations:
            totals["sent" if operation.op is dist.isend else "received"] += operation.tensor.nbytes
        return batch(operations)

    with mock.patch.multiple(dist, all_to_all_single=counted_all_to_all, batch_isend_irecv=counted_batch):
        yield totals
