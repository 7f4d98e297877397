"""A rough plan of the busiest rank, from totals alone. Every rank gets the same, and so chooses the same tactic.

It has the real plan's waves, stages and message sizes, but a few large pieces and blocks in place of the many.
"""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from sp_attn.plan.build import read_in_place
from sp_attn.plan.geometry import placement
from sp_attn.plan.geometry.band_mask import BandMask
from sp_attn.plan.geometry.blocks import Block
from sp_attn.plan.geometry.ranges import NOTHING, Range, count, intersect, span, split_evenly
from sp_attn.plan.heads import Share
from sp_attn.plan.model import Piece, Plan, Problem, Reach, Route, Stage, Tactic, Wave
from sp_attn.plan.teams import form_teams

_EXCESS_STEP = 0.05  # to which the busiest team's load over the mean is rounded down


class Load(NamedTuple):
    """The most that any team of `degree` ranks has."""

    ranks: int
    degree: int
    heads: int
    kv_heads: int
    rows: int
    keys: int
    pairs: int  # visible (query, key) pairs
    shifts: int  # distances over which teams need each other's keys
    remote_keys: int  # that it needs of other teams
    same_tokens: bool  # queries and keys have one placement
    in_order: bool  # each rank holds one run, so what ranks send lies in order
    is_full: bool
    is_fragmented: bool

    def for_gather(self) -> "Load":
        """Gather has one stage however many teams it needs, so all such loads are priced, and remembered, as one."""
        return self._replace(shifts=self.ranks - 1 if self.shifts > 1 else self.shifts)

    def stages_of(self, tactic: Tactic) -> int:
        """Beside the team's own."""
        return min(self.shifts, 1) if tactic.strategy == "gather" else self.shifts


def load_of(problem: Problem, degree: int, rounded: bool = False) -> Load:
    """`rounded` loads are equal for problems that are much alike."""
    teams, mask = form_teams(problem, degree), problem.mask
    remote_keys = 0
    for team in range(teams.count) if teams.shifts else ():
        wanted = teams.wanted_keys(team)
        remote_keys = max(remote_keys, count(wanted) - count(intersect(wanted, teams.held_keys(team))))

    def most(amounts: Iterable[int], digits: int) -> int:
        return _rounded_maximum(list(amounts), digits) if rounded else max(amounts)

    # Mixes of documents differ widely in their work, and no two are the same.
    token_digits, work_digits = (2, 2) if mask.is_fragmented else (6, 6)
    return Load(
        ranks=problem.queries.size,
        degree=degree,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        rows=most(map(count, teams.queries), token_digits),
        keys=most(map(count, teams.owned_keys), token_digits),
        pairs=most(map(mask.work, teams.queries), work_digits),
        shifts=len(teams.shifts),
        remote_keys=most([remote_keys], work_digits),
        same_tokens=teams.holds_its_queries_keys,
        in_order=all(len(ranges) <= 1 for ranges in problem.keys.owned),
        is_full=mask.is_full,
        is_fragmented=mask.is_fragmented,
    )


def _rounded_maximum(amounts: list[int], digits: int) -> int:
    """The total keeps only so many binary digits. It is the same for every degree, so degrees still compare fairly."""
    total = sum(amounts)
    if not total:
        return 0
    unit = 2 ** max(total.bit_length() - digits, 0)
    excess = math.floor(max(amounts) * len(amounts) / total / _EXCESS_STEP + 1e-9) * _EXCESS_STEP
    return round(round(total / unit) * unit / len(amounts) * excess)


