"""A 2-D mesh as the group, and the communicators that the package makes for itself."""

import copy
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sp_attn import Layout, RankMismatchError, SPAttention
from sp_attn.comm.group import GroupRef
from sp_attn.comm.subgroups import node_of
from tests.distributed.harness import RANK, SIZE, assert_values, counting_inputs, needs_ranks

pytestmark = needs_ranks(4)
MESHES = {"world": [[0, 1], [2, 3]], "columns": [[0, 2], [1, 3]], "unsorted": [[3, 1], [2, 0]], "part": [[1], [3]]}
every_mesh = pytest.mark.parametrize("rows", MESHES.values(), ids=MESHES)


def ranks_heard(group, device):
    """The global ranks of a group in its own order, as an all-to-all and a ring of sends deliver them."""
    mine = torch.full((group.size,), RANK, device=device)
    everyone, previous = torch.empty_like(mine), torch.empty_like(mine)
    dist.all_to_all_single(everyone, mine, group=group.handle)
    if group.size > 1:
        send = dist.P2POp(dist.isend, mine, group=group.handle, group_peer=(group.rank + 1) % group.size)
        receive = dist.P2POp(dist.irecv, previous, group=group.handle, group_peer=(group.rank - 1) % group.size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        assert previous[0] == everyone[group.rank - 1]
    return everyone.tolist()


@every_mesh
def test_a_mesh_is_one_group_in_row_order(device, rows):
    mesh, order = DeviceMesh(device.type, rows), [rank for row in rows for rank in row]
    attention, layout = SPAttention(mesh, causal=True), Layout.contiguous(2 * len(order), mesh)
    if RANK not in order:
        with pytest.raises(ValueError, match="not a member"):
            layout.positions()
        return
    inputs = [layout.shard(x) for x in counting_inputs(layout.seq_len, device)]
    positions = torch.arange(2) + 2 * order.index(RANK)
    assert layout.positions().tolist() == positions.tolist()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for module in (attention, copy.deepcopy(attention), pickle.loads(pickle.dumps(attention)), compiled):
        assert_values(module(*inputs, pickle.loads(pickle.dumps(layout))), positions[:, None, None] / 2)
    shard = torch.compile(lambda x: layout.shard(x), fullgraph=True, backend="eager")
    assert shard(torch.arange(layout.seq_len)[None]).tolist() == [positions.tolist()]
    assert_values(layout.gather(inputs[2]), torch.arange(layout.seq_len)[:, None, None])


def test_one_rank_alone_may_build_shard_and_explain_on_a_mesh(device):
    mesh = DeviceMesh(device.type, [[2, 3], [0, 1]])
    if RANK == 0:
        layout = Layout.contiguous(8, mesh)
        inputs = [layout.shard(x) for x in counting_inputs(8, device)]
        assert SPAttention(mesh, strategy="ring").explain(*inputs, layout).strategy == "ring"
        with pytest.raises(RankMismatchError, match=r"ranks 0, 1, 3 \(global ranks 2, 3, 1\) did not arrive"):
            SPAttention(mesh, timeout=0.2)(*inputs, layout)
    dist.barrier()


@every_mesh
def test_a_row_has_the_meshs_own_communicator(device, rows):
    mesh = DeviceMesh(device.type, rows)
    for row in rows:
        if RANK in row:
            group = GroupRef(mesh).resolve()
            node = node_of(group, group.row_size)
            assert ranks_heard(node, device) == row
            assert node.handle is mesh.get_group(1) or dist.get_process_group_ranks(mesh.get_group(1)) != row


def test_nodes_are_made_by_the_group_alone_and_leave_later_names_alone(device):
    dist.new_group([1])  # the ranks now belong to different numbers of groups
    parent = dist.new_group([1, 2, 3], timeout=timedelta(seconds=77))
    if RANK:
        group = GroupRef(parent).resolve()
        node = node_of(group, 2)
        assert group.row_size is None
        assert ranks_heard(node, device) == ([3] if RANK == 3 else [1, 2])
        assert node_of(group, 2).handle is node.handle
        assert (dist.get_backend(node.handle), node.timeout().seconds) == (dist.get_backend(parent), 77)
    names = [None] * SIZE
    dist.all_gather_object(names, dist.new_group().group_name)
    assert len(set(names)) == 1


def test_a_node_dies_with_its_parent(device):
    parent = dist.new_group()
    node = node_of(GroupRef(parent).resolve(), 2)
    assert ranks_heard(node, device) == [RANK // 2 * 2, RANK // 2 * 2 + 1]
    dist.barrier()
    dist.destroy_process_group(parent)
    with pytest.raises(ValueError, match=r"Invalid process group|not registered|not initialized"):
        dist.get_backend(node.handle)
