"""Predicting how long a schedule takes on the busiest rank. Every rank gets the same answer."""

import math
from typing import NamedTuple

from sp_attn.links import Links
from sp_attn.plan.geometry.ranges import count, intersect, span
from sp_attn.plan.heads import IDLE, Share, deal_heads
from sp_attn.plan.model import SMS_FOR_NCCL, Problem, Schedule
from sp_attn.plan.teams import form_teams


class Hardware(NamedTuple):
    flops: float  # of the attention kernel, per second
    memory_bandwidth: float  # bytes per second
    processors: int  # query tiles computed at once
    ramp: float  # device seconds that a kernel call loses at its start and end
    kernel_call: float  # host seconds
    merge: float
    message: float  # with its pack and unpack


# An H100 in a slow host, as measured in replay.
GPU = Hardware(720e12, 2.7e12, processors=132, ramp=8e-6, kernel_call=120e-6, merge=60e-6, message=135e-6)
CPU = Hardware(100e9, 10e9, processors=1, ramp=0.0, kernel_call=100e-6, merge=50e-6, message=300e-6)

_TILE_ROWS = 128
_IDLE_SM_COST = 0.6  # attention is bound by power, so busy SMs clock higher while others idle
_BACKWARD_COMPUTE = 3.4  # in forwards: 2.5 times the work, on slower kernels
_BACKWARD_HOST = 6  # in forwards
_CALLS_FOR_DOCUMENTS = 2.5  # per stage: causal and full blocks go in separate calls


class Sizes(NamedTuple):
    """What the cost depends on beside the problem."""

    batch: int
    head_dim: int
    value_dim: int
    itemsize: int
    backward: bool
    hardware: Hardware
    links: Links
    kept_share: float = 1.0  # of the visible pairs, which sparse attention computes
    gated: bool = False


class Estimate(NamedTuple):
    seconds: float
    compute_seconds: float
    kv_bytes: int  # of other teams' K/V held at once
    peak_bytes: int  # that a call adds to its inputs, roughly


class _Wave(NamedTuple):
    """Seconds."""

    inputs: float  # on the link
    output: float
    transfer: float  # of one stage's K/V
    local: float  # on the device
    stage: float
    copies: float
    host: float


