"""The tokens of teams: runs of consecutive ranks that, having dealt their heads, act as one holder."""

from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from itertools import chain

from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges, RowIndex, count, split_evenly, union
from sp_attn.plan.model import Problem


class Teams:
    def __init__(self, problem: Problem, degree: int) -> None:
        self.problem = problem
        self.degree = degree
        self.count = problem.queries.size // degree
        self.holds_its_queries_keys = problem.queries == problem.keys
        self.owned_keys = self._owned(problem.keys)
        self.queries = self.owned_keys if self.holds_its_queries_keys else self._owned(problem.queries)
        if problem.queries.replicated:  # computed once, by teams in turn, and sent to every rank
            shared = RowIndex(problem.queries.replicated)
            turns = [shared.positions_of(rows) for rows in split_evenly(shared.length, self.count)]
            self.queries = [union(own + turn) for own, turn in zip(self.queries, turns, strict=True)]
        self._parts: dict[tuple[int, Range], Ranges] = {}

    def members(self, team: int) -> range:
        return range(team * self.degree, (team + 1) * self.degree)

    def held_keys(self, team: int) -> Ranges:
        return union(self.owned_keys[team] + self.problem.keys.replicated)

    def part(self, team: int, part: Range | None) -> Ranges:
        """The team's queries that make up the given part of its work."""
        if part is None:
            return self.queries[team]
        if (team, part) not in self._parts:
            rows = self._row_at(team, part[0]), self._row_at(team, part[1])
            self._parts[team, part] = RowIndex(self.queries[team]).positions_of(rows)
        return self._parts[team, part]

    def wanted_keys(self, team: int, part: Range | None = None) -> Ranges:
        """Keys that the team sees, among them all that it must get from other teams."""
        return self._wanted_by_team[team] if part is None else self._wanted_by(self.part(team, part))

    @cached_property
    def shifts(self) -> list[int]:
        """The distances s for which some team t sees keys of team t - s. Only these need a stage."""
        if self.count == 1:
            return []
        runs = sorted([(run, team) for team, ranges in enumerate(self.owned_keys) for run in ranges])
        starts = [run[0] for run, _ in runs]
        stops = [run[1] for run, _ in runs]
        found = {0}
        for team in reversed(range(self.count)):  # under a causal mask, the last team settles it
            if len(found) == self.count:
                break
            for start, stop in self.wanted_keys(team):
                touched = runs[bisect_right(stops, start) : bisect_left(starts, stop)]
                found.update([(team - owner) % self.count for _, owner in touched])
        return sorted(found - {0})

    @cached_property
    def _wanted_by_team(self) -> list[Ranges]:
        return [self._wanted_by(queries) for queries in self.queries]

    def _wanted_by(self, queries: Ranges) -> Ranges:
        mask = self.problem.mask
        return mask.seen_from_outside(queries) if self.holds_its_queries_keys else mask.seen_by(queries)

    def _owned(self, placement: Placement) -> list[Ranges]:
        if self.degree == 1:
            return list(placement.owned)
        if self.count == 1 and not placement.replicated:
            return [union([(0, placement.length)])]
        firsts = range(0, placement.size, self.degree)
        return [union(chain.from_iterable(placement.owned[first : first + self.degree])) for first in firsts]

    def _row_at(self, team: int, units: int) -> int:
        """The first row with `units / degree` of the team's work before it."""
        queries = self.queries[team]

        def cost(ranges: Ranges) -> int:  # a row costs something even when it sees nothing
            return (self.problem.mask.work(ranges) + count(ranges)) * self.degree

        remaining, row = cost(queries) * units // self.degree, 0
        for start, stop in queries:
            whole = cost(((start, stop),))
            if remaining <= whole:
                ends = range(start, stop + 1)
                return row + bisect_left(ends, remaining, key=lambda end: cost(((ends[0], end),)))
            remaining, row = remaining - whole, row + stop - start
        return row


@lru_cache(maxsize=16)  # the cost model and the builder ask for the same ones
def form_teams(problem: Problem, degree: int) -> Teams:
    return Teams(problem, degree)
