"""Node communicators in replay's one-process world. `tests/distributed/test_groups.py` has those of real ranks."""

import torch
import torch.distributed as dist

from benchmarks.replay.wire import HostWire
from benchmarks.replay.world import replay_world
from sp_attn.comm.group import GroupRef
from sp_attn.comm.subgroups import node_of


def test_each_posed_rank_gets_its_own_node_in_each_new_world():
    for _ in range(2):
        with replay_world(7, HostWire()) as world:
            for world.rank, expected in ((1, [0, 1, 2, 3]), (6, [4, 5, 6]), (2, [0, 1, 2, 3])):
                node = node_of(GroupRef(None).resolve(), 4)
                assert (node.global_ranks(), node.rank) == (expected, expected.index(world.rank))
                before, x = world.traffic.bytes_sent, torch.zeros(node.size, dtype=torch.uint8)
                dist.all_to_all_single(torch.empty_like(x), x, group=node.handle)
                assert world.traffic.bytes_sent - before == node.size - 1
