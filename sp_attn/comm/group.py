"""Process groups, looked up when they are used."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Self

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

GroupLike = dist.ProcessGroup | DeviceMesh | None


class Group(NamedTuple):
    handle: dist.ProcessGroup | None  # None: a process on its own
    rank: int
    size: int

    def global_ranks(self) -> list[int]:
        return [0] if self.handle is None else dist.get_process_group_ranks(self.handle)

    def timeout(self) -> timedelta:
        assert self.handle is not None
        for device in self.handle._device_types:  # PyTorch has no public way to read it
            options = getattr(self.handle._get_backend(device), "options", None)
            if options is not None:
                return options._timeout
        return dist.constants.default_pg_timeout


_ALONE = Group(None, 0, 1)
_OUTSIDE: Any = dist.GroupMember.NON_GROUP_MEMBER
_DEFAULT_NAME, _OUTSIDE_NAME, _NO_NAME = "<default>", "<not a member>", "<unnamed>"


@dataclass(frozen=True)
class GroupRef:
    """A user's `group` argument. Copies share it, since process groups cannot be copied."""

    group: GroupLike
    handle: dist.ProcessGroup | None = field(init=False, compare=False)  # None: the default group at the time of use
    name: str = field(init=False, compare=False)  # what a compiled graph holds in place of the group

    def __post_init__(self) -> None:
        handle = self.group
        if isinstance(handle, DeviceMesh):
            if handle.ndim != 1:
                raise ValueError(f"group is a {handle.ndim}-D DeviceMesh; pass one dimension, as in mesh['sp']")
            handle = _OUTSIDE if handle.get_coordinate() is None else handle.get_group()
        elif isinstance(handle, int) and handle == _OUTSIDE:
            handle = _OUTSIDE
        elif not (handle is None or isinstance(handle, dist.ProcessGroup)):
            raise TypeError(f"group must be a ProcessGroup, a 1-D DeviceMesh or None; got {handle!r}")
        vars(self).update(handle=handle, name=_name_of(handle))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce__(self) -> tuple:
        return GroupRef, (self.group,)

    def known_size(self) -> int | None:
        """The size if it is settled already, which lets a constructor report mistakes early."""
        if self.handle is None:
            return dist.get_world_size() if dist.is_initialized() else None
        return None if self.handle is _OUTSIDE else self.handle.size()

    def resolve(self) -> Group:
        handle = self.handle
        if handle is None:
            handle = dist.group.WORLD
            if handle is None:
                return _alone()
        elif handle is _OUTSIDE:
            raise ValueError("this rank is not a member of `group`; only its members may use it")
        return Group(handle, handle.rank(), handle.size())


def _name_of(handle: dist.ProcessGroup | None) -> str:
    if handle is None or handle is _OUTSIDE:
        return _DEFAULT_NAME if handle is None else _OUTSIDE_NAME
    with suppress(RuntimeError):  # a group that was built by hand may have none
        return handle.group_name or _NO_NAME
    return _NO_NAME


def group_named(name: Any) -> dist.ProcessGroup | None:
    """The inverse of `GroupRef.name`."""
    if name == _NO_NAME:
        raise ValueError("torch.compile needs a group made by dist.new_group or a DeviceMesh; this one has no name")
    if name in (_DEFAULT_NAME, _OUTSIDE_NAME):
        return None if name == _DEFAULT_NAME else _OUTSIDE
    return dist.distributed_c10d._resolve_process_group(name)  # PyTorch has no public lookup


def _alone() -> Group:
    world_size = os.environ.get("WORLD_SIZE", "")
    if world_size.isdigit() and int(world_size) > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {world_size}, but there is no process group, so each rank would attend to its own "
            "tokens only. Call torch.distributed.init_process_group() first."
        )
    return _ALONE
