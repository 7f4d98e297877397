"""Which keys a query sees, by global position."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from sp_attn.plan.geometry.ranges import Range, Ranges, union


@dataclass(frozen=True)
class Mask:
    """A band, aligned bottom-right, within documents. Each query sees one run of keys, and runs only advance.

    `left` and `right` are flash-attn's window (-1: open), so causal is `right=0`.
    `documents` are strictly increasing boundaries from 0 to the length, or empty.
    """

    queries: int
    keys: int
    left: int = -1
    right: int = -1
    documents: tuple[int, ...] = ()

    @property
    def has_window(self) -> bool:
        return self.left >= 0 or self.right > 0

    @property
    def is_full(self) -> bool:
        return self.left < 0 and self.right < 0 and not self.documents

    def pieces(self, queries: Range) -> Iterator[tuple[Range, Range]]:
        """Cut `queries` at document boundaries; yield each piece with its document's keys."""
        if not self.documents:
            yield queries, (0, self.keys)
            return
        start, stop = queries
        index = bisect_right(self.documents, start)
        while start < stop:
            end = self.documents[index]
            yield (start, min(stop, end)), (self.documents[index - 1], end)
            start, index = end, index + 1

    def visible(self, query: int, document: Range | None = None) -> Range:
        first, stop = document or self._document(query)
        diagonal = query + self.keys - self.queries
        if self.right >= 0 and diagonal + self.right < stop:
            stop = diagonal + self.right + 1 if diagonal + self.right >= first else first
        if self.left >= 0 and diagonal - self.left > first:
            first = diagonal - self.left
        return first, stop

    def seen_by(self, queries: Ranges) -> Ranges:
        """The keys that any of these queries sees."""
        return union([(self.visible(start)[0], self.visible(stop - 1)[1]) for start, stop in queries])

    def work(self, queries: Ranges) -> int:
        """The number of visible (query, key) pairs."""
        return sum([self._work_before(stop) - self._work_before(start) for start, stop in queries])

    def _document(self, query: int) -> Range:
        if not self.documents:
            return 0, self.keys
        index = bisect_right(self.documents, query)
        return self.documents[index - 1], self.documents[index]

    def _work_before(self, query: int) -> int:
        if not self.documents:
            return self._band_area(query, self.keys, self.keys - self.queries)
        index = bisect_right(self.documents, query) - 1
        start = self.documents[index]
        partial = self._band_area(query - start, self.documents[index + 1] - start, 0) if query > start else 0
        return self._work_before_document[index] + partial

    @cached_property
    def _work_before_document(self) -> list[int]:
        lengths = (stop - start for start, stop in pairwise(self.documents))
        return list(accumulate((self._band_area(length, length, 0) for length in lengths), initial=0))

    def _band_area(self, rows: int, keys: int, diagonal: int) -> int:
        area = rows * keys if self.right < 0 else _clamped_sum(diagonal + self.right + 1, rows, keys)
        return area if self.left < 0 else area - _clamped_sum(diagonal - self.left, rows, keys)


def _clamped_sum(first: int, terms: int, limit: int) -> int:
    """The sum of `first`, `first + 1`, ..., each clamped to [0, limit]."""
    return _sum_below(first + terms, limit) - _sum_below(first, limit)


def _sum_below(stop: int, limit: int) -> int:
    if stop <= limit:
        return stop * (stop - 1) // 2 if stop > 0 else 0
    return limit * (limit - 1) // 2 + (stop - limit) * limit


def fitted_mask(queries: int, keys: int, window: tuple[int, int], boundaries: tuple[int, ...] | None) -> Mask:
    """A mask without the parts that hide nothing: empty documents, a lone one, window sides that reach all."""
    documents = tuple(dict.fromkeys(boundaries or ()))
    left, right = window
    return Mask(
        queries,
        keys,
        left if left < keys - 1 else -1,
        right if right < queries - 1 else -1,
        documents if len(documents) > 2 else (),
    )
