"""`torch.compile(fullgraph=True)` of blocks that contain `SPAttention`."""

import copy
import pickle
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from sp_attn import Layout, RankMismatchError, SkipSoftmax, SPAttention, UnsupportedError
from sp_attn.runtime.program import Program
from tests.distributed.harness import (
    HEAD_DIM,
    ON_GPU,
    RANK,
    Case,
    assert_values,
    counting_inputs,
    forced_grain,
    needs_ranks,
)
from tests.distributed.wrapping import LENGTH, check_wrapped

DOCUMENTS = [0, 9, 40, LENGTH]
HOLES = (torch.arange(LENGTH) % 3 > 0).unsqueeze(0)
on_cpu = pytest.mark.skipif(ON_GPU, reason="tests tracing, which is the same on every device")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@contextmanager
def counted_forwards():
    """Unlike a `Mock`, it keeps no tensor alive."""
    calls, original = [], Program.forward

    def forward(*arguments):
        calls.append(None)
        return original(*arguments)

    with mock.patch.object(Program, "forward", forward):
        yield calls


def case(strategy, causal=True, layout=None, **fields):
    return Case(layout or Layout.zigzag(LENGTH), {"strategy": strategy, "causal": causal}, **fields)


CASES = {
    "ring_documents_sinks": lambda: case("ring", documents=DOCUMENTS, sinks=True),
    "waves_that_share_kv": lambda: case("ulysses", heads=(6, 2), grain=(1, True)),
    "gather_in_waves": lambda: case("gather", grain=(2, True)),
    "key_mask": lambda: case("ulysses", causal=False, key_mask=HOLES),
    "split_queries": lambda: case("ulysses", heads=(3, 1), batch=2, grain=(1, True)),
    "idle_rank": lambda: case("ulysses", heads=(1, 1), grain=(1, False)),
    "empty_rank": lambda: case("ring", layout=Layout.from_lengths([0, LENGTH])),
    "kv_layout": lambda: case("auto", kv_layout=Layout.replicated(11), causal=False, dims=(24, 16)),
    "joint": lambda: case("ring", layout=Layout.concat(Layout.replicated(5), Layout.zigzag(31))),
    "no_gradients": lambda: case("ring", backward=False),
}


@needs_ranks(2)
@pytest.mark.parametrize("name", list(CASES)[: 4 if ON_GPU else None])
def test_forward_and_backward(device, name):
    check_wrapped(CASES[name](), device, compiled)


@needs_ranks(4)
def test_hybrid(device):
    options = {"strategy": "hybrid", "ulysses_degree": 2, "causal": True}
    check_wrapped(Case(Layout.zigzag(LENGTH), options), device, compiled)


@needs_ranks(4)
@on_cpu
def test_a_mesh_dimension_and_a_layout_on_its_group(device):
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "sp"))["sp"]
    layout = Layout.zigzag(8, mesh.get_group())
    q, k, v = map(layout.shard, counting_inputs(8, device))
    attention = copy.deepcopy(SPAttention(mesh, causal=True))
    out = compiled(attention)(q, k, v + 100 * (RANK % 2), layout)
    assert_values(out, layout.positions()[:, None, None] / 2 + 100 * (RANK % 2))
    with pytest.raises(ValueError, match="same group"):
        compiled(attention)(q, k, v, Layout.zigzag(16))


@needs_ranks(2)
def test_checkpointing_inside_the_graph_recomputes_attention(device):
    def wrap(block):
        return compiled(lambda *inputs, **named: checkpoint(block, *inputs, use_reentrant=False, **named))

    with counted_forwards() as forwards:
        check_wrapped(case("ulysses"), device, wrap)
    assert len(forwards) == 2


@needs_ranks(2)
@on_cpu
def test_lengths_documents_and_tags_do_not_each_need_a_graph(device):
    counter = CompileCounterWithBackend("aot_eager")
    attention = pickle.loads(pickle.dumps(SPAttention(causal=True)))
    block = torch.compile(attention, backend=counter, dynamic=True)  # without fullgraph, a break would count too
    for step, boundaries in enumerate(([0, 9, 40], [0, 20, 21, 50], [0, 5, 30, 31, 70]), 2):
        layout, documents = Layout.balanced(boundaries), torch.tensor(boundaries)
        q, k, v = (layout.shard(x).requires_grad_() for x in counting_inputs(boundaries[-1], device))
        out = block(q, k, v, layout, cu_seqlens=documents, tag=("step", step))
        out.sum().backward()
        positions = layout.positions()
        index = torch.bucketize(positions, documents, right=True)
        starts, stops = documents[index - 1], documents[index]
        assert_values(out.detach(), ((starts + positions) / 2)[:, None, None])
        harmonic = torch.cat([torch.zeros(1), 1 / torch.arange(1.0, 71)]).double().cumsum(0)
        assert_values(v.grad, (harmonic[stops - starts] - harmonic[positions - starts])[:, None, None])
    assert counter.frame_count == 1


@needs_ranks(2)
@on_cpu
def test_a_timestep_opens_the_gate_without_a_graph_for_each(device):
    skip = SkipSoftmax(threshold=2.0, disabled_until_timestep=0.6)
    attention, layout = SPAttention(backend="reference", skip_softmax=skip), Layout.contiguous(600)
    q, k, v = map(layout.shard, torch.randn(3, 1, 600, 2, 16, generator=torch.Generator().manual_seed(0)))
    dense, skipped = (attention(q, k, v, layout, timestep=timestep) for timestep in (1.0, 0.0))
    counter = CompileCounterWithBackend("aot_eager")
    block = compiled(attention, counter)
    results = {timestep: block(q, k, v, layout, timestep=timestep) for timestep in (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)}
    assert not torch.equal(dense, skipped)
    for timestep, out in results.items():
        assert torch.equal(out, dense if timestep > 0.6 else skipped)
    assert counter.frame_count <= 3


