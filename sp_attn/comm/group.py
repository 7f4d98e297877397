"""Process groups, looked up when they are used."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Self

import torch.distributed as dist
from torch import Tensor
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


@dataclass(frozen=True)
class GroupRef:
    """A user's `group` argument. Copies share it, since process groups cannot be copied."""

    group: GroupLike

    def __post_init__(self) -> None:
        group = self.group
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group is a {group.ndim}-D DeviceMesh; pass one dimension, as in mesh['sp']")
        elif not (group is None or isinstance(group, dist.ProcessGroup) or _is_non_member(group)):
            raise TypeError(f"group must be a ProcessGroup, a 1-D DeviceMesh or None; got {group!r}")

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def known_size(self) -> int | None:
        """The size if it is settled already, which lets a constructor report mistakes early."""
        if self.group is None:
            return dist.get_world_size() if dist.is_initialized() else None
        return self.resolve().size if self._is_member() else None

    def resolve(self) -> Group:
        handle = self.group
        if handle is None:
            handle = dist.group.WORLD
            if handle is None:
                return _alone()
        elif not self._is_member():
            raise ValueError("this rank is not a member of `group`; only its members may use it")
        elif isinstance(handle, DeviceMesh):
            handle = handle.get_group()
        return Group(handle, handle.rank(), handle.size())

    def _is_member(self) -> bool:
        if isinstance(self.group, DeviceMesh):
            return self.group.get_coordinate() is not None
        return not _is_non_member(self.group)


def _is_non_member(group: object) -> bool:
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def _alone() -> Group:
    world_size = os.environ.get("WORLD_SIZE", "")
    if world_size.isdigit() and int(world_size) > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {world_size}, but there is no process group, so each rank would attend to its own "
            "tokens only. Call torch.distributed.init_process_group() first."
        )
    return _ALONE


class Transfer:
    """An all-to-all of flat buffers, in flight on the group's own stream. It is the only collective we use."""

    def __init__(self, group: Group | None, message: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> None:
        """With no group, nothing leaves this rank and the message is its own reply."""
        self._work = None
        self._buffers = [message]  # both must live until the transfer ends
        if group is not None:
            self._buffers.append(message.new_empty(sum(receive_sizes)))
            self._work = dist.all_to_all_single(
                self._buffers[-1], message, receive_sizes, send_sizes, group=group.handle, async_op=True
            )

    def wait(self) -> Tensor:
        """Make the current stream wait, and hand over what arrived."""
        if self._work is not None:
            self._work.wait()
        received = self._buffers[-1]
        self._work, self._buffers = None, []
        return received
