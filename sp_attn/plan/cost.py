"""Predicting how long a schedule takes on the busiest rank. Every rank gets the same answer."""

import math
from typing import NamedTuple

from sp_attn.links import Links
from sp_attn.plan.heads import IDLE, Share, deal_heads
from sp_attn.plan.model import Problem, Schedule
from sp_attn.plan.teams import form_teams
from sp_attn.ranges import count, intersect, span


class Hardware(NamedTuple):
    flops: float  # of the attention kernel, per second
    memory_bandwidth: float  # bytes per second
    processors: int  # query tiles computed at once
    launch: float  # host seconds per kernel call or exchange


GPU = Hardware(flops=680e12, memory_bandwidth=2.7e12, processors=132, launch=60e-6)  # an H100
CPU = Hardware(flops=100e9, memory_bandwidth=10e9, processors=1, launch=200e-6)

_TILE_ROWS = 128
_BACKWARD_COMPUTE = 3.1  # in forwards: 2.5 times the work, on slower kernels


class Sizes(NamedTuple):
    """What the cost depends on beside the problem."""

    batch: int
    head_dim: int
    value_dim: int
    itemsize: int
    backward: bool
    hardware: Hardware
    links: Links


class Estimate(NamedTuple):
    seconds: float
    compute_seconds: float
    kv_bytes: int  # of other teams' K/V held at once


class CostModel:
    """The busiest team's totals for one degree, from which any schedule of that degree is estimated."""

    def __init__(self, problem: Problem, degree: int, sizes: Sizes) -> None:
        self.problem, self.degree, self.sizes = problem, degree, sizes
        teams = form_teams(problem, degree)
        self.work = max(problem.mask.work(queries) for queries in teams.queries)
        self.rows = max(map(count, teams.queries))
        self.keys = max(map(count, teams.owned_keys))
        self.stages = len(teams.shifts)
        self.remote_keys, self.remote_share = 0, 0.0
        for team in range(teams.count) if self.stages else ():
            seen = teams.seen_keys(team)
            remote = count(seen) - count(intersect(seen, teams.held_keys(team)))
            if remote > self.remote_keys:
                self.remote_keys, self.remote_share = remote, remote / count(seen)
        row_bytes = sizes.batch * sizes.itemsize
        self.q_bytes, self.out_bytes = (
            row_bytes * sizes.head_dim,
            row_bytes * sizes.value_dim,
        )  # per row and head
        self.kv_bytes = self.q_bytes + self.out_bytes

    def estimate(self, schedule: Schedule) -> Estimate:
        dealt = deal_heads(self.problem.heads, self.problem.kv_heads, schedule)
        # Members differ little, so the first and the one with the most waves stand for all.
        members = {dealt[0], min(dealt, key=lambda shares: shares.count(IDLE))}
        return max(self._member(schedule, [share for share in shares if share != IDLE]) for shares in members)

    def _member(self, schedule: Schedule, shares: list[Share]) -> Estimate:
        seconds, compute = self._pass(schedule, shares, backward=False)
        if self.sizes.backward:
            more_seconds, more_compute = self._pass(schedule, shares[::-1], backward=True)
            seconds, compute = seconds + more_seconds, compute + more_compute
        held = self.remote_keys if schedule.strategy == "gather" else min(self.remote_keys, 2 * self.keys)
        return Estimate(seconds, compute, held * self.kv_bytes * max(span(share.kv_heads) for share in shares))

    def _pass(self, schedule: Schedule, shares: list[Share], backward: bool) -> tuple[float, float]:
        """Play the pipeline: the link carries wave i+1 in, and wave i-1 out, while wave i computes."""
        hardware = self.sizes.hardware
        link = device = copies = compute = launches = outgoing = 0.0
        for share in shares:
            heads, kv_heads = span(share.heads), span(share.kv_heads)
            part = span(share.part) / self.degree if share.part else 1.0
            inputs = self.rows * part * heads * self.q_bytes + share.brings_kv * self.keys * kv_heads * self.kv_bytes
            output = self.rows * part * heads * self.out_bytes
            if self.degree == 1:
                inputs = output = 0.0
            inputs, output = (output, inputs) if backward else (inputs, output)
            link += self._team_seconds(inputs)
            arrived = link
            link = max(link, device) + outgoing
            attend = self._attend_seconds(heads, part) * (_BACKWARD_COMPUTE if backward else 1)
            stages = min(self.stages, 1) if schedule.strategy == "gather" else self.stages
            device = max(device, arrived) + self._staged_seconds(attend, stages, share, part, backward)
            outgoing = self._team_seconds(output)
            compute += attend
            copies += 2 * (inputs + output) / hardware.memory_bandwidth
            launches += 1 + 3 * stages + (self.degree > 1) * (3 + (share.part is not None and share.brings_kv))
        return max(max(link, device) + outgoing + copies, launches * hardware.launch), compute

    def _attend_seconds(self, heads: int, part: float) -> float:
        sizes, hardware = self.sizes, self.sizes.hardware
        seconds = 2 * (sizes.head_dim + sizes.value_dim) * self.work * part * heads * sizes.batch / hardware.flops
        rounds = max(math.ceil(self.rows * part / _TILE_ROWS) * heads * sizes.batch, 1) / hardware.processors
        # Equal tiles leave the last round part empty; unequal ones are packed, longest first.
        return seconds * (math.ceil(rounds) if self.problem.mask.is_full else max(rounds + 0.1, 1)) / rounds

    def _staged_seconds(self, attend: float, stages: int, share: Share, part: float, backward: bool) -> float:
        """Attention with K/V from other teams: the first stage's transfer hides behind the local blocks."""
        if not stages:
            return attend
        size, links = self.problem.queries.size, self.sizes.links
        received = self.remote_keys * span(share.kv_heads) * self.kv_bytes / stages
        if stages > 1:  # a ring moves at the pace of its slowest link
            between = float(size > links.ranks_per_node)
        else:
            between = max(size - max(links.ranks_per_node, self.degree), 0) / (size - self.degree)
        transfer = self._link_seconds(received, between)
        merged = self.rows * part * span(share.heads) * self.out_bytes * (5 if stages > 1 else 3)
        copies = (merged * self.remote_share + 2 * received) / self.sizes.hardware.memory_bandwidth
        stage = attend * self.remote_share / stages + copies
        local = attend * (1 - self.remote_share)
        if backward:  # gradients return along the same links
            return max(local, transfer) + (stages - 1) * max(stage, 2 * transfer) + stage + transfer
        return max(local, transfer) + (stages - 1) * max(stage, transfer) + stage

    def _team_seconds(self, parcel_bytes: float) -> float:
        if self.degree == 1:
            return 0.0
        node = self.sizes.links.ranks_per_node
        between = max(self.degree - node, 0) / (self.degree - 1)
        return self._link_seconds(parcel_bytes * (self.degree - 1) / self.degree, between)

    def _link_seconds(self, size: float, between: float) -> float:
        """`between` is the share of the bytes that leave the node."""
        links = self.sizes.links
        legs = ((links.intra, 1 - between), (links.inter, between))
        return max(link.latency + size * share / link.bandwidth for link, share in legs if share)
