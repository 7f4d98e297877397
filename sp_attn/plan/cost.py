"""Pricing a list of steps on a model of one rank: its host, its device, and a link that carries a message at a time."""

import math
from typing import NamedTuple

from sp_attn.links import Links
from sp_attn.plan.geometry.band_mask import pairs_in
from sp_attn.plan.geometry.ranges import span
from sp_attn.plan.model import SMS_FOR_NCCL, Details
from sp_attn.plan.schedule import rounding_steps
from sp_attn.plan.schedule import steps as kinds
from sp_attn.plan.schedule.passes import Passes
from sp_attn.plan.schedule.steps import SIDE, Buffer, Send, Sizes, Step


class Hardware(NamedTuple):
    flops: float  # of the attention kernel, per second
    memory_bandwidth: float  # bytes per second
    processors: int  # query tiles computed at once
    ramp: float  # device seconds that a kernel call loses at its start and end
    all_to_all_share: float  # of the device, which NCCL takes for an all-to-all that starts between two kernels
    kernel_call: float  # host seconds
    copy: float  # of a pack, an unpack or a merge
    message: float


# An H100 in a slow host, as measured in replay.
GPU = Hardware(720e12, 2.7e12, 132, ramp=12e-6, all_to_all_share=0.17, kernel_call=80e-6, copy=22e-6, message=60e-6)
CPU = Hardware(100e9, 10e9, 1, ramp=0.0, all_to_all_share=0.0, kernel_call=100e-6, copy=50e-6, message=200e-6)

# Calls in 8 bits, as multiples of the hardware's figures.
_ROUNDED_RAMP = 2.5  # of `ramp`, unless the next wave's kernel fills it
_ROUNDED_CALL = 1.25  # of `kernel_call`
_STARVED_BANDWIDTH = 0.04  # of `memory_bandwidth`: an estimate for rounding on the SMs that an attention kernel leaves

_TILE_ROWS = 128
_IDLE_SM_COST = 0.6  # attention is bound by power, so busy SMs clock higher while others idle
BACKWARD_COMPUTE = 2.9  # in forwards: 2.5 times the work, on slower kernels
BACKWARD_HOST = 2  # in forwards
# However few its pairs, a backward call passes over its rows and keys, to clear, fill and convert sums in fp32.
_BYTES_PER_DQ, _BYTES_PER_DK = 7, 14  # for each byte of q, and of k
# An 8-bit kernel's speed in 16-bit ones: FlashAttention-3's, with scales by head, and ours.
_FP8_BY_HEAD_SPEED, _BY_ROW_SPEED = 1.3, 1.1


def kernel_flops(hardware: Hardware, details: Details) -> float:
    if details.rounding is None or details.rounding.kernel is None or hardware is CPU:
        return hardware.flops
    return hardware.flops * (_FP8_BY_HEAD_SPEED if details.rounding.scales_by_head else _BY_ROW_SPEED)


class Machine(NamedTuple):
    hardware: Hardware
    links: Links


class Price(NamedTuple):
    """Seconds."""

    device: float  # until the last step has ended, if the host keeps ahead
    host: float
    attention: float

    @property
    def seconds(self) -> float:
        """A soft maximum: a host that only just keeps ahead of the device often does not."""
        shorter, longer = sorted((self.device, self.host))
        return longer and longer * (1 + (shorter / longer) ** 8) ** (1 / 8)


