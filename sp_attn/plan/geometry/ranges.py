"""Sets of token positions, as increasing, disjoint, non-empty half-open ranges."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import itemgetter

Range = tuple[int, int]
Ranges = tuple[Range, ...]

NOTHING: Range = (0, 0)


def span(run: Range) -> int:
    return run[1] - run[0]


def count(ranges: Iterable[Range]) -> int:
    return sum([stop - start for start, stop in ranges])


def union(ranges: Iterable[Range]) -> Ranges:
    """Any ranges, sorted and joined where they touch."""
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        if start >= stop:
            continue
        if not joined or start > joined[-1][1]:
            joined.append((start, stop))
        elif stop > joined[-1][1]:
            joined[-1] = (joined[-1][0], stop)
    return tuple(joined)


def intersect(a: Ranges, b: Ranges) -> Ranges:
    few, many = (a, b) if len(a) < len(b) else (b, a)
    common = []
    for start, stop in few:
        index = bisect_right(many, start, key=itemgetter(1))
        while index < len(many) and many[index][0] < stop:
            low, high = many[index]
            common.append((low if low > start else start, high if high < stop else stop))
            index += 1
    return tuple(common)


def closed_up(ranges: Ranges, gap: Range) -> Ranges:
    """Without the positions in `gap`, and with the later ones moved down to close it."""

    def moved(position: int) -> int:
        return position if position <= gap[0] else max(position - span(gap), gap[0])

    return union((moved(start), moved(stop)) for start, stop in ranges)


def opened_up(ranges: Ranges, gap: Range) -> Ranges:
    """The reverse of `closed_up`."""
    before = [(start, min(stop, gap[0])) for start, stop in ranges]
    after = [(max(start, gap[0]) + span(gap), stop + span(gap)) for start, stop in ranges]
    return union(before + after)


def split_evenly(length: int, parts: int) -> list[Range]:
    """Cut [0, length) as `torch.tensor_split` does. Parts may be empty."""
    size, longer = divmod(length, parts)
    return [(i * size + min(i, longer), (i + 1) * size + min(i + 1, longer)) for i in range(parts)]


class RowIndex:
    """The rows of a tensor that holds the given positions in increasing order."""

    def __init__(self, positions: Ranges) -> None:
        self.positions = positions
        self._starts = [start for start, _ in positions]
        self._offsets = list(accumulate([stop - start for start, stop in positions], initial=0))
        self.length = self._offsets[-1]

    def rows_before(self, position: int) -> int:
        index = bisect_right(self._starts, position)
        if index == 0:
            return 0
        row, limit = self._offsets[index - 1] + position - self._starts[index - 1], self._offsets[index]
        return row if row < limit else limit

    def rows_within(self, run: Range) -> Range:
        """The rows of those positions in `run` that it holds."""
        return self.rows_before(run[0]), self.rows_before(run[1])

    def rows_of(self, positions: Ranges) -> Ranges:
        """Where these positions, all of which it holds, lie."""
        if positions == self.positions:
            return ((0, self.length),) if positions else ()
        return union([(row := self.rows_before(start), row + stop - start) for start, stop in positions])

    def positions_of(self, rows: Range) -> Ranges:
        return union(
            (start + max(rows[0] - offset, 0), min(stop, start + rows[1] - offset))
            for (start, stop), offset in zip(self.positions, self._offsets, strict=False)
        )
