"""Which rank of a sharded cache keeps which token."""

from functools import lru_cache
from typing import NamedTuple

from sp_attn.plan.geometry.placement import Placement, concat, placed
from sp_attn.plan.geometry.ranges import Range, intersect

# A rank may exceed its share by this part of it. Tokens then go to one rank in runs that grow with the cache,
# so the number of ranges grows with the logarithm of its length.
_SLACK = 16


class Growth(NamedTuple):
    new: Placement  # where the new tokens are kept, counted from the first of them
    whole: Placement


@lru_cache(maxsize=64)  # a model's layers all ask the same
def grow(held: Placement, arriving: Placement) -> Growth:
    """New tokens stay where they arrive, unless they are replicated or that would overload a rank."""
    share = -(-(held.length + arriving.length) // held.size)
    limit = share + max(share // _SLACK, 1)
    loads = zip(held.local_lengths, arriving.local_lengths, strict=True)
    stays = not arriving.replicated and all(old + new <= limit for old, new in loads if new)
    new = arriving if stays else _dealt(held, arriving.length, share, limit)
    return Growth(new, concat([held, new]))


def _dealt(held: Placement, tokens: int, share: int, limit: int) -> Placement:
    loads, ranks = held.local_lengths, range(held.size)
    runs: list[list[Range]] = [[] for _ in ranks]
    latest = max(ranks, key=lambda rank: held.owned[rank][-1:])
    if loads[latest] + tokens <= limit:
        runs[latest].append((0, tokens))
        return placed(runs)
    start = 0
    for rank in sorted(ranks, key=loads.__getitem__):
        stop = min(start + max(share - loads[rank], 0), tokens)
        runs[rank].append((start, stop))
        start = stop
    return placed(runs)


def cropped(held: Placement, length: int) -> Placement:
    return placed(intersect(ranges, ((0, length),)) if length else () for ranges in held.owned)
