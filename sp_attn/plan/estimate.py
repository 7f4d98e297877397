"""The time and memory that a tactic would take on the busiest rank, read from the schedule of its outline."""

from functools import cached_property

from sp_attn.plan.cost import BACKWARD_COMPUTE, BACKWARD_HOST, Hardware, Machine, Price, Pricer, kernel_flops
from sp_attn.plan.heads import IDLE, Share, deal_heads
from sp_attn.plan.model import Details, Tactic
from sp_attn.plan.outline import Load, Outline
from sp_attn.plan.schedule.lifetimes import peak_bytes
from sp_attn.plan.schedule.passes import Passes, draft_passes
from sp_attn.plan.schedule.steps import Send

_MOST_STAGES = 5  # of a ring that are written out. Each further one costs what the last of these does


def least_seconds(load: Load, tactic: Tactic, details: Details, hardware: Hardware) -> float:
    """What attention and launches alone take. It spares writing the schedules that cannot win, the longest ones."""
    pairs = load.pairs * (details.sparse_share or 1) * details.batch * load.heads / load.degree
    device = 2 * (details.head_dim + details.value_dim) * pairs / kernel_flops(hardware, details)
    waves = len(deal_heads(load.heads, load.kv_heads, tactic)[0])
    stages = load.stages_of(tactic)
    messages = stages + (2 if load.degree > 1 else 0)
    host = waves * ((1 + stages) * hardware.kernel_call + messages * (hardware.message + hardware.copy / 2))
    if details.gradients:
        return Price(device * (1 + BACKWARD_COMPUTE), host * (1 + BACKWARD_HOST), 0).seconds
    return Price(device, host, 0).seconds


class Estimate:
    def __init__(self, outline: Outline, tactic: Tactic, details: Details, machine: Machine) -> None:
        load = outline.load
        self.tactic = tactic
        self._outline = outline
        self._details = details
        equal_tiles = load.is_full or (load.shifts > 0 and not load.is_fragmented)
        self._pricer = Pricer(machine, details, 0, outline.density, equal_tiles)
        # Members differ little, so the first and the one with the most waves stand for all.
        dealt = deal_heads(load.heads, load.kv_heads, tactic)
        members = dict.fromkeys([dealt[0], min(dealt, key=lambda shares: shares.count(IDLE))])
        priced = [self._priced([share for share in shares if share != IDLE]) for shares in members]
        price, self._draft = max(priced, key=lambda pair: pair[0].seconds)
        self.seconds = price.seconds
        self.host_seconds = price.host
        self.is_bound_by_host = price.host > price.device
        self.attention_seconds = price.attention

    @cached_property
    def peak_bytes(self) -> int:
        """That a call adds to its inputs, without the kernels' own scratch memory."""
        return peak_bytes(self._passes.steps)

    @cached_property
    def kv_bytes(self) -> int:
        """Of other teams' K/V held at once."""
        steps = self._passes.forward.steps
        received = {step.received for step in steps if isinstance(step, Send) and step.operands == ("k", "v")}
        return peak_bytes(steps, counted=received)

    @cached_property
    def _passes(self) -> Passes:
        return self._draft.completed()

    def _priced(self, shares: list[Share]) -> tuple[Price, Passes]:
        def draft(stages: int) -> Passes:
            return draft_passes(self._outline.plan(self.tactic, shares, stages), self._details)

        stages = self._outline.load.stages_of(self.tactic)
        if stages < 2 * _MOST_STAGES:  # as quick as two shorter rings
            passes = draft(stages)
            return self._pricer.price(passes), passes
        passes = draft(_MOST_STAGES)
        longer, shorter = self._pricer.price(passes), self._pricer.price(draft(_MOST_STAGES - 1))
        further = stages - _MOST_STAGES
        return Price(*(a + further * (a - b) for a, b in zip(longer, shorter, strict=True))), passes
