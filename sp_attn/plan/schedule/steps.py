"""A schedule is a flat list of steps on named buffers and streams. These are the kinds of step, but for
those in `rounding_steps.py`.

Tensors are [batch, rows, heads, dim], an LSE is [batch, heads, rows], and a message is flat. Operands that travel
go by the names q, k, v, gate, out and lse; a gradient goes by its operand's name.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from sp_attn.plan.calls import Call
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges
from sp_attn.plan.model import Piece, Reach

MAIN, SIDE = 0, 1  # the caller's stream, and a second one


@dataclass(slots=True, eq=False)
class Buffer:
    """A tensor that exists while a schedule runs."""

    name: str
    shape: tuple[int, ...]
    itemsize: int  # the inputs', that of sums (4 or 8), or 1 for a mask and for rounded rows
    base: "Buffer | None" = None  # the buffer whose memory it views
    is_rounded: bool = False  # to 8 bits

    @property
    def memory(self) -> "Buffer":
        return self.base or self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


Operands = dict[str, Buffer]
Sizes = tuple[tuple[int, int], ...]  # (peer, elements), in order of peer


@dataclass(slots=True, eq=False)
class Step:
    """Each kind lists which of its fields hold the buffers that it reads, changes in place, and makes."""

    READS: ClassVar[tuple[str, ...]] = ()
    UPDATES: ClassVar[tuple[str, ...]] = ()
    MAKES: ClassVar[tuple[str, ...]] = ()

    stream: int = field(default=MAIN, kw_only=True)

    def reads(self) -> list[Buffer]:
        return self._buffers(self.READS)

    def updates(self) -> list[Buffer]:
        return self._buffers(self.UPDATES)

    def makes(self) -> list[Buffer]:
        return self._buffers(self.MAKES)

    def uses(self) -> list[Buffer]:
        """All that must exist before it."""
        return self._buffers(self.READS + self.UPDATES)

    def _buffers(self, fields: tuple[str, ...]) -> list[Buffer]:
        found: list[Buffer] = []
        for name in fields:
            value = getattr(self, name)
            if isinstance(value, Buffer):
                found.append(value)
            elif value:
                found += value.values() if isinstance(value, dict) else value
        return found

    def __str__(self) -> str:
        flow = " -> ".join(filter(None, [_names(self.reads()), _names(self.updates() + self.makes())]))
        return f"{type(self).__name__}({flow})"


def _names(buffers: Iterable[Buffer]) -> str:
    return ", ".join(buffer.name for buffer in buffers)


class Schedule(NamedTuple):
    """One pass of one rank."""

    steps: list[Step]
    inputs: Operands
    outputs: Operands
    kept: tuple[Buffer, ...] = ()  # the forward leaves these for the backward, which starts with them


# Memory


@dataclass(slots=True, eq=False)
class Allocate(Step):
    MAKES = ("target",)
    target: Buffer
    fill: float | None = None


@dataclass(slots=True, eq=False)
class Cast(Step):
    READS, MAKES = ("source",), ("target",)
    source: Buffer
    target: Buffer


@dataclass(slots=True, eq=False)
class Store(Step):
    """Write `source` into some rows and heads of `target`, or add it to them."""

    READS, UPDATES = ("source",), ("target",)
    source: Buffer
    target: Buffer
    rows: Range
    heads: Range
    add: bool


@dataclass(slots=True, eq=False)
class Free(Step):
    buffers: tuple[Buffer, ...]

    def __str__(self) -> str:
        return f"Free({_names(self.buffers)})"


# Views, which make a buffer in another's memory


@dataclass(slots=True, eq=False)
class Slice(Step):
    READS, MAKES = ("source",), ("target",)
    source: Buffer
    target: Buffer
    rows: Range
    heads: Range


@dataclass(slots=True, eq=False)
class AsRows(Step):
    """An LSE as a tensor with a dim of 1, so that it can travel as the others do."""

    READS, MAKES = ("source",), ("target",)
    source: Buffer
    target: Buffer


@dataclass(slots=True, eq=False)
class AsMessage(Step):
    """A tensor whose rows are in the order in which they leave, in place of a `Pack`."""

    READS, MAKES = ("source",), ("message",)
    source: Buffer
    message: Buffer


@dataclass(slots=True, eq=False)
class AsTensors(Step):
    """A message whose rows arrived in order, in place of an `Unpack`. Kernels read it through strides."""

    READS, MAKES = ("message",), ("targets",)
    message: Buffer
    targets: Operands


# Transfers


@dataclass(slots=True, eq=False)
class Pack(Step):
    READS, MAKES = ("sources",), ("message",)
    sources: Operands
    pieces: tuple[Piece, ...]
    message: Buffer


@dataclass(slots=True, eq=False)
class Unpack(Step):
    READS, UPDATES = ("message",), ("targets",)
    message: Buffer
    pieces: tuple[Piece, ...]
    targets: Operands
    added: tuple[str, ...] = ()  # the operands that are added to their targets; the others are written


@dataclass(slots=True, eq=False)
class Send(Step):
    """Start a transfer. Until its `Wait`, `message` must stay as it is and `received` is not to be touched."""

    READS, MAKES = ("message",), ("received",)
    message: Buffer
    received: Buffer
    operands: tuple[str, ...]
    to_peers: Sizes
    from_peers: Sizes
    reach: Reach

    def __str__(self) -> str:
        peers = [str(peer) for peer, _ in self.to_peers]
        listed = " ".join(peers if len(peers) <= 4 else [peers[0], "..", peers[-1]])
        return f"Send({self.message.name} -> {self.received.name}, to {listed or 'none'})"


@dataclass(slots=True, eq=False)
class Wait(Step):
    """Hold this stream until the transfer into `received` has ended. The host goes on."""

    READS, UPDATES = ("message",), ("received",)
    message: Buffer
    received: Buffer

    def __str__(self) -> str:
        return f"Wait({self.received.name})"


@dataclass(slots=True, eq=False)
class GatherMask(Step):
    """The key mask of the whole sequence, [batch, 1 or heads, keys], from every rank's."""

    READS, MAKES = ("source",), ("target",)
    source: Buffer
    target: Buffer
    placement: Placement


