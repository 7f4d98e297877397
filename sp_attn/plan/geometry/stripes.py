"""Any mask as stripes: runs of queries over which the ends of each run of visible keys move in straight lines.

A list of stripes is in order of rows, and leaves out rows that see nothing. Its size follows the mask's outline, not
its area.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from sp_attn.plan.geometry.ranges import Range
from sp_attn.support.limits import Limit


class Edge(NamedTuple):
    """One end of a run of keys. It stands still (slope 0), or advances by one key per row (slope 1)."""

    offset: int
    slope: int = 0

    def at(self, row: int) -> int:
        return self.offset + self.slope * row


class KeyRun(NamedTuple):
    """The keys from `first` up to `stop`. It may be empty in its stripe's first or last row."""

    first: Edge
    stop: Edge
    patterned: bool = False  # only some of these pairs are visible, and the mask's pattern says which

    def at(self, row: int) -> Range:
        return self.first.at(row), self.stop.at(row)


class Stripe(NamedTuple):
    start: int
    stop: int
    runs: tuple[KeyRun, ...]  # in order, and disjoint


def rectangle(queries: Range, keys: Range) -> list[Stripe]:
    if queries[0] == queries[1] or keys[0] == keys[1]:
        return []
    return [Stripe(*queries, (KeyRun(Edge(keys[0]), Edge(keys[1])),))]


def triangle(queries: Range, keys: Range) -> list[Stripe]:
    """Causal, aligned to the bottom-right corner."""
    start = max(queries[0], queries[1] - (keys[1] - keys[0]))
    if start == queries[1]:
        return []
    return [Stripe(start, queries[1], (KeyRun(Edge(keys[0]), Edge(keys[1] - queries[1] + 1, 1)),))]


def band(queries: int, keys: int, left: int, right: int) -> list[Stripe]:
    """flash-attn's window. It may reach beyond the keys, so it is only good for `intersection`."""
    diagonal = keys - queries
    first = Edge(0) if left < 0 else Edge(diagonal - left, 1)
    stop = Edge(keys) if right < 0 else Edge(diagonal + right + 1, 1)
    return [Stripe(0, queries, (KeyRun(first, stop),))]


def union(masks: Sequence[list[Stripe]]) -> list[Stripe]:
    """Of masks without a pattern. Halves are united first, so that overlaps vanish before they can pile up."""
    if len(masks) <= 1:
        return masks[0] if masks else []
    upper, lower = union(masks[: len(masks) // 2]), union(masks[len(masks) // 2 :])
    if not upper or not lower or upper[-1].stop < lower[0].start:
        return upper + lower
    if upper[-1].stop == lower[0].start and upper[-1].runs != lower[0].runs:
        return upper + lower
    return tidied(
        Stripe(start, stop, _united(ours + theirs, start, stop))
        for start, stop, ours, theirs in _overlaid(upper, lower)
    )


def intersection(mask: Sequence[Stripe], limits: Sequence[Stripe]) -> list[Stripe]:
    """`limits` has one run in each stripe."""
    return tidied(
        Stripe(start, stop, _clipped(runs, limit[0], start, stop))
        for start, stop, runs, limit in _overlaid(mask, limits)
        if limit
    )


def tidied(stripes: Iterable[Stripe], limited: bool = True) -> list[Stripe]:
    """Without empty stripes, and with equal neighbours joined. If `limited`, a mask that is too intricate stops it."""
    kept: list[Stripe] = []
    pieces = 0
    for stripe in stripes:
        if kept and kept[-1].stop == stripe.start and kept[-1].runs == stripe.runs:
            kept[-1] = Stripe(kept[-1].start, stripe.stop, stripe.runs)
        elif stripe.runs:
            kept.append(stripe)
            pieces += len(stripe.runs)
            if limited:
                Limit.MASK_PIECES.check(pieces)
    return kept


def crossings(start: int, stop: int, runs: Iterable[KeyRun], keys: Sequence[int]) -> list[int]:
    """`start`, the rows at which a moving edge passes one of the sorted `keys`, and `stop`."""
    rows = {start, stop}
    for run in runs:
        for offset, slope in (run.first, run.stop):
            if slope:
                passed = keys[bisect_right(keys, offset + start) : bisect_left(keys, offset + stop - 1)]
                rows.update([key - offset for key in passed])
    return sorted(rows)


def _overlaid(
    a: Sequence[Stripe], b: Sequence[Stripe]
) -> Iterator[tuple[int, int, tuple[KeyRun, ...], tuple[KeyRun, ...]]]:
    """Runs of rows in which no two edges cross, with the runs of keys that each mask has there."""
    rows = sorted({row for stripe in (*a, *b) for row in (stripe.start, stripe.stop)})
    for (start, stop), ours, theirs in zip(pairwise(rows), _runs_at(rows, a), _runs_at(rows, b), strict=False):
        runs = ours + theirs
        still = sorted([edge.offset for run in runs for edge in (run.first, run.stop) if not edge.slope])
        for low, high in pairwise(crossings(start, stop, runs, still)):
            yield low, high, ours, theirs


def _runs_at(rows: list[int], stripes: Sequence[Stripe]) -> Iterator[tuple[KeyRun, ...]]:
    index = 0
    for row in rows:
        while index < len(stripes) and stripes[index].stop <= row:
            index += 1
        yield stripes[index].runs if index < len(stripes) and stripes[index].start <= row else ()


def _middle(edge: Edge, start: int, stop: int) -> int:
    """Twice its mean over these rows. Edges that do not cross there are ordered by it."""
    return 2 * edge.offset + edge.slope * (start + stop - 1)


def _united(runs: Sequence[KeyRun], start: int, stop: int) -> tuple[KeyRun, ...]:
    def place(edge: Edge) -> int:
        return _middle(edge, start, stop)

    united: list[KeyRun] = []
    for run in sorted(runs, key=lambda run: place(run.first)):
        if united and place(run.first) <= place(united[-1].stop):
            united[-1] = KeyRun(united[-1].first, max(united[-1].stop, run.stop, key=place))
        else:
            united.append(run)
    return tuple(united)


def _clipped(runs: Sequence[KeyRun], limit: KeyRun, start: int, stop: int) -> tuple[KeyRun, ...]:
    def place(edge: Edge) -> int:
        return _middle(edge, start, stop)

    clipped = (
        KeyRun(max(run.first, limit.first, key=place), min(run.stop, limit.stop, key=place), run.patterned)
        for run in runs
    )
    return tuple(run for run in clipped if place(run.first) < place(run.stop))
