"""How many tokens a cache keeps and, where it has a capacity, the slot of each.

A reserved cache deals positions to the ranks in turn, a run at a time. So a token's rank and slot follow from its
position alone, and the device can work them out without the host.
"""

from typing import NamedTuple

from sp_attn.plan.geometry.ranges import Range, Ranges, union
from sp_attn.support.limits import Limit

MOST_STEP_TOKENS = 32  # in a call that the device runs by its own count of tokens
_RUNS_PER_RANK = 32  # more would even out the ranks' loads, but make a long chunk's plan dearer


class Retention(NamedTuple):
    """`ShardedKVCache`'s arguments. The freed tokens are always one run, which starts at `keep_first`."""

    capacity: int | None = None
    keep_last: int | None = None
    keep_first: int = 0

    def freed_at(self, seq_len: int, freed_before: int) -> int:
        """How many tokens are gone once a call ends at `seq_len`. A crop brings none back."""
        if self.keep_last is None:
            return freed_before
        return max(seq_len - self.keep_first - self.keep_last, freed_before)

    def freed_after_crop(self, seq_len: int, freed_before: int) -> int:
        return min(max(seq_len - self.keep_first, 0), freed_before)

    def freed_run(self, freed: int) -> Range:
        return self.keep_first, self.keep_first + freed

    def kept(self, seq_len: int, freed: int) -> Ranges:
        return union([(0, min(self.keep_first, seq_len)), (self.keep_first + freed, seq_len)])

    def as_numbers(self) -> tuple[int, int, int]:
        """For a kernel: the longest sequence stands for no limit."""
        capacity, keep_last, keep_first = (Limit.TOKENS.most if value is None else value for value in self)
        return capacity, keep_last, keep_first

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value != getattr(ALL, name))


ALL = Retention()


class Slots(NamedTuple):
    """One rank's part of a reserved cache. Its tokens are numbered from 0 in order of position.

    The first `fixed` of them have a slot for good. Later ones take the `rolling` slots after those in turn.
    """

    rank: int
    size: int
    run: int  # consecutive positions that go to one rank
    fixed: int
    rolling: int

    @classmethod
    def for_rank(cls, retention: Retention, rank: int, size: int) -> "Slots":
        capacity, keep_last, keep_first = retention.as_numbers()
        most_kept = min(capacity, keep_first + keep_last)
        run = -(-most_kept // (size * _RUNS_PER_RANK)) or 1
        dealing = cls(rank, size, run, fixed=0, rolling=1)
        if capacity < keep_first + keep_last:  # it is full before it frees a token
            return dealing._replace(fixed=dealing.before(capacity))
        # A step writes its tokens before it attends, so they must not take the slots of those that it sees.
        rounds = -(-(keep_last + MOST_STEP_TOKENS) // (size * run))
        return dealing._replace(fixed=dealing.before(keep_first), rolling=rounds * run)

    @property
    def total(self) -> int:
        return self.fixed + self.rolling

    def before(self, position: int) -> int:
        """How many of this rank's tokens come before `position`."""
        rounds, into_round = divmod(position, self.size * self.run)
        return rounds * self.run + min(max(into_round - self.rank * self.run, 0), self.run)

    def holding(self, positions: Range) -> list[Range]:
        """The slots of this rank's tokens among `positions`, which are all kept, in order of position."""
        first, stop = self.before(positions[0]), self.before(positions[1])
        rolled = max(first, self.fixed)
        start = self.fixed + (rolled - self.fixed) % self.rolling
        end = start + stop - rolled
        runs = (first, min(stop, self.fixed)), (start, min(end, self.total)), (self.fixed, end - self.rolling)
        return [run for run in runs if run[0] < run[1]]

    def dealt(self, positions: Range, rank: int) -> list[Range]:
        """Those of `positions` that go to `rank`."""
        start, stop = positions
        round_length = self.size * self.run
        starts = range(start - start % round_length + rank * self.run, stop, round_length)
        return [(max(first, start), min(first + self.run, stop)) for first in starts if first + self.run > start]
