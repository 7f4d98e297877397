"""Building one rank's plan."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from sp_attn.plan.blocks import find_blocks
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import NOTHING, Buffer, Range, Ranges, count, intersect, span, union
from sp_attn.plan.heads import IDLE, Share, deal_heads
from sp_attn.plan.model import Piece, Plan, Problem, Route, Schedule, Stage, Wave
from sp_attn.plan.teams import Teams, form_teams


class _Order(NamedTuple):
    """What a member asks of its team in one exchange."""

    placement: Placement
    positions: Ranges
    heads: tuple[Range, Range, Range]  # of q, k and v


def build_plan(problem: Problem, schedule: Schedule, rank: int) -> Plan:
    builder = _Builder(form_teams(problem, schedule.degree), schedule, rank)
    waves = tuple(builder.wave(index) for index in range(len(builder.shares[0])))
    sent = [piece for wave in waves for route in wave.inputs for piece in route.sends]
    kv_cells = sum(count(piece.rows) * span(piece.heads[1]) for piece in sent)
    kv_copies = sum(span(share.kv_heads) for shares in builder.shares for share in shares if share.brings_kv)
    covers_keys = kv_copies == problem.kv_heads and kv_cells == problem.keys.local_lengths[rank] * kv_copies
    return Plan(waves, covers_queries=not problem.queries.replicated, covers_keys=covers_keys)


def build_decode_plan(problem: Problem, rank: int) -> Plan:
    """All queries against this rank's own keys, which its one stage counts from 0."""
    queries, keys = union([(0, problem.queries.length)]), problem.keys.owned[rank]
    stage = Stage(None, union([(0, count(keys))]), find_blocks(problem.mask, queries, keys))
    wave = Wave((), None, (0, problem.heads), (0, problem.kv_heads), queries, (stage,))
    return Plan((wave,), covers_queries=True, covers_keys=True)


