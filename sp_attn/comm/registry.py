"""PyTorch's register of process groups. All use of its private parts is here."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_c10d: Any = dist.distributed_c10d


def find(name: str) -> dist.ProcessGroup:
    return _c10d._resolve_process_group(name)


def is_registered(handle: dist.ProcessGroup) -> bool:
    """A group that was built by hand is not. PyTorch then cannot look up its peers or its backend."""
    return handle in _c10d._world.pg_group_ranks


def timeout_of(handle: dist.ProcessGroup) -> timedelta:
    for device in handle._device_types:
        options = getattr(handle._get_backend(device), "options", None)
        if options is not None:
            return options._timeout
    return dist.constants.default_pg_timeout


def store_of(handle: dist.ProcessGroup) -> dist.Store:
    entry = _c10d._world.pg_map.get(handle)
    return handle.get_group_store() if entry is None else entry[1]


class _WatchedRanks(dict):
    """A dict that a weak reference can point to."""


def when_destroyed(handle: dist.ProcessGroup, action: Callable[[], object]) -> None:
    """Run `action` once `destroy_process_group` has ended this group, even if modules still hold it.

    PyTorch has no hook for this. But it drops the group's table of ranks then, and nothing else holds that.
    """
    tables = _c10d._world.pg_group_ranks
    if handle in tables and not isinstance(tables[handle], _WatchedRanks):
        tables[handle] = _WatchedRanks(tables[handle])
    # Not at exit: after a crash, shutting down would wait for ranks that are gone.
    weakref.finalize(tables.get(handle, handle), action).atexit = False


def before_each_shutdown(action: Callable[[], object]) -> None:
    """Run `action` whenever `destroy_process_group` is about to end a group. PyTorch has no hook for this either."""
    kind: Any = dist.ProcessGroup
    stock = kind.shutdown

    def shutdown(handle: dist.ProcessGroup) -> None:
        action()
        stock(handle)

    kind.shutdown = shutdown


def make_group(ranks: Sequence[int], name: str, store: dist.Store, like: dist.ProcessGroup) -> dist.ProcessGroup:
    """A group of these global ranks, in this order, with the backend and timeout of `like`. Only they call this.

    `new_group` cannot do it. It needs the whole world, or else names the group by a count that differs between ranks.
    """
    world = _c10d._get_default_group()
    # With a bound device PyTorch would split the world's communicator, which all ranks must join.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        handle, _ = _c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            list(ranks),
            dist.get_backend(like),
            store,
            name,
            timeout=timeout_of(like),
            device_id=like.bound_device_id,
            group_desc="sp_attn",
        )
    finally:
        world.bound_device_id = device
    _c10d._world.pg_group_ranks[handle] = {member: rank for rank, member in enumerate(ranks)}
    del _c10d._world.pg_names[handle]  # the length of this table goes into the names of the user's later groups
    return handle


def destroy_group(handle: dist.ProcessGroup) -> None:
    """For a group of `make_group`. The world may be half destroyed already."""
    handle.shutdown()
    world = _c10d._world
    for table in (world.pg_map, world.pg_group_ranks, world.pg_backend_config, world.pg_to_tag):
        table.pop(handle, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [other for other in tagged if other is not handle]
    _c10d._unregister_process_group(handle.group_name)
