"""Cutting each rank's tokens into chunks, whose moments add up to the statistics of a call in 8 bits."""

from bisect import bisect_right
from collections import Counter
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges


class Chunk(NamedTuple):
    """One rank's keys of one document."""

    document: int
    rows: Range


@lru_cache(maxsize=32)
def chunks_by_rank(keys: Placement, documents: tuple[int, ...] | None) -> tuple[tuple[Chunk, ...], ...]:
    """A rank without keys has an empty chunk, for its queries."""
    return tuple(_chunks(keys.held(rank), documents or (0, keys.length)) for rank in range(keys.size))


def _chunks(held: Ranges, documents: tuple[int, ...]) -> tuple[Chunk, ...]:
    lengths = Counter[int]()  # by document, in increasing order
    for start, stop in held:
        while start < stop:
            document = bisect_right(documents, start) - 1
            end = min(stop, documents[document + 1])
            lengths[document] += end - start
            start = end
    rows = pairwise(accumulate(lengths.values(), initial=0))
    return tuple(map(Chunk, lengths, rows)) or (Chunk(0, (0, 0)),)