class _Builder:
    def __init__(self, teams: Teams, schedule: Schedule, rank: int) -> None:
        self.teams, self.problem, self.schedule, self.rank = teams, teams.problem, schedule, rank
        self.team, self.member = divmod(rank, schedule.degree)
        self.shares = deal_heads(self.problem.heads, self.problem.kv_heads, schedule)
        # Waves mostly differ in their heads alone, so the work on positions is done once.
        self._stages = cache(self._stages)  # type: ignore[method-assign]
        self._rows = cache(_rows)

    def wave(self, index: int) -> Wave:
        share = self.shares[self.member][index]
        queries = self._queries(self.rank, index)
        stages = self._stages(queries, share.part, self._keys(self.member, share), span(share.kv_heads))
        if self.schedule.degree == 1 and len(self.shares[0]) == 1 and not self.problem.queries.replicated:
            return Wave((), None, share.heads, share.kv_heads, queries, stages)
        orders = [self._orders(member, index) for member in range(self.schedule.degree)]
        inputs = tuple(self._input_route(turn) for turn in zip_longest(*orders))
        return Wave(inputs, self._output_route(index), share.heads, share.kv_heads, queries, stages)

    def _queries(self, rank: int, index: int) -> Ranges:
        team, member = divmod(rank, self.schedule.degree)
        share = self.shares[member][index]
        return () if share == IDLE else self.teams.part(team, share.part)

    def _keys(self, member: int, share: Share) -> Ranges:
        """The team's keys that a member holds while it works on `share`."""
        if share == IDLE:
            return ()
        held = self.teams.held_keys(self.team)
        if self.teams.count > 1 or self.schedule.degree == 1:  # other teams may need any of them
            return held
        parts = {other.part for other in self.shares[member] if other.kv_heads == share.kv_heads}
        return intersect(held, union(run for part in parts for run in self.teams.seen_keys(self.team, part)))

    def _orders(self, member: int, index: int) -> list[_Order]:
        """One order where q, k and v are the same tokens, else two. How many must not depend on the team."""
        share, (queries, keys, *_) = self.shares[member][index], self.problem
        if share == IDLE:
            return []
        positions = self.teams.part(self.team, share.part)
        for_q = _Order(queries, positions, (share.heads, NOTHING, NOTHING))
        if not share.brings_kv:
            return [for_q]
        if queries == keys and share.part is None and (self.teams.count == 1 or not queries.replicated):
            return [_Order(queries, positions, (share.heads, share.kv_heads, share.kv_heads))]
        return [_Order(keys, self._keys(member, share), (NOTHING, share.kv_heads, share.kv_heads)), for_q]

    def _input_route(self, orders: Sequence[_Order | None]) -> Route:
        def offered(order: _Order, sender: int, receiver: int) -> Ranges:  # replicated tokens never travel
            return order.placement.held(sender) if sender == receiver else order.placement.owned[sender]

        team, me = self.teams.members(self.team), self.rank
        sends = [
            Piece(
                peer,
                self._rows(order.placement.held(me), offered(order, me, peer), order.positions),
                order.heads,
            )
            for peer, order in zip(team, orders, strict=True)
            if order
        ]
        mine = orders[self.member] or _Order(self.problem.queries, (), (NOTHING, NOTHING, NOTHING))
        receives = [(peer, self._rows(mine.positions, offered(mine, peer, me), mine.positions)) for peer in team]
        collective = len(team) > 1 and any(order.placement.is_sharded for order in orders if order)
        return _route(sends, receives, mine.positions, mine.heads, collective)

    def _output_route(self, index: int) -> Route:
        """Laid out as dout travels: every holder of a row, so all ranks for a replicated one, to its computer."""
        placement, degree = self.problem.queries, self.schedule.degree
        peers = range(placement.size) if placement.replicated else self.teams.members(self.team)
        held, mine = placement.held(self.rank), self._queries(self.rank, index)
        sends = [
            Piece(
                peer,
                self._rows(held, held, self._queries(peer, index)),
                (self.shares[peer % degree][index].heads,),
            )
            for peer in peers
        ]
        receives = [(peer, self._rows(mine, placement.held(peer), mine)) for peer in peers]
        heads = self.shares[self.member][index].heads
        return _route(sends, receives, mine, (heads,), collective=len(peers) > 1)

    def _stages(self, queries: Ranges, part: Range | None, keys: Ranges, kv_heads: int) -> tuple[Stage, ...]:
        teams, mask = self.teams, self.problem.mask
        heads = ((0, kv_heads),) * 2

        def wanted(by: int, of: int) -> Ranges:
            return intersect(teams.seen_keys(by, part), teams.owned_keys[of]) if kv_heads else ()

        def partners(shifts: Iterable[int]) -> list[tuple[int, int]]:  # (team, its member with my heads)
            others = sorted((self.team + shift) % teams.count for shift in shifts)
            return [(team, team * teams.degree + self.member) for team in others]

        stages = [Stage(None, keys, find_blocks(mask, queries, keys))]
        at_once = self.schedule.strategy == "gather" and teams.shifts
        for shifts in [teams.shifts] if at_once else [[shift] for shift in teams.shifts]:
            sends = [
                Piece(peer, self._rows(keys, keys, wanted(team, self.team)), heads) for team, peer in partners(shifts)
            ]
            arriving = [(peer, wanted(self.team, team)) for team, peer in partners(-shift for shift in shifts)]
            parcel = Buffer(union(run for _, ranges in arriving for run in ranges))
            receives = [(peer, parcel.rows_of(ranges)) for peer, ranges in arriving]
            route = _route(sends, receives, parcel.positions, heads, collective=True)
            stages.append(Stage(route, parcel.positions, find_blocks(mask, queries, parcel.positions)))
        return tuple(stages)


def _rows(buffer: Ranges, offered: Ranges, wanted: Ranges) -> Ranges:
    """Where the positions that are both offered and wanted lie in a buffer."""
    return Buffer(buffer).rows_of(intersect(offered, wanted))


def _route(
    sends: Iterable[Piece],
    receives: Iterable[tuple[int, Ranges]],
    positions: Ranges,
    heads: Sequence[Range],
    collective: bool,
) -> Route:
    all_heads = tuple((0, span(run)) for run in heads)
    return Route(
        tuple(piece for piece in sends if piece.rows),
        tuple(Piece(peer, rows, all_heads) for peer, rows in receives if rows),
        count(positions),
        tuple(map(span, heads)),
        collective,
    )
