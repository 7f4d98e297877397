"""Process groups, looked up when they are used."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum
from typing import Any, NamedTuple, Self

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sp_attn.comm import registry
from sp_attn.comm.mesh import NAME_PREFIX, Flattened, Mesh, mesh_named, mesh_of


class Alone(Enum):
    """In place of a group, for work that a rank does by itself inside a larger job."""

    RANK = "<this rank alone>"


GroupLike = dist.ProcessGroup | DeviceMesh | Mesh | Alone | None


class Group(NamedTuple):
    """A group as one rank sees it. Only `handle` may communicate, so compare and hash groups by `members`."""

    members: dist.ProcessGroup | Flattened | None  # None: a process on its own
    rank: int
    size: int
    mesh: Mesh | None = None

    @property
    def handle(self) -> dist.ProcessGroup | None:
        """What collectives take. For a 2-D mesh the first use may make it, so read it only where all ranks do."""
        members = self.members
        return members.handle if isinstance(members, Flattened) else members

    @property
    def row_size(self) -> int | None:
        """The length of a row, if the caller gave a 2-D mesh."""
        return None if self.mesh is None else self.mesh.row_size

    def global_ranks(self) -> list[int]:
        if isinstance(self.members, Flattened):
            return list(self.members.ranks)
        return [0] if self.members is None else dist.get_process_group_ranks(self.members)

    def name(self) -> str:
        return self.members.name if isinstance(self.members, Flattened) else _name_of(self.members)

    def owner(self) -> dist.ProcessGroup:
        """The process group whose end is also this group's."""
        assert self.members is not None
        return self.members.world if isinstance(self.members, Flattened) else self.members

    def template(self) -> dist.ProcessGroup:
        """A process group with this group's backend and timeout."""
        assert self.members is not None
        return self.members.like if isinstance(self.members, Flattened) else self.members

    def store(self) -> dist.Store:
        store = registry.store_of(self.owner())
        return dist.PrefixStore(self.members.name, store) if isinstance(self.members, Flattened) else store

    def timeout(self) -> timedelta:
        return registry.timeout_of(self.template())


_ALONE = Group(None, 0, 1)
_OUTSIDE: Any = dist.GroupMember.NON_GROUP_MEMBER
_DEFAULT_NAME, _OUTSIDE_NAME, _NO_NAME = "<default>", "<not a member>", "<unnamed>"


@dataclass(frozen=True)
class GroupRef:
    """A user's `group` argument. Copies share it, since process groups cannot be copied."""

    group: GroupLike
    handle: dist.ProcessGroup | Mesh | Alone | None = field(init=False, compare=False)  # None: the default when used
    name: str = field(init=False, compare=False)  # what a compiled graph holds in place of the group

    def __post_init__(self) -> None:
        handle = self.group
        if isinstance(handle, DeviceMesh):
            handle = _handle_of(handle)
        elif isinstance(handle, int) and handle == _OUTSIDE:
            handle = _OUTSIDE
        elif not (handle is None or isinstance(handle, dist.ProcessGroup | Mesh | Alone)):
            raise TypeError(f"group must be a ProcessGroup, a 1-D or 2-D DeviceMesh, or None; got {handle!r}")
        vars(self).update(handle=handle, name=_name_of(handle))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce__(self) -> tuple:
        return GroupRef, (self.group,)

    def known_size(self) -> int | None:
        """The size if it is settled already, which lets a constructor report mistakes early."""
        if self.handle is None:
            return dist.get_world_size() if dist.is_initialized() else None
        return None if self.handle is _OUTSIDE else self.resolve().size

    def resolve(self) -> Group:
        handle = self.handle
        if handle is None:
            handle = dist.group.WORLD
            if handle is None:
                return _alone()
        elif handle is _OUTSIDE:
            raise ValueError("this rank is not a member of `group`; only its members may use it")
        elif isinstance(handle, Alone):
            return _ALONE
        elif isinstance(handle, Mesh):
            return Group(handle.members, handle.rank, handle.size, handle)
        return Group(handle, handle.rank(), handle.size())


def _handle_of(mesh: DeviceMesh) -> dist.ProcessGroup | Mesh:
    if mesh.ndim > 2:
        raise ValueError(
            f"group is a {mesh.ndim}-D DeviceMesh; pass one or two dimensions, as in mesh['sp'] or "
            "mesh['ring', 'ulysses']"
        )
    if mesh.get_coordinate() is None:
        return _OUTSIDE
    return mesh.get_group() if mesh.ndim == 1 else mesh_of(tuple(mesh.mesh.flatten().tolist()), mesh.get_group(1))


def _name_of(handle: dist.ProcessGroup | Mesh | Alone | None) -> str:
    if isinstance(handle, Alone):
        return handle.value
    if isinstance(handle, Mesh):
        return handle.name
    if handle is None or handle is _OUTSIDE:
        return _DEFAULT_NAME if handle is None else _OUTSIDE_NAME
    with suppress(RuntimeError):  # a group that was built by hand may have none
        return handle.group_name or _NO_NAME
    return _NO_NAME


def group_named(name: Any) -> dist.ProcessGroup | Mesh | Alone | None:
    """The inverse of `GroupRef.name`."""
    if name == Alone.RANK.value:
        return Alone.RANK
    if name == _NO_NAME:
        raise ValueError("torch.compile needs a group made by dist.new_group or a DeviceMesh; this one has no name")
    if name in (_DEFAULT_NAME, _OUTSIDE_NAME):
        return None if name == _DEFAULT_NAME else _OUTSIDE
    return mesh_named(name) if name.startswith(NAME_PREFIX) else registry.find(name)


def _alone() -> Group:
    world_size = os.environ.get("WORLD_SIZE", "")
    if world_size.isdigit() and int(world_size) > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {world_size}, but there is no process group, so each rank would attend to its own "
            "tokens only. Call torch.distributed.init_process_group() first."
        )
    return _ALONE
