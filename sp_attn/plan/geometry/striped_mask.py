"""The planner's view of a user's `Mask`."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter

from sp_attn.plan.geometry import stripes
from sp_attn.plan.geometry.band_mask import BandMask
from sp_attn.plan.geometry.blocks import Block, Patterned, block_between, trimmed_block
from sp_attn.plan.geometry.ranges import Ranges, RowIndex, span, union
from sp_attn.plan.geometry.stripes import Edge, KeyRun, Stripe

PATTERN_WORD = 32  # a pattern is int32 [queries, words], with a bit for each key, the lowest bit first


@dataclass(frozen=True)
class StripedMask:
    """A `Mask` in which a query may see any keys. All pairs of a patterned run count as work, and as seen."""

    queries: int
    keys: int
    stripes: tuple[Stripe, ...]
    first_query: int = 0  # the pattern's row for query 0

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.queries, self.keys, self.stripes))

    @cached_property
    def has_window(self) -> bool:
        """Some of its blocks are neither full nor causal."""
        return any(run.first.slope for stripe in self.stripes for run in stripe.runs)

    @cached_property
    def has_bands(self) -> bool:
        """Some of its blocks are not full."""
        return any(run.first.slope or run.stop.slope for stripe in self.stripes for run in stripe.runs)

    @cached_property
    def has_pattern(self) -> bool:
        return any(run.patterned for stripe in self.stripes for run in stripe.runs)

    @property
    def is_full(self) -> bool:
        return len(self.stripes) == 1 and self._work_before(self.queries) == self.queries * self.keys

    @property
    def is_fragmented(self) -> bool:
        return True

    def within(self, band: BandMask) -> "StripedMask":
        """The pairs that both masks show."""
        shown = list(self.stripes)
        if band.left >= 0 or band.right >= 0:
            shown = stripes.intersection(shown, stripes.band(self.queries, self.keys, band.left, band.right))
        if band.documents:
            squares = [stripe for run in pairwise(band.documents) for stripe in stripes.rectangle(run, run)]
            shown = stripes.intersection(shown, squares)
        return replace(self, stripes=tuple(shown))

    def newest(self, queries: int, keys: int) -> "StripedMask":
        """Of a square mask: the last `queries` rows, counted from 0, of its first `keys` rows and keys."""
        found = self._by_row(union([(keys - queries, keys)]), union([(0, keys)]))
        return StripedMask(queries, keys, tuple(found), first_query=keys - queries)

    def work(self, queries: Ranges) -> int:
        return sum(self._work_before(stop) - self._work_before(start) for start, stop in queries)

    def seen_by(self, queries: Ranges) -> Ranges:
        cut = self._cut(queries)
        return union((run.first.at(start), run.stop.at(stop - 1)) for start, stop, runs in cut for run in runs)

    def seen_from_outside(self, queries: Ranges) -> Ranges:
        return self.seen_by(queries)

    def blocks(self, queries: Ranges, keys: Ranges) -> tuple[Block, ...]:
        return _as_blocks(self._by_row(queries, keys), patterned=False, windows=self.has_window)

    def patterned(self, queries: Ranges, keys: Ranges) -> Patterned | None:
        if not self.has_pattern:
            return None
        blocks = _as_blocks(self._by_row(queries, keys), patterned=True, windows=self.has_window)
        rows = tuple((start + self.first_query, stop + self.first_query) for start, stop in queries)
        return Patterned(blocks, rows, keys) if blocks else None

    def _cut(self, queries: Ranges) -> Iterator[Stripe]:
        """The stripes of these queries."""
        for start, stop in queries:
            index = bisect_right(self.stripes, start, key=attrgetter("stop"))
            while index < len(self.stripes) and (stripe := self.stripes[index]).start < stop:
                yield Stripe(max(stripe.start, start), min(stripe.stop, stop), stripe.runs)
                index += 1

    def _by_row(self, queries: Ranges, keys: Ranges) -> list[Stripe]:
        """The stripes for tensors that hold these queries and keys."""
        query_rows, key_rows = RowIndex(queries), RowIndex(keys)
        ends = [end for run in keys for end in run]
        moved = (
            _moved(Stripe(low, high, runs), query_rows.rows_before(low), key_rows)
            for start, stop, runs in self._cut(queries)
            for low, high in pairwise(stripes.crossings(start, stop, runs, ends))
        )
        return stripes.tidied(moved, limited=False)  # a refusal here would reach only some ranks

    def _work_before(self, query: int) -> int:
        index = bisect_right(self.stripes, query, key=attrgetter("stop"))
        work = self._work_before_stripe[index]
        if index < len(self.stripes) and self.stripes[index].start < query:
            work += _area(self.stripes[index]._replace(stop=query))
        return work

    @cached_property
    def _work_before_stripe(self) -> list[int]:
        return list(accumulate(map(_area, self.stripes), initial=0))


def _area(stripe: Stripe) -> int:
    start, stop, runs = stripe
    return sum([span(run.at(start)) + span(run.at(stop - 1)) for run in runs]) * (stop - start) // 2


def _moved(stripe: Stripe, row: int, key_rows: RowIndex) -> Stripe:
    """From positions to rows, with its first at `row`. No edge of it passes an end of the keys that are held."""

    def moved(edge: Edge) -> Edge:
        top = key_rows.rows_before(edge.at(stripe.start))
        moves = edge.slope and key_rows.rows_before(edge.at(stripe.stop - 1)) > top
        return Edge(top - row, 1) if moves else Edge(top)

    runs: list[KeyRun] = []
    for run in stripe.runs:
        first, stop = moved(run.first), moved(run.stop)
        if runs and runs[-1].stop == first and runs[-1].patterned == run.patterned:  # no key between them is held
            runs[-1] = runs[-1]._replace(stop=stop)
        elif first != stop:
            runs.append(KeyRun(first, stop, run.patterned))
    return Stripe(row, row + stripe.stop - stripe.start, tuple(runs))


def _as_blocks(by_row: Iterable[Stripe], patterned: bool, windows: bool) -> tuple[Block, ...]:
    """A block for each run, continued downwards as far as its edges stay straight."""
    steps = [(0, 0), (0, 1), (1, 1), (1, 0)] if windows else [(0, 0), (0, 1)]
    by_end: dict[tuple[int, int, int], Block] = {}  # by their rows' stop, and the keys of their last row
    for start, stop, runs in by_row:
        for run in runs:
            block = trimmed_block(start, stop, run.at(start), run.at(stop - 1)) if run.patterned == patterned else None
            if block is None:
                continue
            top, bottom = block.visible(block.q_start), block.visible(block.q_stop - 1)
            for step in steps:
                end = block.q_start, top[0] - step[0], top[1] - step[1]
                if end in by_end and _moves_by(by_end[end], step) and _moves_by(block, step):
                    upper = by_end.pop(end)
                    block = block_between(upper.q_start, block.q_stop, upper.visible(upper.q_start), bottom)
                    break
            by_end[(block.q_stop, *bottom)] = block
    return tuple(sorted(by_end.values(), key=attrgetter("q_start", "k_start")))


def _moves_by(block: Block, step: tuple[int, int]) -> bool:
    """Whether the two ends of its keys advance by so much from row to row."""
    return block.rows == 1 or (block.left >= 0, block.right >= 0) == step
