"""Node communicators in worlds of their own. `tests/distributed/test_groups.py` has the ordinary cases."""

from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.replay.wire import HostWire
from benchmarks.replay.world import replay_world
from sp_attn.comm.group import GroupRef
from sp_attn.comm.subgroups import node_of
from tests.comm.ranks import on_ranks


def test_each_posed_rank_gets_its_own_node_in_each_new_world():
    for _ in range(2):
        with replay_world(7, HostWire()) as world:
            for world.rank, expected in ((1, [0, 1, 2, 3]), (6, [4, 5, 6]), (2, [0, 1, 2, 3])):
                node = node_of(GroupRef(None).resolve(), 4)
                assert (node.global_ranks(), node.rank) == (expected, expected.index(world.rank))
                before, x = world.traffic.bytes_sent, torch.zeros(node.size, dtype=torch.uint8)
                dist.all_to_all_single(torch.empty_like(x), x, group=node.handle)
                assert world.traffic.bytes_sent - before == node.size - 1


def making_a_node_alone(rank):
    """Rank 2 takes no part. The second world is bound to its GPUs, where PyTorch would split its communicator."""
    sums = []
    for _ in range(2):
        if rank.number < 2:
            node = node_of(GroupRef(None).resolve(), 2)
            dist.all_reduce(ranks := torch.ones(1, device=rank.device), group=node.handle)
            sums.append(ranks.item())
        rank.sync()
        # Its name counts this process's groups, so the ranks would not meet if the node had been counted.
        later = dist.new_group([0, 1, 2], timedelta(seconds=30), "gloo", use_local_synchronization=True)
        dist.all_reduce(ranks := torch.ones(1), group=later)
        sums.append(ranks.item())
        rank.start_again(bound=True)
    return sums


def test_a_node_needs_only_its_ranks_and_leaves_later_names_alone_in_each_new_world():
    assert on_ranks(3, making_a_node_alone) == [[2, 3, 2, 3], [2, 3, 2, 3], [3, 3]]
