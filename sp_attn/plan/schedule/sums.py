"""The steps that add up results which come in parts. A lone part that covers everything is passed on untouched."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from sp_attn.plan.geometry.ranges import Range, span
from sp_attn.plan.schedule.steps import AddSinks, Buffer, Merge, Store
from sp_attn.plan.schedule.writer import Writer


class Attended(NamedTuple):
    """Attention of some rows over some keys."""

    out: Buffer
    lse: Buffer


class GradientSum:
    """The gradient of a tensor, summed in fp32."""

    def __init__(self, writer: Writer, of: Buffer) -> None:
        self._writer = writer
        self._of = of
        self._total: Buffer | None = None

    def add(self, rows: Range, part: Buffer, last: bool = False) -> None:
        """The `last` part needs no fp32 total: an addition in 16 bits rounds once, as `result` would."""
        if self._total is None and part.shape == self._of.shape:
            self._total = part
        else:
            total = self._total if last and self._total else self.running_total()
            self._writer.add(Store(part, total, rows, (0, total.shape[2]), add=True))

    def running_total(self) -> Buffer:
        """For adding to in place."""
        self._total = self._total_in(self._writer.sum_itemsize)
        return self._total

    def result(self) -> Buffer:
        return self._total_in(self._of.itemsize)

    def _total_in(self, itemsize: int) -> Buffer:
        if self._total is None:
            return self._writer.allocate(Buffer(f"d{self._of.name}", self._of.shape, itemsize), 0.0)
        return self._writer.cast(self._total, itemsize)


class SoftmaxSum:
    """Attention of `q` over keys that come in parts. `parts` are the rows that each of them will have.

    Passes over the fp32 total are a ring's largest cost beside attention. So parts are merged two at a time, and
    the first and last merges also convert from and to q's dtype.
    """

    def __init__(self, writer: Writer, q: Buffer, parts: Sequence[Range], has_sinks: bool) -> None:
        self._writer = writer
        _, self._rows, self._heads, _ = q.shape
        self._itemsize = writer.details.itemsize
        self._parts_to_come = len(parts) + has_sinks
        # Kernels round each part to q's dtype. With two parts, merging in that dtype rounds no more often.
        self._total_itemsize = self._itemsize if _most_in_a_row(parts) + has_sinks <= 2 else writer.sum_itemsize
        self._total: Attended | None = None
        self._waiting: tuple[Range, Attended] | None = None

    def add(self, rows: Range, part: Attended) -> None:
        self._parts_to_come -= 1
        last = not self._parts_to_come
        if self._total is None and span(rows) == self._rows:  # the first part can be the total
            self._total = part
            return
        if self._waiting and self._waiting[0] == rows:  # two parts of the same rows share one pass
            self._merge(rows, [self._waiting[1], part], last)
            return
        self._merge_waiting()
        total_is_wide = self._current().out.itemsize != part.out.itemsize
        if total_is_wide and not last:  # a pass over it is dear, so wait for a second part
            self._waiting = rows, part
        else:
            self._merge(rows, [part], last)

    def add_sinks(self, sinks: Buffer, heads: Range) -> None:
        """A sink is one more key, whose value is zero. It counts as a part, and comes last."""
        self._merge_waiting()
        total = self._current()
        self._writer.add(AddSinks(sinks, heads, total.out, total.lse))

    def result(self) -> Attended:
        total = self._current()
        return Attended(self._writer.cast(total.out, self._itemsize), total.lse)

    def _merge_waiting(self) -> None:
        if self._waiting:
            rows, part = self._waiting
            self._merge(rows, [part], last=False)

    def _merge(self, rows: Range, parts: list[Attended], last: bool) -> None:
        """Write one `Merge`. What is to decide is where its result goes."""
        out, lse = self._current()
        if span(rows) < self._rows:  # the other rows must stay, so it is merged in place
            out = out if last else self._writer.cast(out, self._total_itemsize)
            into = out
        elif last:
            into = parts[-1].out  # it has q's dtype, and on two streams it is the caller's
        elif out.itemsize != self._total_itemsize:  # the total is still the first part, in q's dtype
            into = self._writer.allocate(self._new_total())
        else:
            into = out
        part_outs = tuple(part.out for part in parts)
        part_lses = tuple(part.lse for part in parts)
        self._writer.add(Merge(out, lse, part_outs, part_lses, rows, into))
        self._total = Attended(into, lse)
        self._waiting = None

    def _current(self) -> Attended:
        if self._total is None:
            out = self._writer.allocate(self._new_total(), 0.0)
            lse = self._writer.allocate(self._writer.lse(self._rows, self._heads, "total_"), -math.inf)
            self._total = Attended(out, lse)
        return self._total

    def _new_total(self) -> Buffer:
        return self._writer.tensor("out", self._rows, self._heads, "total_", self._total_itemsize)


def _most_in_a_row(parts: Sequence[Range]) -> int:
    changes = sorted([(start, 1) for start, _ in parts] + [(stop, -1) for _, stop in parts])
    return max(accumulate([change for _, change in changes]), default=0)
