"""A torch.distributed world in one process, which can pose as any of its ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.replay.links import LINKS, Charge, PeerBytes, charge
from benchmarks.replay.meetings import replayed_meetings
from benchmarks.replay.wire import Wait, Wire
from sp_attn import Links

BACKEND = "replay"

# A warm call repeats its messages, and working out their cost again would count as its host time.
_remembered_charge = lru_cache(maxsize=4096)(charge)


@dataclass
class Traffic:
    """Totals over messages, counting bytes to and from other ranks only, and over the check's meetings."""

    messages: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    link_seconds: float = 0.0
    meetings: int = 0


class ReplayWork(dist.Work):
    """Keeps a message's tensors alive until it is waited for, as NCCL's work does.

    `record_stream` would instead delay their reuse by however far the host runs ahead.
    """

    def __init__(self, wait: Wait, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._wait = wait
        self._tensors = tensors

    def wait(self, timeout: object = None) -> bool:
        self._wait()
        self._tensors = ()
        return True


class ReplayWorld:
    """Set `rank` and `links` before making a group or a call. Groups belong to the rank that made them."""

    def __init__(self, size: int, wire: Wire) -> None:
        self.size = size
        self.wire = wire
        self.rank = 0
        self.links: Links = LINKS["nvlink"]
        self.sends_bare_fp8 = False  # its messages of bytes hold no scales
        self.traffic = Traffic()

    def send(self, cost: Charge, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> ReplayWork:
        """Start one message, which fills `outputs` with noise."""
        traffic = self.traffic
        traffic.messages += 1
        traffic.bytes_sent += cost.bytes_sent
        traffic.bytes_received += cost.bytes_received
        traffic.link_seconds += cost.seconds
        if self.sends_bare_fp8:
            outputs = [x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x for x in outputs]
        return ReplayWork(self.wire.transfer(cost, outputs), (*outputs, *inputs))

    def count_meeting(self) -> None:
        self.traffic.meetings += 1


@dataclass
class _Batch:
    """The sends and receives of one `batch_isend_irecv`."""

    traffic: list[PeerBytes] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)


class ReplayGroup(dist.ProcessGroup):
    def __init__(self, world: ReplayWorld, ranks: Sequence[int], name: str) -> None:
        super().__init__(ranks.index(world.rank), len(ranks))  # type: ignore[call-arg]
        self._world = world
        self._ranks = tuple(ranks)
        self._name = name
        self._batch: _Batch | None = None

    def rank(self) -> int:
        return self._ranks.index(self._world.rank)

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return BACKEND

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        options: object = None,
    ) -> ReplayWork:
        if not (output.is_contiguous() and input.is_contiguous()):
            raise ValueError("NCCL needs contiguous tensors for an all-to-all")
        world = self._world
        sent = (input.shape[0], input.nbytes, tuple(input_splits))
        received = (output.shape[0], output.nbytes, tuple(output_splits))
        return world.send(_all_to_all_charge(world.links, world.rank, self._ranks, sent, received), [output], [input])

    all_to_all_single: Any = alltoall_base  # its name from torch 2.13

    def allgather_into_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: object = None
    ) -> ReplayWork:
        return self._world.send(self._ring_charge(sum(tensor.nbytes for tensor in inputs)), outputs, inputs)

    def _allgather_base(self, output: Tensor, input: Tensor, options: Any = None) -> ReplayWork:
        return self.allgather_into_tensor_coalesced([output], [input])

    all_gather_single: Any = _allgather_base  # its name from torch 2.13

    def allreduce(self, tensors: Any, options: Any = None) -> ReplayWork:  # type: ignore[override]
        """The tensors keep this rank's values. A ring passes each rank's share round twice."""
        share = -(-sum(tensor.nbytes for tensor in tensors) // len(self._ranks))
        return self._world.send(self._ring_charge(2 * share), [], tensors)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        batch = self._batch_for(tensors)
        batch.inputs += tensors
        batch.traffic += [PeerBytes(self._ranks[peer], tensor.nbytes, 0) for tensor in tensors]

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        batch = self._batch_for(tensors)
        batch.outputs += tensors
        batch.traffic += [PeerBytes(self._ranks[peer], 0, tensor.nbytes) for tensor in tensors]

    def as_one_message(self, issue: Callable[[], object]) -> ReplayWork:
        """Send all that `issue` passes to `send` and `recv` as one message."""
        batch = self._batch = _Batch()
        try:
            issue()
        finally:
            self._batch = None
        return self._world.send(self._charge(batch.traffic), batch.outputs, batch.inputs)

    def _batch_for(self, tensors: Sequence[Tensor]) -> _Batch:
        if self._batch is None:
            raise NotImplementedError("replay takes sends and receives only through `dist.batch_isend_irecv(...)`")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("replay needs contiguous tensors to send and to receive into")
        return self._batch

    def _charge(self, traffic: Sequence[PeerBytes]) -> Charge:
        return _remembered_charge(self._world.links, self._world.rank, self._ranks, tuple(traffic))

    def _ring_charge(self, size: int) -> Charge:
        """Of bringing `size` bytes from each rank to all.

        NCCL's rings enter a node once per network card, so all ranks of a node share the remote bytes, and pass
        them on inside it.
        """
        node_size = self._world.links.ranks_per_node
        neighbours = [peer for peer in self._ranks if peer // node_size == self._world.rank // node_size]
        remote = [peer for peer in self._ranks if peer not in neighbours]
        share = size // len(neighbours)
        passed_on = size + share * len(remote)
        traffic = [PeerBytes(peer, share, share) for peer in remote]
        traffic += [PeerBytes(peer, passed_on, passed_on) for peer in neighbours]
        return self._charge(traffic)


_Dealt = tuple[int, int, tuple[int, ...]]  # a tensor's rows, its bytes, and the rows for each rank


@lru_cache(maxsize=4096)
def _all_to_all_charge(links: Links, rank: int, group: tuple[int, ...], sent: _Dealt, received: _Dealt) -> Charge:
    traffic = map(PeerBytes, group, _split_bytes(*sent, len(group)), _split_bytes(*received, len(group)))
    return charge(links, rank, group, list(traffic))


def _split_bytes(rows: int, size: int, splits: Sequence[int], ranks: int) -> list[int]:
    """No splits means equal ones."""
    splits = splits or [rows // ranks] * ranks
    if len(splits) != ranks or sum(splits) != rows:
        raise ValueError(f"the splits {list(splits)} do not deal {rows} rows among {ranks} ranks")
    row_bytes = size // rows if rows else 0
    return [count * row_bytes for count in splits]


def _batch_as_one_message(operations: list[dist.P2POp]) -> list[ReplayWork]:
    """A batch is one message under NCCL, but torch hands a Python group its operations one by one."""
    group: Any = operations[0].group
    return [group.as_one_message(partial(dist.distributed_c10d.batch_isend_irecv, operations))]


@contextmanager
def replay_world(size: int, wire: Wire, meeting_seconds: float = 0.0) -> Iterator[ReplayWorld]:
    """Make a replay group the default one, so that `dist.new_group` and rank lookups work as usual.

    Each meeting of sp_attn's check takes the host `meeting_seconds`.
    """
    world = ReplayWorld(size, wire)

    def make_group(options: Any, _backend_options: object) -> ReplayGroup:
        return ReplayGroup(world, options.global_ranks_in_group or range(size), options.group_id)

    dist.Backend.register_backend(BACKEND, make_group, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=size)
    try:
        with (
            patch.object(dist, "batch_isend_irecv", _batch_as_one_message),
            replayed_meetings(meeting_seconds, world.count_meeting),
        ):
            yield world
    finally:
        dist.destroy_process_group()


def first_middle_last(size: int) -> list[int]:
    return sorted({0, (size - 1) // 2, size - 1})
