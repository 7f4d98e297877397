"""A torch.distributed world in one process, which can pose as any of its ranks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

from benchmarks.replay.links import LINKS, charge
from benchmarks.replay.wire import Wait, Wire
from sp_attn import Links

BACKEND = "replay"


@dataclass
class Traffic:
    """Totals over messages, counting bytes to and from other ranks only."""

    messages: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    link_seconds: float = 0.0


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
        self.traffic = Traffic()

    def send(
        self, traffic: Iterable[tuple[int, int, int]], outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> ReplayWork:
        """One message of (peer, bytes sent, bytes received)."""
        cost = charge(self.links, self.rank, traffic)
        self.traffic.messages += 1
        self.traffic.bytes_sent += cost.bytes_sent
        self.traffic.bytes_received += cost.bytes_received
        self.traffic.link_seconds += cost.seconds
        return ReplayWork(self.wire.transfer(cost.seconds, outputs), (*outputs, *inputs))

    def batch_isend_irecv(self, operations: Sequence[dist.P2POp]) -> list[ReplayWork]:
        """A batch is one message under NCCL, but torch hands a Python group its operations one by one."""
        sends = [operation for operation in operations if operation.op is dist.isend]
        receives = [operation for operation in operations if operation.op is not dist.isend]
        traffic = [(send.peer, send.tensor.nbytes, 0) for send in sends]
        traffic += [(receive.peer, 0, receive.tensor.nbytes) for receive in receives]
        return [self.send(traffic, [receive.tensor for receive in receives], [send.tensor for send in sends])]


class ReplayGroup(dist.ProcessGroup):
    def __init__(self, world: ReplayWorld, ranks: Sequence[int], name: str) -> None:
        super().__init__(ranks.index(world.rank), len(ranks))  # type: ignore[call-arg]
        self._world = world
        self._ranks = ranks
        self._name = name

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
        sent, received = self._split_bytes(input, input_splits), self._split_bytes(output, output_splits)
        return self._world.send(zip(self._ranks, sent, received, strict=True), [output], [input])

    all_to_all_single: Any = alltoall_base  # its name from torch 2.13

    def allgather_into_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: object = None
    ) -> ReplayWork:
        size = sum(tensor.nbytes for tensor in inputs)
        # NCCL gathers over rings that enter a node once per network card, so all ranks of a node share the
        # remote bytes, and pass them on inside it.
        node_size = self._world.links.ranks_per_node
        neighbours = [peer for peer in self._ranks if peer // node_size == self._world.rank // node_size]
        remote = [peer for peer in self._ranks if peer not in neighbours]
        share = size // len(neighbours)
        passed_on = size + share * len(remote)
        traffic = [(peer, share, share) for peer in remote]
        traffic += [(peer, passed_on, passed_on) for peer in neighbours]
        return self._world.send(traffic, outputs, inputs)

    def _split_bytes(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Splits count rows of the first dimension; none means equal ones."""
        rows, size = tensor.shape[0], len(self._ranks)
        splits = splits or [rows // size] * size
        if len(splits) != size or sum(splits) != rows:
            raise ValueError(f"the splits {list(splits)} do not deal {rows} rows among {size} ranks")
        if not tensor.is_contiguous():
            raise ValueError("NCCL needs contiguous tensors for an all-to-all")
        row_bytes = tensor.nbytes // rows if rows else 0
        return [count * row_bytes for count in splits]


@contextmanager
def replay_world(size: int, wire: Wire) -> Iterator[ReplayWorld]:
    """Make a replay group the default one, so that `dist.new_group` and rank lookups work as usual."""
    world = ReplayWorld(size, wire)

    def make_group(options: Any, _backend_options: object) -> ReplayGroup:
        return ReplayGroup(world, options.global_ranks_in_group or range(size), options.group_id)

    dist.Backend.register_backend(BACKEND, make_group, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=size)
    try:
        with patch.object(dist, "batch_isend_irecv", world.batch_isend_irecv):
            yield world
    finally:
        dist.destroy_process_group()


def first_middle_last(size: int) -> list[int]:
    return sorted({0, (size - 1) // 2, size - 1})