# Attention


@dataclass(slots=True, eq=False)
class SelectMask(Step):
    READS, MAKES = ("source",), ("target",)
    source: Buffer
    target: Buffer
    heads: Range
    keys: Ranges


class Whereabouts(NamedTuple):
    """Where a step's tensors lie in the whole attention. A mask's pattern and dropout go by that."""

    queries: Ranges
    keys: Ranges
    first_head: int


@dataclass(slots=True, eq=False)
class Attend(Step):
    """One kernel call, on the rows and keys that `call` names."""

    READS: ClassVar[tuple[str, ...]] = ("q", "k", "v", "key_mask", "pair_inputs")
    MAKES = ("out", "lse")
    call: Call
    q: Buffer
    k: Buffer
    v: Buffer
    key_mask: Buffer | None
    out: Buffer
    lse: Buffer
    beside_transfer: bool
    pair_inputs: Operands  # the pattern and dropout's seed, where they apply
    whereabouts: Whereabouts


@dataclass(slots=True, eq=False)
class AttendBackward(Step):
    READS, MAKES = ("dout", "q", "k", "v", "out", "lse", "key_mask", "pair_inputs"), ("dq", "dk", "dv")
    call: Call
    dout: Buffer
    q: Buffer
    k: Buffer
    v: Buffer
    out: Buffer
    lse: Buffer
    key_mask: Buffer | None
    dq: Buffer
    dk: Buffer
    dv: Buffer
    beside_transfer: bool
    pair_inputs: Operands
    whereabouts: Whereabouts


@dataclass(slots=True, eq=False)
class AttendSparse(Step):
    """Video sparse attention on whole heads. `fine` and `lse` are those of its fine branch."""

    READS, MAKES = ("operands",), ("out", "fine", "lse")
    operands: Operands
    out: Buffer
    fine: Buffer
    lse: Buffer


@dataclass(slots=True, eq=False)
class AttendSparseBackward(Step):
    READS, MAKES = ("dout", "operands", "fine", "lse"), ("gradients",)
    dout: Buffer
    operands: Operands
    fine: Buffer
    lse: Buffer
    gradients: Operands


@dataclass(slots=True, eq=False)
class Merge(Step):
    """Merge one or two parts with these rows of a total. The output goes to `into`, and the LSE to the total's."""

    READS, UPDATES = ("total_out", "part_outs", "part_lses"), ("into", "total_lse")
    total_out: Buffer
    total_lse: Buffer
    part_outs: tuple[Buffer, ...]
    part_lses: tuple[Buffer, ...]
    rows: Range
    into: Buffer


@dataclass(slots=True, eq=False)
class MergeRanks(Step):
    """Merge every rank's output and LSE for the same rows, which lie end to end in a message, and the sinks."""

    READS, MAKES = ("message", "sinks"), ("out", "lse")
    message: Buffer
    sinks: Buffer | None
    ranks: int
    out: Buffer
    lse: Buffer


@dataclass(slots=True, eq=False)
class AddSinks(Step):
    READS, UPDATES = ("sinks",), ("out", "lse")
    sinks: Buffer
    heads: Range
    out: Buffer
    lse: Buffer


@dataclass(slots=True, eq=False)
class SinksBackward(Step):
    READS, UPDATES = ("sinks", "dout", "out", "lse"), ("dsinks",)
    sinks: Buffer
    heads: Range
    dout: Buffer
    out: Buffer
    lse: Buffer
    dsinks: Buffer


@dataclass(slots=True, eq=False)
class MakeFinite(Step):
    """The LSE with 0 for rows that see nothing, as backward kernels want it."""

    READS, MAKES = ("source",), ("target",)
    source: Buffer
    target: Buffer


# Order between the two streams


@dataclass(slots=True, eq=False)
class CatchUp(Step):
    """In a draft: wait for all that the other stream has so far. It becomes a `Signal` and an `Await`."""


@dataclass(slots=True, eq=False)
class Pause(Step):
    """Hold this stream for a few microseconds, so that a kernel on the other takes its SMs first."""


@dataclass(slots=True, eq=False)
class Signal(Step):
    """Mark this point of the stream."""

    event: int

    def __str__(self) -> str:
        return f"Signal(event {self.event})"


@dataclass(slots=True, eq=False)
class Await(Step):
    """Hold this stream until the other has passed the event's `Signal`."""

    event: int
    closing: bool = False  # no work follows; it only makes the side stream's memory safe to reuse

    def __str__(self) -> str:
        return f"Await(event {self.event})"


@dataclass(slots=True, eq=False)
class HandOver(Step):
    """Tell the allocator that the caller's stream goes on using these buffers of the side stream after the call."""

    READS = ("buffers",)
    buffers: tuple[Buffer, ...]