@needs_ranks(2)
@on_cpu
def test_shard_positions_and_autocast_inside_the_graph(device):
    attention = SPAttention(causal=True)

    def block(q, k, v, layout):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(layout.shard(q), layout.shard(k), layout.shard(v), layout), layout.positions()

    for layout, held in ((Layout.zigzag(4), [[0, 3], [1, 2]]), (Layout.contiguous(4), [[0, 1], [2, 3]])):
        out, positions = compiled(block)(*counting_inputs(4, device), layout)
        assert out.dtype == torch.bfloat16 and positions.tolist() == held[RANK]
        assert_values(out, positions[:, None, None] / 2)


@needs_ranks(2)
@on_cpu
def test_errors_reach_every_rank(device):
    layout, block = Layout.contiguous(8), compiled(SPAttention(timeout=60))
    q, k, v = map(layout.shard, counting_inputs(8, device))
    with pytest.raises(RankMismatchError, match="tag: 5 on rank 0; 6 on rank 1"):
        block(q, k, v, layout, tag=5 + RANK)
    with pytest.raises(RankMismatchError if RANK else ValueError, match="q has 3 tokens"):
        block(q if RANK else q[:, :3], k, v, layout)
    with pytest.raises(UnsupportedError, match="needs a layout"):
        block(q, k, v)
    mixed = block if RANK else SPAttention(timeout=60)
    assert_values(mixed(q, k, v, layout, tag=("layer", 3)), 3.5)
    mixed(q, k, v.requires_grad_(), layout).sum().backward()
    assert_values(v.grad, 1.0)
    outs = [block(q, k, v, layout) for _ in range(2)]
    with pytest.raises(RankMismatchError, match="backward of"):
        outs[RANK].sum().backward()


@needs_ranks(2)
@on_cpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"tag": {"step": 1}}, "tag must be an int"), ({"gate": 1}, "be a Tensor"), ({"layout": 8}, "be a Layout")],
)
def test_what_a_graph_cannot_carry_is_refused(device, arguments, message):
    with pytest.raises(Exception, match=message):  # the compiler wraps the error in one of its own
        compiled(SPAttention())(*counting_inputs(8, device), **arguments)


@needs_ranks(2)
@on_cpu
@pytest.mark.parametrize("where", ["inside", "outside", "nowhere"])
def test_backpropagating_through_the_lse_raises(device, where):
    attention, layout = SPAttention(), Layout.contiguous(8)
    q, k, v = (layout.shard(x).requires_grad_() for x in counting_inputs(8, device))

    def block(q, k, v):
        out, lse = attention(q, k, v, layout, return_lse=True)
        return lse.sum() if where == "inside" else out.sum(), lse

    loss, lse = compiled(block)(q, k, v)
    with nullcontext() if where == "nowhere" else pytest.raises(UnsupportedError, match=r"lse\.detach"):
        (loss + lse.sum() if where == "outside" else loss).backward()
        assert_values(v.grad, 1.0)


@needs_ranks(2)
@on_cpu
def test_inductor_keeps_independent_calls_in_order_when_told_to(device):
    attention, layouts = SPAttention(), [Layout.from_lengths(lengths) for lengths in ([500, 4], [4, 400])]
    inputs = [list(map(layout.shard, counting_inputs(layout.seq_len, device))) for layout in layouts]

    def block():  # left to itself, Inductor orders these calls differently on the two ranks
        outs = [attention(*tensors, layout) for tensors, layout in zip(inputs, layouts, strict=True)]
        return [out.flatten(0, 2) @ weights for out in outs]

    weights = torch.eye(HEAD_DIM)[:, :4].contiguous()
    first, second = compiled(block, "inductor", options={"reorder_for_peak_memory": False})()
    assert_values(first, 251.5)
    assert_values(second, 201.5)


@needs_ranks(2)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"][: 2 if ON_GPU else 1])
def test_inductor(device, mode):
    built = []

    def wrap(block):
        if not built:
            # On the CPU, attention alone: the block's own operations would wait a minute for a C++ compiler.
            built.append(compiled(block if ON_GPU else block.attention, "inductor", mode=mode))
        return built[0]

    try:
        # Inductor's CUDA graphs warm up, record and replay in turn. Attention must run on the host each time.
        with forced_grain(1, True), counted_forwards() as forwards:
            for seed in range(3):
                torch.compiler.cudagraph_mark_step_begin()
                check_wrapped(case("ulysses"), device, wrap, seed)
        assert len(forwards) == 3
    finally:
        torch.compiler.reset()


@needs_ranks(2)
def test_inductor_keeps_the_calls_of_a_rank_that_holds_no_tokens(device):
    attention, layout = SPAttention(strategy="ulysses", timeout=120), Layout.from_lengths([8, 0])
    q, k, v = (layout.shard(x).requires_grad_() for x in counting_inputs(8, device))
    block = compiled(lambda q, k, v: attention(q, k, v, layout) * 2, "inductor")
    with counted_forwards() as forwards:
        with torch.no_grad():
            assert_values(block(q, k, v), 7.0)
        block(q, k, v).sum().backward()
    assert_values(v.grad, 2.0)
    assert len(forwards) == 2
