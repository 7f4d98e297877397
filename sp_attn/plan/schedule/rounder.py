"""The steps that take tensors to 8 bits and back.

K's mean is taken off when it is first rounded, and stays off: all scores of a row then move alike, which changes no
weight and no merge, and `restore_lse` makes up for it at the end. Only a softcap needs the scores as they were.
"""

from dataclasses import replace
from typing import NamedTuple

from sp_attn.plan.geometry.ranges import NOTHING
from sp_attn.plan.model import Piece, Plan, Wave
from sp_attn.plan.rounding import Rounding, Row
from sp_attn.plan.schedule.rounding_steps import PackRounded, Place, RestoreLse, RestoreOutput, UnpackRounded
from sp_attn.plan.schedule.steps import AsTensors, Buffer, Operands
from sp_attn.plan.schedule.writer import Writer


class Rounder:
    """For one pass. It remembers what it has made, since stages and waves share tensors."""

    def __init__(self, writer: Writer, rounding: Rounding, statistics: Buffer) -> None:
        self.rounding = rounding
        self.statistics = statistics
        self._writer = writer
        self._restored: set[Buffer] = set()
        self._for_kernel: dict[Buffer, Buffer] = {}

    def tensor(self, operand: str, rows: int, heads: int) -> Buffer:
        """Only a name and a shape, of a rounded tensor."""
        shape = self._writer.details.batch, rows, heads, self.rounding.row(operand).nbytes
        return self._writer.rounded_buffer(operand, shape)

    def pack(
        self, sources: Operands, pieces: tuple[Piece, ...], message: Buffer, place: Place, lse: Buffer | None = None
    ) -> None:
        rows = tuple(self._row(name, x in self._restored) for name, x in sources.items())
        self._writer.add(PackRounded(sources, pieces, message, rows, self.statistics, place, lse))

    def unpack(self, message: Buffer, pieces: tuple[Piece, ...], targets: Operands, place: Place) -> None:
        rows = tuple(self._row(name, is_restored=True) for name in targets)
        self._writer.add(UnpackRounded(message, pieces, targets, rows, self.statistics, place))
        self._restored.update(targets.values())

    def for_kernel(self, tensors: Operands, place: Place) -> Operands:
        """q alone, or k and v, as the kernel reads them."""
        new = {name: x for name, x in tensors.items() if not (x.is_rounded or x in self._for_kernel)}
        if self.rounding.kernel:
            made = self._rounded(new, place) if new else {}
        else:  # keys that have not travelled must lose their mean as the others have
            wanted = {name for name in new if self.rounding.rehearses_exchange or self._loses_mean(name)}
            pending = {name: x for name, x in new.items() if name in wanted and x not in self._restored}
            made = self.there_and_back(pending, place) if pending else {}
        self._for_kernel.update({tensors[name]: x for name, x in made.items()})
        return {name: self._for_kernel.get(x, x) for name, x in tensors.items()}

    def there_and_back(self, tensors: Operands, place: Place) -> Operands:
        """Tensors of equal rows and heads, as they would be after an exchange."""
        writer = self._writer
        message, pieces = self._whole_message(tensors, place)
        targets = {name: writer.allocate(writer.buffer(f"restored_{name}", x.shape)) for name, x in tensors.items()}
        self.unpack(message, pieces, targets, place)
        return targets

    def restore_output(self, out: Buffer, lse: Buffer, place: Place) -> None:
        if self.rounding.kernel and out.nbytes:
            self._writer.add(RestoreOutput(out, lse, self.statistics, place))

    def restore_lse(self, q: Buffer, lse: Buffer, place: Place) -> None:
        if self._loses_mean("k") and lse.nbytes:
            self._writer.add(RestoreLse(q, lse, self.statistics, place))

    def _loses_mean(self, operand: str) -> bool:
        return operand == "k" and not self.rounding.has_softcap

    def _row(self, operand: str, is_restored: bool) -> Row:
        row = self.rounding.row(operand)
        return replace(row, mean_at=None) if is_restored and self._loses_mean(operand) else row

    def _rounded(self, tensors: Operands, place: Place) -> Operands:
        message, _ = self._whole_message(tensors, place)
        targets = {name: self.tensor(name, *x.shape[1:3]) for name, x in tensors.items()}
        for target in targets.values():
            target.base = message
        self._writer.add(AsTensors(message, targets))
        return targets

    def _whole_message(self, tensors: Operands, place: Place) -> tuple[Buffer, tuple[Piece, ...]]:
        name, like = next(iter(tensors.items()))
        batch, rows, heads, _ = like.shape
        runs = (NOTHING, (0, heads)) if name in ("k", "v") else ((0, heads), NOTHING)
        pieces = (Piece(0, ((0, rows),), *runs),)
        size = batch * rows * heads * sum(self.rounding.row(name).nbytes for name in tensors)
        message = self._writer.rounded_buffer(f"{''.join(tensors)}_own", (size,))
        self.pack(tensors, pieces, message, place)
        return message, pieces


class Wire(NamedTuple):
    """Says to a transfer that its tensors travel in 8 bits, and where those at this end lie."""

    rounder: Rounder
    place: Place
    lse: Buffer | None = None  # of an output that still lacks V's scale and mean


def wire_at(rounder: Rounder | None, where: Plan | Wave, stage: int = 0) -> Wire | None:
    """For the caller's tensors, or for a wave's. None if they travel as they are."""
    if rounder is None or rounder.rounding.exchange is None:
        return None
    return Wire(rounder, callers_place(where) if isinstance(where, Plan) else place_of(where, stage))


def place_of(wave: Wave, stage: int = 0) -> Place:
    return Place(wave.queries, wave.stages[stage].keys, wave.heads[0], wave.kv_heads[0])


def callers_place(plan: Plan) -> Place:
    return Place(plan.problem.queries.held(plan.rank), plan.problem.keys.held(plan.rank))
