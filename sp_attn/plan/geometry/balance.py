"""Dealing packed documents to ranks so that both tokens and causal work come out even, with little traffic.

A document's first and last tokens together have the same causal work as its second and second to last, and so
on. Cut in zigzag, it is therefore a fluid whose work per token is set by its length. With all documents lined
up by length, each rank draws from both ends of the line, in the proportion that gives it the mean work. The
longest document is thinned with the shortest, so it reaches as few ranks as balance allows, and they are neighbours.

Any other mask is dealt in the same way, with runs of queries whose work changes evenly in place of documents.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from sp_attn.plan.geometry.placement import Placement, placed
from sp_attn.plan.geometry.ranges import Range, span
from sp_attn.plan.geometry.striped_mask import StripedMask

_SLACK = 0.03  # how far above the mean a rank's tokens or work may go when all documents stay whole
_ROUNDING = 0.02  # of a rank's share, by which a cut may move to spare a document; a rank lies between two cuts
_FINEST = 512  # runs of queries are joined up to one part in this many of tokens or work, so that a layout stays small

WorkProfile = tuple[tuple[int, int], ...]  # runs of queries, end to end, as (tokens, work)


def balanced(boundaries: tuple[int, ...], size: int) -> Placement:
    documents = sorted((run for run in pairwise(boundaries) if span(run)), key=span, reverse=True)
    line = _Line(documents, [span(run) * (span(run) + 1) for run in documents])  # twice the work, to stay whole
    return placed(_deal_whole(line, size) or _deal_from_both_ends(line, size))


def work_profile(mask: StripedMask) -> WorkProfile:
    """All that `balanced_by_work` needs of a mask. A row costs something even when it sees nothing."""
    ends = sorted({0, mask.queries, *(row for stripe in mask.stripes for row in (stripe.start, stripe.stop))})
    cuts, all_work = [0], mask.work(((0, mask.queries),))
    for start, stop in pairwise(ends):
        joined = cuts[-1], stop
        is_too_large = span(joined) * _FINEST > mask.queries or mask.work((joined,)) * _FINEST > all_work
        if start > cuts[-1] and is_too_large:
            cuts.append(start)
    return tuple((span(run), mask.work((run,)) + span(run)) for run in pairwise([*cuts, mask.queries]) if span(run))


def balanced_by_work(profile: WorkProfile, size: int) -> Placement:
    if not profile:
        return placed([()] * size)
    runs = pairwise(accumulate((tokens for tokens, _ in profile), initial=0))
    works = {run: work for run, (_, work) in zip(runs, profile, strict=True)}
    heaviest_first = sorted(works, key=lambda run: -works[run] / span(run))
    return placed(_deal_from_both_ends(_Line(heaviest_first, [works[run] for run in heaviest_first]), size))


class _Line:
    """Documents end to end, the most work per token first, each folded so that its outermost tokens come first."""

    def __init__(self, documents: list[Range], works: Iterable[int]) -> None:
        self.documents = documents
        self.lengths = [stop - start for start, stop in documents]
        self.edges = list(accumulate(self.lengths, initial=0))
        self._work_at_edge = list(accumulate(works, initial=0))
        self.tokens, self.work = self.edges[-1], self._work_at_edge[-1]

    def work_before(self, point: int) -> int:
        index = bisect_right(self.edges, point) - 1
        inside = point - self.edges[index]
        before = self._work_at_edge[index]
        return before + (inside and inside * (self._work_at_edge[index + 1] - before) // self.lengths[index])

    def roundings(self, point: int) -> list[int]:
        """The ends of the document around `point`, the nearer first, and then the point itself."""
        index = max(bisect_right(self.edges, point) - 1, 0)
        return [*sorted(self.edges[index : index + 2], key=lambda edge: abs(edge - point)), point]

    def positions(self, start: int, stop: int) -> Iterator[Range]:
        index = bisect_right(self.edges, start) - 1
        while start < stop:
            (first, last), edge, end = self.documents[index], self.edges[index], min(stop, self.edges[index + 1])
            outer, inner = start - edge, end - edge
            if inner - outer == last - first:
                yield first, last
            else:
                yield first + (outer + 1) // 2, first + (inner + 1) // 2
                yield last - inner // 2, last - outer // 2
            start, index = end, index + 1


def _deal_whole(line: _Line, size: int) -> list[list[Range]] | None:
    """Each document to the least loaded rank, which needs no traffic at all. None if that is too uneven."""
    held: list[list[Range]] = [[] for _ in range(size)]
    loads = [(0.0, rank, 0, 0) for rank in range(size)]  # (load, rank, tokens, work)
    for document, length in zip(line.documents, line.lengths, strict=True):
        _, rank, tokens, work = loads[0]
        tokens, work = tokens + length, work + length * (length + 1)
        load = size * max(tokens / line.tokens, work / line.work)
        if load > 1 + _SLACK:
            return None
        held[rank].append(document)
        heapq.heapreplace(loads, (load, rank, tokens, work))
    return held


def _deal_from_both_ends(line: _Line, size: int) -> list[list[Range]]:
    rests = [(0, line.tokens)]
    for ranks_left in range(size - 1, 0, -1):
        rests.append(_rest(line, rests[-1], ranks_left, size))
    held = [
        [*line.positions(low, start), *line.positions(stop, high)] for (low, high), (start, stop) in pairwise(rests)
    ]
    return [*held, list(line.positions(*rests[-1]))]


def _rest(line: _Line, within: Range, ranks: int, size: int) -> Range:
    """A stretch of the line with the tokens and the work of `ranks` ranks; if it can, from and to documents' ends."""
    (low, high), tokens, work = within, line.tokens * ranks // size, line.work * ranks // size

    def missing_work(start: int, stop: int) -> int:
        return work - line.work_before(stop) + line.work_before(start)

    later_starts = range(low + 1, high - tokens + 1)
    exact = low + bisect_right(later_starts, 0, key=lambda start: missing_work(start, start + tokens))
    for start in line.roundings(exact):
        for stop in line.roundings(start + tokens):
            if low <= start <= stop <= high:
                error = max(abs(stop - start - tokens) / line.tokens, abs(missing_work(start, stop)) / line.work)
                if error * size <= _ROUNDING:
                    return start, stop
    return exact, exact + tokens
