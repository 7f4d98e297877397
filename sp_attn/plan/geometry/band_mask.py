"""Causal masks, sliding windows and packed documents: a band within documents."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block, block_between
from sp_attn.plan.geometry.ranges import Range, Ranges, RowIndex, union


@dataclass(frozen=True)
class BandMask:
    """A `Mask` in which each query sees one run of keys, and the runs only advance. The band aligns bottom-right.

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

    @property
    def is_fragmented(self) -> bool:
        return bool(self.documents)

    def work(self, queries: Ranges) -> int:
        known = self._work_before_boundary
        before_starts = [known.get(start) or self._work_before(start) for start, _ in queries]
        before_stops = [known.get(stop) or self._work_before(stop) for _, stop in queries]
        return sum(before_stops) - sum(before_starts)

    def seen_by(self, queries: Ranges) -> Ranges:
        return union([(self._visible(start)[0], self._visible(stop - 1)[1]) for start, stop in queries])

    def seen_from_outside(self, queries: Ranges) -> Ranges:
        boundaries = self._work_before_boundary
        cutting_a_document = [run for run in queries if run[0] not in boundaries or run[1] not in boundaries]
        return self.seen_by(tuple(cutting_a_document))

    def blocks(self, queries: Ranges, keys: Ranges) -> tuple[Block, ...]:
        if not queries or not keys:
            return ()
        key_rows = RowIndex(keys)
        edges = [edge for run in keys for edge in run]
        blocks: list[Block] = []
        row = 0
        for piece, document in self._pieces(queries):
            length = piece[1] - piece[0]
            first_key = key_rows.rows_before(document[0])
            held = key_rows.rows_before(document[1]) - first_key
            if self.documents and piece == document and held == length:  # most packed documents stay whole
                blocks.append(self._whole_document(row, first_key, length))
            elif held:
                for block in self._straight_runs(piece, document, row, key_rows, edges):
                    if blocks and (joined := _join(blocks[-1], block, self.has_window)):
                        blocks[-1] = joined
                    else:
                        blocks.append(block)
            row += length
        return tuple(blocks)

    def patterned(self, queries: Ranges, keys: Ranges) -> None:
        return None

    def _pieces(self, queries: Ranges) -> Iterator[tuple[Range, Range]]:
        """Cut `queries` at document boundaries; yield each piece with its document's keys."""
        if not self.documents:
            yield from ((run, (0, self.keys)) for run in queries)
            return
        for start, stop in queries:
            index = bisect_right(self.documents, start)
            while start < stop:
                end = self.documents[index]
                yield (start, min(stop, end)), (self.documents[index - 1], end)
                start = end
                index += 1

    def _whole_document(self, row: int, key: int, length: int) -> Block:
        left = self.left if self.left < length - 1 else -1
        # A lone token stays causal, so that it can share a kernel call with the other documents.
        right = self.right if self.right < length - 1 or self.right == 0 else -1
        return Block(row, row + length, key, key + length, left, right)

    def _straight_runs(
        self, queries: Range, document: Range, row: int, key_rows: RowIndex, edges: list[int]
    ) -> Iterator[Block]:
        """Runs of rows over which each end of the visible keys either stands still or advances by one per row."""
        start, stop = queries
        diagonal = self.keys - self.queries
        reaches = [diagonal - self.left] * (self.left >= 0) + [diagonal + self.right] * (self.right >= 0)
        cuts = {start, stop}
        for reach in reaches:  # query i's band ends at key i + reach; cut where that crosses an edge
            crossed = edges[bisect_right(edges, start + reach) : bisect_left(edges, stop + reach)]
            cuts.update([edge - reach for edge in (*crossed, *document) if start < edge - reach < stop])
        for low, high in pairwise(sorted(cuts)):
            top = key_rows.rows_within(self._visible(low, document))
            if top[0] < top[1]:
                bottom = key_rows.rows_within(self._visible(high - 1, document))
                yield block_between(row, row + high - low, top, bottom)
            row += high - low

    def _visible(self, query: int, document: Range | None = None) -> Range:
        first, stop = document or self._document(query)
        diagonal = query + self.keys - self.queries
        if self.right >= 0 and diagonal + self.right < stop:
            stop = diagonal + self.right + 1 if diagonal + self.right >= first else first
        if self.left >= 0 and diagonal - self.left > first:
            first = diagonal - self.left
        return first, stop

    def _document(self, query: int) -> Range:
        if not self.documents:
            return 0, self.keys
        index = bisect_right(self.documents, query)
        return self.documents[index - 1], self.documents[index]

    def _work_before(self, query: int) -> int:
        if not self.documents:
            return self._band_area(query, self.keys, self.keys - self.queries)
        start, stop = self._document(query)
        return self._work_before_boundary[start] + self._band_area(query - start, stop - start, 0)

    @cached_property
    def _work_before_boundary(self) -> dict[int, int]:
        lengths = [stop - start for start, stop in pairwise(self.documents)]
        if (self.left, self.right) == CAUSAL:  # the usual case, spelled out since documents may be many
            areas = [length * (length + 1) // 2 for length in lengths]
        else:
            areas = [self._band_area(length, length, 0) for length in lengths]
        return dict(zip(self.documents, accumulate(areas, initial=0), strict=False))

    def _band_area(self, rows: int, keys: int, diagonal: int) -> int:
        area = rows * keys if self.right < 0 else _clamped_sum(diagonal + self.right + 1, rows, keys)
        return area if self.left < 0 else area - _clamped_sum(diagonal - self.left, rows, keys)


def fitted_mask(queries: int, keys: int, window: tuple[int, int], boundaries: tuple[int, ...] | None) -> BandMask:
    """A mask without the parts that hide nothing: empty documents, a lone one, window sides that reach all."""
    documents = tuple(dict.fromkeys(boundaries or ()))
    left, right = window
    return BandMask(
        queries,
        keys,
        left if left < keys - 1 else -1,
        right if right < queries - 1 else -1,
        documents if len(documents) > 2 else (),
    )


def pairs_in(block: Block) -> int:
    """The number of (query, key) pairs that a block computes."""
    if block.band == FULL:
        return block.rows * block.keys
    return BandMask(block.rows, block.keys, block.left, block.right).work(((0, block.rows),))


def _join(upper: Block, lower: Block, windows: bool) -> Block | None:
    if upper.q_stop != lower.q_start or (upper.k_start != lower.k_start and not windows):
        return None
    seam = upper.q_stop
    joined = block_between(upper.q_start, lower.q_stop, upper.visible(upper.q_start), lower.visible(lower.q_stop - 1))
    # FA2 mistakes a window for none when a side exceeds the keys, as it may with more rows than keys.
    legal = joined.band in (FULL, CAUSAL) or (windows and joined.rows <= joined.keys)
    checks = ((upper, upper.q_start), (upper, seam - 1), (lower, seam))
    return joined if legal and all(joined.visible(row) == part.visible(row) for part, row in checks) else None


def _clamped_sum(first: int, terms: int, limit: int) -> int:
    """The sum of `first`, `first + 1`, ..., each clamped to [0, limit]."""
    return _sum_below(first + terms, limit) - _sum_below(first, limit)


def _sum_below(stop: int, limit: int) -> int:
    if stop <= limit:
        return stop * (stop - 1) // 2 if stop > 0 else 0
    return limit * (limit - 1) // 2 + (stop - limit) * limit
