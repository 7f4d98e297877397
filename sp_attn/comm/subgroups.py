"""Communicators for parts of a group, made by its own ranks alone."""

from functools import partial

import torch.distributed as dist

from sp_attn.comm import registry
from sp_attn.comm.group import Group

# By the parent's members, and the first rank and the length of the run.
_RUNS: dict[tuple[object, int, int], dist.ProcessGroup] = {}


def node_of(group: Group, ranks_per_node: int) -> Group:
    """This rank's run of `ranks_per_node` consecutive ranks of `group`; the last run may be short.

    The first call for a run makes its communicator, so all ranks of the run must make that call together.
    """
    if ranks_per_node >= group.size:
        return group
    first = group.rank - group.rank % ranks_per_node
    size = min(ranks_per_node, group.size - first)
    if group.mesh is not None and ranks_per_node == group.mesh.row_size and group.mesh.row_is_in_order:
        return Group(group.mesh.row, group.rank - first, size)
    key = group.members, first, size
    if key not in _RUNS:
        ranks = group.global_ranks()[first : first + size]
        name = f"sp_attn-{group.name()}-ranks-{first}-to-{first + size - 1}"
        _RUNS[key] = registry.make_group(ranks, name, group.store(), group.template())
        registry.when_destroyed(group.owner(), partial(_destroy, key))
    return Group(_RUNS[key], group.rank - first, size)


def _destroy(key: tuple[object, int, int]) -> None:
    registry.destroy_group(_RUNS.pop(key))
