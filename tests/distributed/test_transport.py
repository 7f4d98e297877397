"""Which of torch.distributed's calls a route takes, and on which communicator."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from sp_attn import Layout, Links, SPAttention
from tests.distributed.harness import (
    ON_GPU,
    RANK,
    SIZE,
    Case,
    assert_values,
    check,
    counting_inputs,
    host_group,
    needs_ranks,
)
from tests.distributed.wrapping import LENGTH

pytestmark = needs_ranks(4, 8)
EVERYONE = tuple(range(SIZE))


@contextmanager
def recorded_transfers():
    """Yields a set of (call, the communicator's ranks), and the set of peers of point-to-point calls."""
    calls, peers = set(), set()
    all_to_all, batch = dist.all_to_all_single, dist.batch_isend_irecv

    def recorded_all_to_all(*arguments, group, **named):
        calls.add(("all-to-all", tuple(dist.get_process_group_ranks(group))))
        return all_to_all(*arguments, group=group, **named)

    def recorded_batch(operations):
        calls.add(("point-to-point", tuple(dist.get_process_group_ranks(operations[0].group))))
        peers.update(operation.peer for operation in operations)
        return batch(operations)

    with mock.patch.multiple(dist, all_to_all_single=recorded_all_to_all, batch_isend_irecv=recorded_batch):
        yield calls, peers


def run_of(length):
    first = RANK - RANK % length
    return tuple(range(first, first + length))


def test_a_window_talks_to_its_neighbours_alone(device):
    options = {"strategy": "ring", "causal": True, "window_size": (3, 0)}
    with recorded_transfers() as (calls, peers):
        check(Case(Layout.contiguous(LENGTH), options), device)
    assert calls == {("point-to-point", EVERYONE)}
    assert peers == {RANK - 1, RANK + 1} & set(EVERYONE)


def test_a_new_groups_first_transfer_may_leave_a_rank_out(device):
    group = dist.new_group()
    layout = Layout.from_lengths([LENGTH // 2] * 2 + [0] * (SIZE - 2), group)
    with recorded_transfers() as (_, peers):
        check(Case(layout, {"strategy": "ring"}, group=group, host_group=host_group()), device)
    assert peers == ({1 - RANK} if RANK < 2 else set())


@pytest.mark.parametrize("strategy", ["ulysses", "gather"])
def test_a_dense_route_is_one_all_to_all(device, strategy):
    with recorded_transfers() as (calls, _):
        check(Case(Layout.contiguous(LENGTH), {"strategy": strategy}), device)
    assert calls == {("all-to-all", EVERYONE)}


def test_a_team_that_is_a_node_has_its_own_communicator(device):
    node = SIZE // 2
    options = {"strategy": "hybrid", "ulysses_degree": node, "causal": True, "links": Links(ranks_per_node=node)}
    with recorded_transfers() as (calls, _):
        check(Case(Layout.zigzag(LENGTH), options), device)
    assert calls == {("all-to-all", run_of(node)), ("point-to-point", EVERYONE)}


@needs_ranks(8)
def test_teams_inside_a_node_share_its_communicator(device):
    options = {"strategy": "hybrid", "ulysses_degree": 2, "links": Links(ranks_per_node=4)}
    with recorded_transfers() as (calls, _):
        check(Case(Layout.contiguous(LENGTH), options), device)
    assert calls == {("point-to-point", run_of(4)), ("point-to-point", EVERYONE)}


def test_a_team_that_is_a_row_of_a_mesh_uses_the_rows_communicator(device):
    mesh = init_device_mesh(device.type, (SIZE // 2, 2))
    options = {"strategy": "hybrid", "ulysses_degree": 2}
    case = Case(Layout.contiguous(LENGTH, mesh), options, group=mesh, host_group=host_group())
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
        mock.patch.multiple(dist, get_world_size=lambda _=None: SIZE, get_rank=lambda _=None: RANK),  # for `check`
    ):
        check(case, device)
    assert {call.kwargs["group"] for call in all_to_all.call_args_list} == {mesh.get_group(1)}


@pytest.mark.skipif(ON_GPU, reason="a gloo group is the same on every device")
def test_a_group_that_was_built_by_hand_takes_all_to_alls(device):
    store = dist.PrefixStore("by hand", dist.group.WORLD.get_group_store())
    group = dist.ProcessGroup(store, RANK, SIZE)
    group._register_backend(device, dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, RANK, SIZE))
    layout = Layout.zigzag(LENGTH, group)
    attention = SPAttention(group, strategy="hybrid", ulysses_degree=2, causal=True, links=Links(ranks_per_node=2))
    out = attention(*map(layout.shard, counting_inputs(LENGTH, device)), layout)
    assert_values(out, layout.positions()[:, None, None] / 2)