class Outline:
    """Rough plans for rank 0 of a load. Peer 1 stands for all others in its node, and one more for all beyond."""

    def __init__(self, load: Load, ranks_per_node: int) -> None:
        self.load = load
        self._ranks_per_node = ranks_per_node
        self._rows = max(load.rows, 1)
        self._keys = max(load.keys, 1)
        teams = load.ranks // load.degree
        queries = placement.contiguous(self._rows * teams, load.ranks)
        keys = placement.contiguous(self._keys * teams, load.ranks)
        self._problem = Problem(queries, keys, BandMask(queries.length, keys.length), load.heads, load.kv_heads)
        # Where few keys are remote, few rows see them.
        remote_share = load.remote_keys / (load.remote_keys + self._keys)
        self._remote_rows = max(round(self._rows * min(2 * remote_share, 1)), 1)

    @property
    def density(self) -> float:
        """The visible share of the pairs in its blocks, which are all full."""
        return self.load.pairs / (self._rows * self._keys + self._remote_rows * self.load.remote_keys)

    def plan(self, tactic: Tactic, shares: list[Share], stages: int) -> Plan:
        """With only the first `stages` of a ring's stages."""
        waves = tuple(self._wave(tactic, share, len(shares), stages) for share in shares)
        kv_heads_dealt_once = self.load.kv_heads % tactic.degree == 0
        return Plan(self._problem, 0, waves, kv_heads_dealt_once, read_in_place(self._problem, tactic))

    def _wave(self, tactic: Tactic, share: Share, waves: int, stages: int) -> Wave:
        part = span(share.part) / tactic.degree if share.part else 1
        rows = max(round(self._rows * part), 1)
        remote_rows = max(round(self._remote_rows * part), 1)
        # Documents that are cut between teams give causal blocks and full ones, which do not share a kernel call.
        own_calls = 2 if self.load.is_fragmented and stages else 1
        own = Stage(None, ((0, self._keys),), self._blocks(rows, self._keys, own_calls))
        others = (self._stage(tactic, number, remote_rows, span(share.kv_heads)) for number in range(stages))
        wave = Wave((), None, share.heads, share.kv_heads, ((0, rows),), (own, *others))
        if tactic.degree == 1 == waves:
            return wave

        queries = self._among_team(rows, share.heads, NOTHING)
        if not share.brings_kv:
            inputs: tuple[Route, ...] = (queries,)
        elif self.load.same_tokens and share.part is None:
            inputs = (self._among_team(rows, share.heads, share.kv_heads),)
        else:
            inputs = self._among_team(self._keys, NOTHING, share.kv_heads), queries
        return wave._replace(inputs=inputs, output=queries)

    def _stage(self, tactic: Tactic, number: int, rows: int, kv_heads: int) -> Stage:
        load = self.load
        keys = max(load.remote_keys // load.stages_of(tactic), 1)
        if load.stages_of(tactic) < load.shifts:  # from all at once
            pieces = self._pieces(keys, self._peers(load.ranks), NOTHING, (0, kv_heads))
        else:  # from one peer at a time, at the pace of the slowest link
            pieces = (Piece(min(self._ranks_per_node, load.ranks - 1), ((0, keys),), NOTHING, (0, kv_heads)),)
        sends = pieces
        if not load.is_full:  # each stage then takes other rows, and so a pack of its own
            sends = tuple(piece._replace(rows=((number, number + count(piece.rows)),)) for piece in pieces)
        route = Route(sends, pieces, keys, 0, kv_heads, Reach(load.ranks, dense=tactic.strategy == "gather"))
        # A rank's early and late queries see different amounts of the gathered keys, and so take a call each.
        sees_unevenly = load.is_fragmented or (tactic.strategy == "gather" and not (load.is_full or load.in_order))
        return Stage(route, ((0, keys),), self._blocks(rows, keys, 2 if sees_unevenly else 1))

    @staticmethod
    def _blocks(rows: int, keys: int, calls: int) -> tuple[Block, ...]:
        return tuple(Block(start, stop, 0, keys) for start, stop in split_evenly(rows, min(calls, rows)))

    def _among_team(self, rows: int, heads: Range, kv_heads: Range) -> Route:
        degree = self.load.degree
        pieces = self._pieces(rows, {0: 1} | self._peers(degree), (0, span(heads)), (0, span(kv_heads)))
        return Route(pieces, pieces, rows, span(heads), span(kv_heads), Reach(degree))

    def _peers(self, ranks: int) -> dict[int, int]:
        """For how many of the first `ranks` each peer stands."""
        in_node = min(ranks, self._ranks_per_node)
        return {peer: weight for peer, weight in ((1, in_node - 1), (self._ranks_per_node, ranks - in_node)) if weight}

    def _pieces(self, rows: int, weights: dict[int, int], heads: Range, kv_heads: Range) -> tuple[Piece, ...]:
        total = sum(weights.values())
        runs = list(pairwise(rows * before // total for before in accumulate(weights.values(), initial=0)))
        if not self.load.in_order:
            runs = [(rows - stop, rows - start) for start, stop in runs]
        return tuple(Piece(peer, (run,), heads, kv_heads) for peer, run in zip(weights, runs, strict=True))