class Pricer(NamedTuple):
    machine: Machine
    details: Details
    rank: int
    density: float = 1.0  # the share of the blocks' pairs that is really computed
    equal_tiles: bool = True  # equal tiles leave the last round part empty; unequal ones are packed, longest first

    def price(self, passes: Passes) -> Price:
        forward = self._play(passes.forward.steps)
        if passes.backward is None:
            return forward
        backward = self._play(passes.backward.steps)
        return Price(
            forward.device + backward.device,
            forward.host + backward.host * BACKWARD_HOST,
            forward.attention + backward.attention,
        )

    def _play(self, steps: list[Step]) -> Price:
        hardware = self.machine.hardware
        # Where waves take two streams, the next kernel fills a last round, so all count as one, and NCCL gets only the
        # spare SMs. A ring's stages gain less from theirs, since each waits for its K/V.
        has_stages = any(isinstance(step, Send) and step.operands == ("k", "v") for step in steps)
        waves_take_turns = not has_stages and any(step.stream == SIDE for step in steps)
        shared_tiles = sum(map(_tiles, steps)) if waves_take_turns else 0
        device = link = host = attention = 0.0  # until when the first two are busy, and totals of the others
        streams = [0.0, 0.0]  # when each has done its steps so far
        arrivals: dict[Buffer, float] = {}
        # The last wave's output has the device to itself. The others are rounded beside the next wave's kernel.
        starved = list(filter(_rounds_an_output, steps))[:-1] if waves_take_turns else []
        for step in steps:
            stream = step.stream
            if isinstance(step, Send):
                seconds = self._link_seconds(step)
                link = arrivals[step.received] = max(link, streams[stream]) + seconds
                if step.reach.dense and not waves_take_turns:
                    device += seconds * hardware.all_to_all_share
                host += hardware.message
            elif isinstance(step, kinds.Wait):
                streams[stream] = max(streams[stream], arrivals[step.received])
            elif isinstance(step, kinds.CatchUp):
                streams[stream] = max(streams)
            elif tiles := _tiles(step):
                seconds = self._attention_seconds(step, shared_tiles or tiles)
                is_rounded = isinstance(step, rounding_steps.AttendRounded)
                ramp = hardware.ramp * (_ROUNDED_RAMP if is_rounded and not waves_take_turns else 1)
                device = streams[stream] = max(device, streams[stream]) + seconds + ramp
                attention += seconds
                host += hardware.kernel_call * (_ROUNDED_CALL if is_rounded else 1)
            elif step in starved:
                streams[stream] += _bytes_moved(step) / (hardware.memory_bandwidth * _STARVED_BANDWIDTH)
                host += hardware.copy
            elif moved := _bytes_moved(step):
                device = streams[stream] = max(device, streams[stream]) + moved / hardware.memory_bandwidth
                host += hardware.copy * (2 if isinstance(step, rounding_steps.Measure) else 1)
        return Price(max(streams), host, attention)

    def _attention_seconds(self, step: Step, tiles: int) -> float:
        details, hardware = self.details, self.machine.hardware
        if isinstance(step, kinds.Attend | kinds.AttendBackward):
            q, k = step.q, step.k
            pairs = sum(map(pairs_in, step.call.blocks)) * self.density
            processors = max(hardware.processors - SMS_FOR_NCCL * step.beside_transfer, 1)
        else:
            assert isinstance(step, kinds.AttendSparse | kinds.AttendSparseBackward) and details.sparse_share
            q, k = step.operands["q"], step.operands["k"]
            pairs = q.shape[1] * k.shape[1] * details.sparse_share
            processors = hardware.processors
        flops = kernel_flops(hardware, details)
        computing = 2 * (details.head_dim + details.value_dim) * pairs * q.shape[2] * details.batch / flops
        rounds = tiles / processors
        taken = math.ceil(rounds) if self.equal_tiles else max(rounds + 0.1, 1)
        computing *= 1 + _IDLE_SM_COST * (taken * hardware.processors / tiles - 1)
        reading = 2 * k.nbytes / hardware.memory_bandwidth  # which bounds a call with few rows
        if isinstance(step, kinds.Attend | kinds.AttendSparse):
            return max(computing, reading)
        own_rows = span(step.call.rows) / q.shape[1] if isinstance(step, kinds.AttendBackward) else 1
        summing = (_BYTES_PER_DQ * q.nbytes * own_rows + _BYTES_PER_DK * k.nbytes) / hardware.memory_bandwidth
        return max(computing, reading) * BACKWARD_COMPUTE + summing

    def _link_seconds(self, step: Send) -> float:
        """Links are full duplex, and those inside and between nodes work side by side."""
        links = self.machine.links
        sent, received = self._by_link(step.to_peers), self._by_link(step.from_peers)
        seconds = 0.0
        for link, *elements in zip((links.intra, links.inter), sent, received, strict=True):
            if any(elements):
                seconds = max(seconds, link.latency + max(elements) * step.message.itemsize / link.bandwidth)
        return seconds

    def _by_link(self, sizes: Sizes) -> list[int]:
        """Elements inside the node, and between nodes."""
        per_node = self.machine.links.ranks_per_node
        totals = [0, 0]
        for peer, elements in sizes:
            if peer != self.rank:
                totals[peer // per_node != self.rank // per_node] += elements
        return totals


def _tiles(step: Step) -> int:
    """Of queries, in a step that attends; else 0."""
    if isinstance(step, kinds.Attend | kinds.AttendBackward):
        q, rows = step.q, span(step.call.rows)
    elif isinstance(step, kinds.AttendSparse | kinds.AttendSparseBackward):
        q = step.operands["q"]
        rows = q.shape[1]
    else:
        return 0
    return math.ceil(rows / _TILE_ROWS) * q.shape[0] * q.shape[2]


def _rounds_an_output(step: Step) -> bool:
    return isinstance(step, rounding_steps.PackRounded) and "out" in step.sources


def _bytes_moved(step: Step) -> float:
    """Read from and written to the device's memory, by a step that neither attends nor transfers."""
    match step:
        case kinds.Pack():
            return 2 * step.message.nbytes
        case kinds.Unpack():
            widest = max(x.itemsize for x in step.targets.values())
            return step.message.nbytes * (1 + widest / step.message.itemsize * (2 if step.added else 1))
        case kinds.Store():
            return step.source.nbytes * (1 + step.target.itemsize / step.source.itemsize * (2 if step.add else 1))
        case kinds.Merge():
            merged_share = span(step.rows) / step.into.shape[1]
            return sum(x.nbytes for x in step.part_outs) + merged_share * (step.total_out.nbytes + step.into.nbytes)
        case kinds.Allocate():
            return 0 if step.fill is None else step.target.nbytes
        case kinds.Cast() | kinds.MergeRanks() | kinds.AddSinks() | kinds.SinksBackward() | kinds.MakeFinite():
            return sum(x.nbytes for x in (*step.reads(), *step.updates(), *step.makes()))
        case rounding_steps.PackRounded():
            return step.message.nbytes * (1 + max(x.itemsize for x in step.sources.values()))
        case rounding_steps.UnpackRounded():
            return step.message.nbytes * (1 + max(x.itemsize for x in step.targets.values()))
        case rounding_steps.Measure() | rounding_steps.Summarize() | rounding_steps.RestoreLse():
            return sum(x.nbytes for x in step.uses())
        case rounding_steps.RestoreOutput():
            return 2 * step.out.nbytes
    return 0
