"""The kinds of step that only a call in 8 bits has. `plan/rounding.py` describes their buffers."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from sp_attn.plan.chunks import Chunk
from sp_attn.plan.geometry.blocks import Patterned
from sp_attn.plan.geometry.ranges import Ranges
from sp_attn.plan.model import Piece
from sp_attn.plan.rounding import Row
from sp_attn.plan.schedule.steps import Attend, Buffer, Operands, Step


class Place(NamedTuple):
    """Where some tensors lie in the whole attention. That says which statistics are theirs."""

    queries: Ranges
    keys: Ranges
    first_head: int = 0
    first_kv_head: int = 0


@dataclass(slots=True, eq=False)
class MarkCounted(Step):
    """Which of this rank's keys count in the statistics, [batch or 1, kv_heads or 1, keys]: those that are seen."""

    READS, MAKES = ("key_mask", "pattern"), ("target",)
    key_mask: Buffer | None
    pattern: Buffer | None
    rows: Ranges  # that count unless one of those two hides them
    patterned: Patterned | None  # with `outright`, the rows that some query sees whatever the pattern says
    outright: Ranges
    target: Buffer


@dataclass(slots=True, eq=False)
class Measure(Step):
    """The moments of this rank's chunks, [copies, chunks, batch, kv_heads, width], with a copy for each peer."""

    READS, MAKES = ("sources", "counted"), ("moments",)
    sources: Operands
    counted: Buffer | None
    chunks: tuple[Chunk, ...]
    copies: int
    moments: Buffer


@dataclass(slots=True, eq=False)
class Summarize(Step):
    READS, MAKES = ("moments",), ("statistics",)
    moments: Buffer
    documents: tuple[int, ...]  # of each chunk
    statistics: Buffer


@dataclass(slots=True, eq=False)
class PackRounded(Step):
    """A `Pack` that rounds to 8 bits. Given an output's `lse`, it does the work of `RestoreOutput` on the way."""

    READS, MAKES = ("sources", "lse", "statistics"), ("message",)
    sources: Operands
    pieces: tuple[Piece, ...]
    message: Buffer
    rows: tuple[Row, ...]  # of each source
    statistics: Buffer
    place: Place
    lse: Buffer | None


@dataclass(slots=True, eq=False)
class UnpackRounded(Step):
    """An `Unpack` that restores the inputs' dtype."""

    READS, UPDATES = ("message", "statistics"), ("targets",)
    message: Buffer
    pieces: tuple[Piece, ...]
    targets: Operands
    rows: tuple[Row, ...]
    statistics: Buffer
    place: Place


@dataclass(slots=True, eq=False)
class AttendRounded(Attend):
    """On rounded q, k and v. Its output lacks V's scale and mean."""

    READS: ClassVar[tuple[str, ...]] = (*Attend.READS, "statistics")
    statistics: Buffer
    first_kv_head: int


@dataclass(slots=True, eq=False)
class RestoreOutput(Step):
    """Apply V's scale, and add its mean to the rows that see a key: their weights sum to 1."""

    READS, UPDATES = ("lse", "statistics"), ("out",)
    out: Buffer
    lse: Buffer
    statistics: Buffer
    place: Place


@dataclass(slots=True, eq=False)
class RestoreLse(Step):
    """Add what all scores of a row have lacked, since K's mean was taken off."""

    READS, UPDATES = ("q", "statistics"), ("lse",)
    q: Buffer
    lse: Buffer
    statistics: Buffer
    place: Place