class CostModel:
    """The busiest team's totals for one degree, from which any schedule of that degree is estimated."""

    def __init__(self, problem: Problem, degree: int, sizes: Sizes) -> None:
        self.problem, self.degree, self.sizes = problem, degree, sizes
        teams = form_teams(problem, degree)
        self.work = max(problem.mask.work(queries) for queries in teams.queries) * sizes.kept_share
        self.rows = max(map(count, teams.queries))
        self.keys = max(map(count, teams.owned_keys))
        self.shifts = len(teams.shifts)
        self.remote_keys, self.remote_share = 0, 0.0
        for team in range(teams.count) if self.shifts else ():
            seen = teams.seen_keys(team)
            remote = count(seen) - count(intersect(seen, teams.held_keys(team)))
            if remote > self.remote_keys:
                self.remote_keys, self.remote_share = remote, remote / count(seen)
        # Bytes per row and head.
        self.q_bytes, self.out_bytes = (sizes.batch * sizes.itemsize * dim for dim in (sizes.head_dim, sizes.value_dim))
        self.kv_bytes = self.q_bytes + self.out_bytes
        self.q_bytes *= 1 + sizes.gated

    def estimate(self, schedule: Schedule) -> Estimate:
        dealt = deal_heads(self.problem.heads, self.problem.kv_heads, schedule)
        # Members differ little, so the first and the one with the most waves stand for all.
        members = {dealt[0], min(dealt, key=lambda shares: shares.count(IDLE))}
        return max(self._member(schedule, [share for share in shares if share != IDLE]) for shares in members)

    def _member(self, schedule: Schedule, shares: list[Share]) -> Estimate:
        gathers = schedule.strategy == "gather"
        stages = min(self.shifts, 1) if gathers else self.shifts
        device = host = compute = 0.0
        for backward in (False, True)[: 1 + self.sizes.backward]:
            alternates = self.degree > 1 and not stages and not backward
            attend = self._attend_seconds(shares, alternates, overlapped=len(shares) > 1 or stages > 0)
            attend = [seconds * (_BACKWARD_COMPUTE if backward else 1) for seconds in attend]
            waves = [self._wave(*pair, stages, backward) for pair in zip(shares, attend, strict=True)]
            device += _play(waves[::-1] if backward else waves, stages, backward, ahead=stages == 1 == self.degree)
            if self.degree == 1 < len(shares):  # no exchange joins the waves' results, so copies do
                copied = sum(self._parcel_bytes(share)[0 if backward else 1] for share in shares)
                device += 2 * copied / self.sizes.hardware.memory_bandwidth
            host += sum(wave.host for wave in waves)
            compute += sum(attend)
        held = self.remote_keys * min(len(shares), 2) if gathers else min(self.remote_keys, 2 * self.keys)
        kv_bytes = held * self.kv_bytes * max(span(share.kv_heads) for share in shares)
        peak = self._peak_bytes(shares, kv_bytes, stages)
        # A soft maximum: a host that only just keeps ahead of the device often does not.
        return Estimate((device**8 + host**8) ** (1 / 8), compute, kv_bytes, peak)

    def _parcel_bytes(self, share: Share) -> tuple[float, float]:
        """Of a wave's inputs and its output."""
        cells = self.rows * self._part(share) * span(share.heads)
        kv = share.brings_kv * self.keys * span(share.kv_heads) * self.kv_bytes
        return cells * self.q_bytes + kv, cells * self.out_bytes

    def _peak_bytes(self, shares: list[Share], kv_bytes: int, stages: int) -> int:
        inputs, outputs = zip(*map(self._parcel_bytes, shares), strict=True)
        widening = max(4 / self.sizes.itemsize, 1)  # sums are in fp32
        # K/V that leave take as much as those that arrive, except that a ring sends one block again and again.
        in_stages = kv_bytes * (1.5 if stages > 1 else 2) + max(outputs) * (widening + 1 if stages > 1 else stages)
        if self.degree > 1:  # all waves are packed at the start, and two arrive
            peak = max(sum(inputs) + sum(inputs[:2]) + outputs[0], 3 * sum(outputs)) + in_stages
        else:
            peak = max(sum(outputs) + in_stages, sum(outputs) * min(len(shares), 2))
        if self.sizes.backward:  # what is kept, the gradients, and their sums and messages
            kept = (sum(inputs) + sum(outputs)) * (self.degree > 1)
            in_stages = 2 * in_stages + kv_bytes * (stages > 1 or self.degree > 1)
            peak = max(peak, kept + sum(outputs) + sum(inputs) + max(inputs) * (widening if stages else 2) + in_stages)
        return int(peak)

    def _part(self, share: Share) -> float:
        return span(share.part) / self.degree if share.part else 1.0

    def _attend_seconds(self, shares: list[Share], alternates: bool, overlapped: bool) -> list[float]:
        """On alternating streams the next wave fills a last round, so all waves count as one kernel."""
        sizes, hardware = self.sizes, self.sizes.hardware
        per_head = 2 * (sizes.head_dim + sizes.value_dim) * self.work * sizes.batch / hardware.flops
        processors = max(hardware.processors - SMS_FOR_NCCL * overlapped, 1)
        tiles = [math.ceil(self.rows * self._part(s) / _TILE_ROWS) * span(s.heads) * sizes.batch for s in shares]

        def slowdown(tiles: int) -> float:
            # Equal tiles leave the last round part empty; unequal ones are packed, longest first.
            rounds = max(tiles, 1) / processors
            taken = math.ceil(rounds) if self.problem.mask.is_full or self.shifts else max(rounds + 0.1, 1)
            return 1 + _IDLE_SM_COST * (taken * hardware.processors / max(tiles, 1) - 1)

        return [
            per_head * span(share.heads) * self._part(share) * slowdown(sum(tiles) if alternates else own)
            for share, own in zip(shares, tiles, strict=True)
        ]

    def _wave(self, share: Share, attend: float, stages: int, backward: bool) -> _Wave:
        hardware, kv_heads = self.sizes.hardware, span(share.kv_heads)
        inputs, output = self._parcel_bytes(share)
        received = self.remote_keys * kv_heads * self.kv_bytes / max(stages, 1)
        # Passes over memory: a sum in fp32 takes five times a tensor's bytes, a merge three, a pack two.
        merged = (5 if backward else 3) * output * min(self.remote_share * 2, 1) + received * (
            9 if backward else 2 + 2 * (stages == 1)
        )
        dealt = self.degree > 1
        messages = dealt * (2 + (share.part is not None and share.brings_kv)) + stages
        calls = _CALLS_FOR_DOCUMENTS if self.problem.mask.documents and stages else 1
        host = messages * hardware.message + calls * ((1 + stages) * hardware.kernel_call + stages * hardware.merge)
        inputs, output = (output, inputs) if backward else (inputs, output)
        return _Wave(
            inputs=self._team_seconds(inputs),
            output=self._team_seconds(output),
            transfer=self._stage_seconds(received, stages),
            local=attend * (1 - self.remote_share) + hardware.ramp,
            stage=attend * self.remote_share / max(stages, 1) + hardware.ramp + merged / hardware.memory_bandwidth,
            copies=dealt * 2 * (inputs + output) / hardware.memory_bandwidth,
            host=host * (_BACKWARD_HOST if backward else 1),
        )

    def _team_seconds(self, parcel_bytes: float) -> float:
        if self.degree == 1:
            return 0.0
        between = max(self.degree - self.sizes.links.ranks_per_node, 0) / (self.degree - 1)
        return self._link_seconds(parcel_bytes * (self.degree - 1) / self.degree, between)

    def _stage_seconds(self, received: float, stages: int) -> float:
        size, node = self.problem.queries.size, self.sizes.links.ranks_per_node
        if not stages:
            return 0.0
        if stages == self.shifts:  # one peer at a time, at the pace of the slowest link
            return self._link_seconds(received, float(size > node))
        return self._link_seconds(received, max(size - node, 0) / (size - 1))

    def _link_seconds(self, size: float, between: float) -> float:
        """`between` is the share of the bytes that leave the node."""
        legs = ((self.sizes.links.intra, 1 - between), (self.sizes.links.inter, between))
        return max(link.latency + size * share / link.bandwidth for link, share in legs if share)


