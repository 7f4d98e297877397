"""How bytes move between ranks. Nothing else in the package sends a tensor."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from sp_attn.comm import registry
from sp_attn.comm.group import Group
from sp_attn.comm.subgroups import node_of
from sp_attn.plan.model import Reach
from sp_attn.plan.schedule.steps import Sizes

_TAG = 0x5BA7  # keeps our point-to-point messages apart from the user's, where the backend has tags
_SENDS_TO_PEERS: WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, bool]] = WeakKeyDictionary()


class Exchange:
    """Moves the parts of a flat message to their peers, and theirs to here. All ranks start it, even with no parts.

    NCCL really sends the empty parts of an all-to-all, which connects all pairs and makes them wait for each other.
    So only a dense route is an all-to-all, and any other is a batch of point-to-point calls.
    """

    def __init__(self, to_peers: Sizes, from_peers: Sizes, reach: Reach, ranks_per_node: int) -> None:
        self._to_peers = tuple((peer, elements) for peer, elements in to_peers if elements)
        self._from_peers = tuple((peer, elements) for peer, elements in from_peers if elements)
        self._reach = reach
        self._ranks_per_node = ranks_per_node
        self._splits: dict[tuple[int, int], tuple[list[int], list[int]]] = {}

    def start(self, group: Group, message: Tensor, received: Tensor) -> list[dist.Work]:
        """The caller holds both tensors until it has waited for all works."""
        nearest = group if self._reach.ranks == group.size else self._smallest_group(group)
        first = group.rank - nearest.rank  # the rank of `group` that is rank 0 of `nearest`
        handle = nearest.handle
        assert handle is not None
        if (self._reach.dense and self._reach.ranks >= nearest.size) or not _sends_to_peers(handle, message.device):
            sent, arriving = self._splits.get((first, nearest.size)) or self._split(first, nearest.size)
            return [dist.all_to_all_single(received, message, arriving, sent, group=handle, async_op=True)]
        return self._point_to_point(handle, first, group.rank, message, received)

    def _smallest_group(self, group: Group) -> Group:
        """A communicator that spans nodes gets few channels to each peer, even to those inside the node."""
        for ranks in (group.row_size, self._ranks_per_node):
            if ranks and ranks % self._reach.ranks == 0 and registry.is_registered(group.owner()):
                return node_of(group, ranks)
        return group

    def _split(self, first: int, size: int) -> tuple[list[int], list[int]]:
        to_peers, from_peers = dict(self._to_peers), dict(self._from_peers)
        peers = range(first, first + size)
        splits = [to_peers.get(peer, 0) for peer in peers], [from_peers.get(peer, 0) for peer in peers]
        self._splits[first, size] = splits
        return splits

    def _point_to_point(
        self, handle: dist.ProcessGroup, first: int, rank: int, message: Tensor, received: Tensor
    ) -> list[dist.Work]:
        leaving = _parts(message, self._to_peers)
        arriving = _parts(received, self._from_peers)
        if rank in leaving:
            arriving.pop(rank).copy_(leaving.pop(rank))
        operations = [
            dist.P2POp(operation, part, group=handle, tag=_TAG, group_peer=peer - first)
            for operation, parts in ((dist.irecv, arriving), (dist.isend, leaving))
            for peer, part in parts.items()
        ]
        return dist.batch_isend_irecv(operations) if operations else []


def all_to_all(group: Group, message: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """A whole exchange among all ranks, with so many elements for each. Returns what arrived."""
    received = message.new_empty(sum(receive))
    exchange = Exchange(tuple(enumerate(send)), tuple(enumerate(receive)), Reach(group.size), group.size)
    for work in exchange.start(group, message, received):
        work.wait()
    return received


def _parts(message: Tensor, sizes: Sizes) -> dict[int, Tensor]:
    if not sizes:
        return {}
    if message.is_cuda:
        # PyTorch would withhold a point-to-point tensor's memory until the device has caught up with the host, so a
        # ring would hold all of its blocks at once. We wait before we free, so hide the allocator from it.
        message = torch.from_dlpack(to_dlpack(message))
    if len(sizes) == 1:
        return {sizes[0][0]: message}
    parts = message.split_with_sizes([elements for _, elements in sizes])
    return {peer: part for (peer, _), part in zip(sizes, parts, strict=True)}


def _sends_to_peers(handle: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether a group has point-to-point calls on this device. All of its ranks ask together the first time."""
    known = _SENDS_TO_PEERS.setdefault(handle, {})
    if device not in known:
        known[device] = registry.is_registered(handle) and (
            device.type == "cpu" or f"{device.type}:gloo" not in dist.get_backend_config(handle)
        )
        if known[device] and device.type != "cpu":
            # NCCL makes a communicator at its first use, which needs every rank, even those with nothing to send.
            dist.all_reduce(torch.zeros(1, device=device), group=handle)
    return known[device]
