"""Finding one rank's routes and blocks."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import NOTHING, Range, Ranges, RowIndex, count, intersect, span, union
from sp_attn.plan.heads import IDLE, Share, deal_heads
from sp_attn.plan.model import Piece, Plan, Problem, Reach, Route, Stage, Tactic, Wave
from sp_attn.plan.teams import Teams, form_teams


class _Order(NamedTuple):
    """What a member asks of its team in one exchange."""

    placement: Placement
    positions: Ranges
    heads: Range
    kv_heads: Range


def build_plan(problem: Problem, tactic: Tactic, rank: int) -> Plan:
    builder = _Builder(form_teams(problem, tactic.degree), tactic, rank)
    waves = tuple(builder.wave(index) for index in range(len(builder.shares[0])))

    sent = [piece for wave in waves for route in wave.inputs for piece in route.sends]
    kv_cells = sum(count(piece.rows) * span(piece.kv_heads) for piece in sent)
    kv_copies = sum(span(share.kv_heads) for shares in builder.shares for share in shares if share.brings_kv)
    covers_keys = kv_copies == problem.kv_heads and kv_cells == problem.keys.local_lengths[rank] * kv_copies
    return Plan(problem, rank, waves, covers_keys, read_in_place(problem, tactic))


def read_in_place(problem: Problem, tactic: Tactic) -> tuple[str, ...]:
    placements = {"q": problem.queries, "gate": problem.queries, "k": problem.keys, "v": problem.keys}
    return tuple(name for name, placement in placements.items() if tactic.degree == 1 or not placement.is_sharded)


def build_decode_plan(problem: Problem, rank: int) -> Plan:
    """All queries come to every rank and meet its own keys, which its one stage counts from 0."""
    placement, heads = problem.queries, (0, problem.heads)
    peers, everyone = range(placement.size), Reach(placement.size)
    queries, held = union([(0, placement.length)]), placement.held(rank)
    keys = problem.keys.owned[rank]

    inputs: tuple[Route, ...] = ()
    if placement.is_sharded:
        sends = [Piece(peer, _rows(held, _offered(placement, rank, peer), queries), heads, NOTHING) for peer in peers]
        receives = [(peer, _offered(placement, peer, rank)) for peer in peers]
        inputs = (_route(sends, receives, queries, heads, NOTHING, everyone),)
    sends = [Piece(peer, union([(0, count(held))]), heads, NOTHING) for peer in peers]
    output = _route(sends, [(peer, placement.held(peer)) for peer in peers], queries, heads, NOTHING, everyone)
    stage = _stage(problem.mask, None, queries, keys)._replace(keys=union([(0, count(keys))]))
    return Plan(problem, rank, (Wave(inputs, output, heads, (0, problem.kv_heads), queries, (stage,)),))


class _Builder:
    def __init__(self, teams: Teams, tactic: Tactic, rank: int) -> None:
        self.teams = teams
        self.problem = teams.problem
        self.tactic = tactic
        self.rank = rank
        self.team, self.member = divmod(rank, tactic.degree)
        self.shares = deal_heads(self.problem.heads, self.problem.kv_heads, tactic)
        # Waves mostly differ in their heads alone, so the work on positions is done once.
        self._known_stages: dict[tuple, tuple[Stage, ...]] = {}
        self._rows = cache(_rows)

    def wave(self, index: int) -> Wave:
        share = self.shares[self.member][index]
        queries = self._queries(self.rank, index)
        kind = queries, share.part, self._keys(self.member, share), span(share.kv_heads)
        if kind not in self._known_stages:
            self._known_stages[kind] = self._stages(*kind)
        stages = self._known_stages[kind]
        if self.tactic.degree == 1 and len(self.shares[0]) == 1 and not self.problem.queries.replicated:
            return Wave((), None, share.heads, share.kv_heads, queries, stages)
        orders = [self._orders(member, index) for member in range(self.tactic.degree)]
        inputs = tuple(self._input_route(turn) for turn in zip_longest(*orders))
        return Wave(inputs, self._output_route(index), share.heads, share.kv_heads, queries, stages)

    def _queries(self, rank: int, index: int) -> Ranges:
        team, member = divmod(rank, self.tactic.degree)
        share = self.shares[member][index]
        return () if share == IDLE else self.teams.part(team, share.part)

    def _keys(self, member: int, share: Share) -> Ranges:
        """The team's keys that a member holds while it works on `share`."""
        if share == IDLE:
            return ()
        held = self.teams.held_keys(self.team)
        if self.teams.count > 1 or self.tactic.degree == 1:  # other teams may need any of them
            return held
        parts = {other.part for other in self.shares[member] if other.kv_heads == share.kv_heads}
        if None in parts and self.teams.holds_its_queries_keys:  # they come with the queries, seen or not
            return held
        seen = [run for part in parts for run in self.problem.mask.seen_by(self.teams.part(self.team, part))]
        return intersect(held, union(seen))

    def _orders(self, member: int, index: int) -> list[_Order]:
        """One order where q, k and v are the same tokens, else two. How many must not depend on the team."""
        share = self.shares[member][index]
        if share == IDLE:
            return []
        queries = self.problem.queries
        for_q = _Order(queries, self.teams.part(self.team, share.part), share.heads, NOTHING)
        if not share.brings_kv:
            return [for_q]
        same_tokens = self.teams.holds_its_queries_keys and (self.teams.count == 1 or not queries.replicated)
        if same_tokens and share.part is None:
            return [for_q._replace(kv_heads=share.kv_heads)]
        return [_Order(self.problem.keys, self._keys(member, share), NOTHING, share.kv_heads), for_q]

    def _input_route(self, orders: Sequence[_Order | None]) -> Route:
        team, me = self.teams.members(self.team), self.rank
        sends = []
        for peer, order in zip(team, orders, strict=True):
            if order:
                rows = self._rows(order.placement.held(me), _offered(order.placement, me, peer), order.positions)
                sends.append(Piece(peer, rows, order.heads, order.kv_heads))
        mine = orders[self.member] or _Order(self.problem.queries, (), NOTHING, NOTHING)
        wanted = mine.positions
        receives = [(peer, self._rows(wanted, _offered(mine.placement, peer, me), wanted)) for peer in team]
        travels = any(order.placement.is_sharded for order in orders if order)
        return _route(sends, receives, wanted, mine.heads, mine.kv_heads, Reach(len(team) if travels else 1))

    def _output_route(self, index: int) -> Route:
        """Laid out as dout travels: every holder of a row, so all ranks for a replicated one, to its computer."""
        placement = self.problem.queries
        peers = range(placement.size) if placement.replicated else self.teams.members(self.team)
        held = placement.held(self.rank)
        sends = []
        for peer in peers:
            heads = self.shares[peer % self.tactic.degree][index].heads
            sends.append(Piece(peer, self._rows(held, held, self._queries(peer, index)), heads, NOTHING))
        mine = self._queries(self.rank, index)
        receives = [(peer, self._rows(mine, placement.held(peer), mine)) for peer in peers]
        return _route(sends, receives, mine, self.shares[self.member][index].heads, NOTHING, Reach(len(peers)))

    def _stages(self, queries: Ranges, part: Range | None, keys: Ranges, kv_heads: int) -> tuple[Stage, ...]:
        teams, mask = self.teams, self.problem.mask

        def wanted(by: int, of: int) -> Ranges:
            return intersect(teams.wanted_keys(by, part), teams.owned_keys[of]) if kv_heads else ()

        def partners(shifts: Iterable[int]) -> list[tuple[int, int]]:  # (team, its member with my heads)
            others = sorted((self.team + shift) % teams.count for shift in shifts)
            return [(team, team * teams.degree + self.member) for team in others]

        own_rows = RowIndex(keys)
        stages = [_stage(mask, None, queries, keys)]
        at_once = self.tactic.strategy == "gather" and teams.shifts
        for shifts in [teams.shifts] if at_once else [[shift] for shift in teams.shifts]:
            sends = [
                Piece(peer, own_rows.rows_of(intersect(keys, wanted(team, self.team))), NOTHING, (0, kv_heads))
                for team, peer in partners(shifts)
            ]
            arriving = [(peer, wanted(self.team, team)) for team, peer in partners(-shift for shift in shifts)]
            arrived = RowIndex(union(run for _, ranges in arriving for run in ranges))
            receives = [(peer, arrived.rows_of(ranges)) for peer, ranges in arriving]
            size = self.problem.queries.size
            reach = Reach(size, dense=len(shifts) == size - 1)
            route = _route(sends, receives, arrived.positions, NOTHING, (0, kv_heads), reach)
            stages.append(_stage(mask, route, queries, arrived.positions))
        return tuple(stages)


def _stage(mask: Mask, route: Route | None, queries: Ranges, keys: Ranges) -> Stage:
    return Stage(route, keys, mask.blocks(queries, keys), mask.patterned(queries, keys))


def _offered(placement: Placement, sender: int, receiver: int) -> Ranges:
    """Replicated tokens never travel."""
    return placement.held(sender) if sender == receiver else placement.owned[sender]


def _rows(held: Ranges, offered: Ranges, wanted: Ranges) -> Ranges:
    """Where the positions that are both offered and wanted lie in a tensor that holds `held`."""
    return RowIndex(held).rows_of(intersect(offered, wanted))


def _route(
    sends: Iterable[Piece],
    receives: Iterable[tuple[int, Ranges]],
    positions: Ranges,
    heads: Range,
    kv_heads: Range,
    reach: Reach,
) -> Route:
    """`positions`, `heads` and `kv_heads` are what the new tensors hold."""
    return Route(
        sends=tuple(piece for piece in sends if piece.rows),
        receives=tuple(Piece(peer, rows, (0, span(heads)), (0, span(kv_heads))) for peer, rows in receives if rows),
        rows=count(positions),
        heads=span(heads),
        kv_heads=span(kv_heads),
        reach=reach,
    )
