"""Cutting each rank's tokens into chunks, whose moments add up to the statistics of a call in 8 bits."""

from bisect import bisect_right
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges, split_evenly

# More chunks keep more of a GPU busy, but every rank receives and adds up the moments of all.
_PROGRAMS_WANTED = 264
_MOST_CHUNKS = 64  # on all ranks together, unless there are more ranks or documents
_LEAST_ROWS = 256


class Chunk(NamedTuple):
    """A run of one rank's keys, all of one document."""

    document: int
    rows: Range


@lru_cache(maxsize=32)
def chunks_by_rank(keys: Placement, documents: tuple[int, ...] | None, programs: int) -> tuple[tuple[Chunk, ...], ...]:
    """Each chunk takes `programs` to measure. A rank without keys has an empty chunk, for its queries."""
    wanted = max(min(-(-_PROGRAMS_WANTED // max(programs, 1)), _MOST_CHUNKS // keys.size), 1)
    return tuple(_chunks(keys.held(rank), documents or (0, keys.length), wanted) for rank in range(keys.size))


def _chunks(held: Ranges, documents: tuple[int, ...], wanted: int) -> tuple[Chunk, ...]:
    lengths = Counter[int]()  # by document, in increasing order
    for start, stop in held:
        while start < stop:
            document = bisect_right(documents, start) - 1
            end = min(stop, documents[document + 1])
            lengths[document] += end - start
            start = end
    most_rows = max(-(-lengths.total() // wanted), _LEAST_ROWS)
    chunks, row = [], 0
    for document, length in lengths.items():
        runs = split_evenly(length, -(-length // most_rows))
        chunks += [Chunk(document, (row + start, row + stop)) for start, stop in runs]
        row += length
    return tuple(chunks) or (Chunk(0, (0, 0)),)
