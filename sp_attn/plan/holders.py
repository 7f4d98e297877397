"""Which rank of a sharded cache keeps which token.

Every step pays for each range of the cache's placement, so their number must not follow the number of steps.
"""

from functools import lru_cache
from typing import NamedTuple

from sp_attn.plan.geometry.placement import Placement, placed
from sp_attn.plan.geometry.ranges import Range, Ranges, closed_up, intersect, union
from sp_attn.support.limits import Limit

# A rank may exceed its even share by one part in this many. Tokens then go to one rank in runs that grow with the
# cache, so the number of ranges grows with the logarithm of its length.
_SLACK = 16
# Up to this many ranges per rank, it is cheaper to add more of them than to send new tokens to another rank.
_FEW_RANGES = 16


class Growth(NamedTuple):
    new: Placement  # where the new tokens are kept, counted from the first of them
    whole: Placement


@lru_cache(maxsize=8)  # a model's layers all ask the same, and no later step asks again
def grow(held: Placement, arriving: Placement) -> Growth:
    """New tokens stay where they arrive, unless they are replicated, would overload a rank, or ranges are many."""
    share = -(-(held.length + arriving.length) // held.size)
    limit = most_per_rank(held.length + arriving.length, held.size)
    has_few_ranges = _count_ranges(held) < _FEW_RANGES * held.size
    loads = zip(held.local_lengths, arriving.local_lengths, strict=True)
    overloads = any(old + added > limit for old, added in loads if added)
    last_holder = max(range(held.size), key=lambda rank: held.owned[rank][-1:])

    if has_few_ranges and not arriving.replicated and not overloads:
        new = arriving
    elif held.local_lengths[last_holder] + arriving.length <= limit:  # which adds no range
        new = placed([(0, arriving.length)] if rank == last_holder else [] for rank in range(held.size))
    else:  # filling up to the limit takes fewer ranks, and so fewer ranges, than an even split
        new = _fill_emptiest(held, arriving.length, level=share if has_few_ranges else limit)
    return Growth(new, _followed_by(held, new))


def most_per_rank(tokens: int, size: int) -> int:
    share = -(-tokens // size)
    return share + max(share // _SLACK, 1)


def without(held: Placement, freed: Range) -> Placement:
    """The other tokens, numbered anew, on the ranks that hold them."""
    return placed(closed_up(ranges, freed) for ranges in held.owned)


def cropped(held: Placement, length: int) -> Placement:
    """The first `length` tokens, on the ranks that hold them."""
    kept = union([(0, length)])
    return placed(intersect(ranges, kept) for ranges in held.owned)


def _count_ranges(placement: Placement) -> int:
    return sum(map(len, placement.owned))


def _fill_emptiest(held: Placement, tokens: int, level: int) -> Placement:
    """Give each rank one run of the new tokens, the emptiest first, until it holds `level`."""
    loads = held.local_lengths
    runs: list[list[Range]] = [[] for _ in loads]
    start = 0
    for rank in sorted(range(held.size), key=lambda rank: loads[rank]):
        room = max(level - loads[rank], 0)
        stop = min(start + room, tokens)
        runs[rank].append((start, stop))
        start = stop
    return placed(runs)


def _followed_by(held: Placement, new: Placement) -> Placement:
    """Only a rank's last range can join a new one. The others are shared with `held`, not visited or copied."""
    Limit.RANGES.check(_count_ranges(held) + _count_ranges(new))
    owned: list[Ranges] = []
    for old, added in zip(held.owned, new.owned, strict=True):
        shifted = [(start + held.length, stop + held.length) for start, stop in added]
        owned.append(old[:-1] + union([*old[-1:], *shifted]))
    return Placement(held.length + new.length, tuple(owned))
