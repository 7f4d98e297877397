"""Which positions each rank holds: a `Layout` once the group's size is known."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise

from sp_attn.plan.geometry.ranges import Range, Ranges, count, split_evenly, union
from sp_attn.support.limits import Limit


@dataclass(frozen=True)
class Placement:
    """Every position is either owned by one rank or replicated on all."""

    length: int
    owned: tuple[Ranges, ...]
    replicated: Ranges = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.owned, self.replicated))

    @property
    def size(self) -> int:
        return len(self.owned)

    @cached_property
    def is_sharded(self) -> bool:
        return any(self.owned)

    @cached_property
    def local_lengths(self) -> tuple[int, ...]:
        shared = count(self.replicated)
        return tuple(count(ranges) + shared for ranges in self.owned)

    def held(self, rank: int) -> Ranges:
        return union(self.owned[rank] + self.replicated) if self.replicated else self.owned[rank]

    @cached_property
    def summary(self) -> str:
        """Short, readable, and different for different placements."""
        digest = hashlib.blake2b(repr((self.owned, self.replicated)).encode(), digest_size=8).hexdigest()
        held = self.held(0)
        shown = " ".join(f"[{start}, {stop})" for start, stop in held[:3]) + (" ..." if held[3:] else "")
        return f"{self.length} tokens, the first rank holding {shown or 'none'} (digest {digest})"


def placed(ranges_per_rank: Iterable[Iterable[Range]]) -> Placement:
    owned = tuple(union(ranges) for ranges in ranges_per_rank)
    return Placement(count(chain.from_iterable(owned)), owned)


def zigzag_cuts(start: int, stop: int, size: int) -> list[tuple[Range, Range]]:
    chunks = [(start + low, start + high) for low, high in split_evenly(stop - start, 2 * size)]
    return [(chunks[rank], chunks[-1 - rank]) for rank in range(size)]


def contiguous(length: int, size: int) -> Placement:
    return placed([run] for run in split_evenly(length, size))


def zigzag(length: int, size: int) -> Placement:
    return placed(zigzag_cuts(0, length, size))


def replicated(length: int, size: int) -> Placement:
    return contiguous(length, 1) if size == 1 else Placement(length, ((),) * size, union([(0, length)]))


@lru_cache(maxsize=256)
def from_lengths(lengths: tuple[int, ...], size: int) -> Placement:
    _check_one_per_rank("lengths", lengths, size)
    return placed([run] for run in pairwise(accumulate(lengths, initial=0)))


def from_ranges(ranges_per_rank: tuple[Ranges, ...], size: int) -> Placement:
    _check_one_per_rank("ranges_per_rank", ranges_per_rank, size)
    return placed(ranges_per_rank)


def concat(segments: Sequence[Placement]) -> Placement:
    Limit.RANGES.check(sum(len(ranges) for segment in segments for ranges in segment.owned))
    offsets = list(accumulate((segment.length for segment in segments), initial=0))

    def joined(ranges_per_segment: Iterable[Ranges]) -> Ranges:
        shifted = zip(ranges_per_segment, offsets, strict=False)
        return union((start + by, stop + by) for ranges, by in shifted for start, stop in ranges)

    owned = tuple(joined(ranges) for ranges in zip(*(segment.owned for segment in segments), strict=True))
    return Placement(offsets[-1], owned, joined(segment.replicated for segment in segments))


def _check_one_per_rank(name: str, entries: Sequence[object], size: int) -> None:
    if len(entries) != size:
        raise ValueError(f"{name} has {len(entries)} entries, but the group has {size} rank(s): give one per rank")