def decode_seconds(problem: Problem, sizes: Sizes, message_bytes: int) -> float:
    """All queries against the keys of the rank that has most of those seen, and then the exchange of results."""
    hardware, rows = sizes.hardware, problem.queries.length
    seen = problem.mask.seen_by(((0, rows),) if rows else ())
    keys = max(count(intersect(seen, owned)) for owned in problem.keys.owned)
    per_head = keys * sizes.batch * (sizes.head_dim + sizes.value_dim)
    attend = max(
        2 * per_head * rows * problem.heads / hardware.flops,
        per_head * problem.kv_heads * sizes.itemsize / hardware.memory_bandwidth,
    )
    link = sizes.links.intra if problem.queries.size <= sizes.links.ranks_per_node else sizes.links.inter
    host = hardware.kernel_call + hardware.merge + hardware.message * (1 + problem.queries.is_sharded)
    return max(attend + link.latency + message_bytes / link.bandwidth, host)


def _play(waves: list[_Wave], stages: int, backward: bool, ahead: bool) -> float:
    """The runners' order of work, on one device and one link that carries a message at a time."""
    link = device = 0.0

    def send(seconds: float) -> float:
        nonlocal link
        if not seconds:
            return device
        link = max(link, device) + seconds
        return link

    arrivals = [send(wave.inputs) for wave in waves[:2]]
    gathered = [send(waves[0].transfer)] if ahead else []
    for index, wave in enumerate(waves):
        device = max(device, arrivals[index])
        if stages:
            gathered += [send(later.transfer) for later in waves[index + ahead : index + ahead + 1]]
        device += wave.local
        if stages:
            device = max(device, gathered[index])
            if stages > 1:  # in the backward, gradients return along the same link
                busy = wave.transfer * (1 + backward)
                send((stages - 1) * busy)
                device = max(device + (stages - 1) * wave.stage, link)
            device += wave.stage
            returned = send(wave.transfer * backward)
            device = device if ahead else returned
        send(wave.output)
        arrivals += [send(later.inputs) for later in waves[index + 2 : index + 3]]
    # Only the first pack and the last unpack have no transfer to hide behind in the forward.
    copies = sum(wave.copies for wave in waves) if backward else (waves[0].copies + waves[-1].copies) / 2
    return max(link, device) + copies
