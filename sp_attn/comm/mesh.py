"""A 2-D `DeviceMesh` as one group."""

import hashlib
from ast import literal_eval
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch.distributed as dist

from sp_attn.comm import registry

NAME_PREFIX = "<mesh>"


class Flattened:
    """Ranks that have no process group in common yet. Making one communicates, so that waits until data moves."""

    def __init__(self, ranks: tuple[int, ...], like: dist.ProcessGroup) -> None:
        assert dist.group.WORLD is not None
        self.ranks = ranks
        self.like = like  # it lends its backend and timeout
        self.world = dist.group.WORLD
        self.name = "sp_attn-mesh-" + hashlib.sha1(repr((ranks, dist.get_backend_config(like))).encode()).hexdigest()

    @cached_property
    def handle(self) -> dist.ProcessGroup:
        handle = registry.make_group(self.ranks, self.name, registry.store_of(self.world), self.like)
        registry.when_destroyed(self.world, partial(registry.destroy_group, handle))
        return handle


_FLATTENED: dict[tuple[tuple[int, ...], str], Flattened] = {}


@dataclass(frozen=True, eq=False)
class Mesh:
    """What a call needs of a 2-D `DeviceMesh`. Equal meshes are one object: get it from `mesh_of`."""

    members: dist.ProcessGroup | Flattened
    row: dist.ProcessGroup
    row_size: int
    row_is_in_order: bool  # PyTorch may sort the ranks of `row`, and so number them differently from the mesh
    rank: int
    size: int
    name: str


_MESHES: dict[tuple[tuple[int, ...], dist.ProcessGroup, int], Mesh] = {}


def mesh_of(ranks: tuple[int, ...], row: dist.ProcessGroup) -> Mesh:
    """`ranks` are global and in row order; `row` is the mesh's group for this rank's row."""
    key = ranks, row, dist.get_rank()
    if key not in _MESHES:
        name = NAME_PREFIX + repr((ranks, row.group_name))
        rank, row_size = ranks.index(dist.get_rank()), row.size()
        first = rank - rank % row_size
        in_order = tuple(dist.get_process_group_ranks(row)) == ranks[first : first + row_size]
        _MESHES[key] = Mesh(_members(ranks, row), row, row_size, in_order, rank, len(ranks), name)
        registry.when_destroyed(row, partial(_MESHES.pop, key))
    return _MESHES[key]


def mesh_named(name: str) -> Mesh:
    ranks, row_name = _parsed(name.removeprefix(NAME_PREFIX))
    return mesh_of(ranks, registry.find(row_name))


_parsed = lru_cache(maxsize=64)(literal_eval)


def _members(ranks: tuple[int, ...], row: dist.ProcessGroup) -> dist.ProcessGroup | Flattened:
    world, backends = dist.group.WORLD, dist.get_backend_config(row)
    assert world is not None
    if ranks == tuple(range(world.size())) and backends == dist.get_backend_config(world):
        return world
    key = ranks, backends
    if key not in _FLATTENED:
        _FLATTENED[key] = Flattened(ranks, row)
        registry.when_destroyed(world, partial(_FLATTENED.pop, key))
    return _FLATTENED[key]
