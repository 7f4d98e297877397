"""A plan, bound to kernels and a device. Built once per distinct call, so that a warm call only launches work."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

from sp_attn.backends.base import Kernel, KernelParams
from sp_attn.backends.select import Choice, Selection
from sp_attn.features.video_sparse.raster import RasterKernel
from sp_attn.plan.blocks import group_calls
from sp_attn.plan.geometry.blocks import Block
from sp_attn.plan.geometry.ranges import Ranges, count, span
from sp_attn.plan.model import SMS_FOR_NCCL, Plan, Route, Stage, Wave
from sp_attn.runtime.exchange import Carrier, Exchange, Slices

# Queries x keys of a stage, unmasked 0.7 ms on an H100. In shorter ones, switching streams costs more than it gains.
_STAGGERED_WORK = 2**30


class KernelCall(NamedTuple):
    kernel: Kernel
    rows: slice
    keys: slice


class BoundStage(NamedTuple):
    exchange: Exchange | None
    keys: Ranges
    forward: list[KernelCall]
    backward: list[KernelCall]
    resent: bool  # the next stage sends the same message


class BoundWave(NamedTuple):
    inputs: list[Carrier]
    output: Carrier | None
    heads: slice
    stages: list[BoundStage]
    reuses_kv: bool  # of the wave before
    passes_kv_on: bool
    calls: int  # of the forward
    depth: int  # the most of them that any row is in
    lone_kernel: Kernel | None  # where one call takes all rows and keys
    sparse: RasterKernel | None  # runs in place of the stages' kernels
    staggers: bool = False  # its stages take two streams in turn


class Sparse(NamedTuple):
    kernel: RasterKernel
    gated: bool


class Program:
    def __init__(
        self,
        plan: Plan,
        selection: Selection,
        params: KernelParams,
        size: int,
        memory_advice: Callable[[], str],
        sparse: Sparse | None = None,
    ) -> None:
        self.plan, self.selection, self.params, self.size = plan, selection, params, size
        self.memory_advice, self._sparse = memory_advice, sparse
        self.is_sparse, self.is_gated = sparse is not None, sparse is not None and sparse.gated
        deals = any(route.collective for wave in plan.waves for route in wave.inputs)
        stage_count = len(plan.waves[0].stages)
        self.gathers_ahead = stage_count == 2 and not deals  # K/V are at hand, so they can be sent a wave early
        self._may_alternate = stage_count == 1 and deals and len(plan.waves) > 1 and params.device.type == "cuda"
        self.alternates = self._has_run = False  # whether waves take two streams in turn
        waves_overlap = len(plan.waves) > 1 and (
            self.gathers_ahead or any(w.output and w.output.collective for w in plan.waves)
        )
        calls = cache(self._calls)  # waves of equal shape share their kernels
        self.waves = []
        for wave, following in zip(plan.waves, [*plan.waves[1:], None], strict=True):
            stages = []
            for index, stage in enumerate(wave.stages):
                overlapped = waves_overlap or index + 1 < len(wave.stages)
                shape = params._replace(
                    heads=span(wave.heads), kv_heads=span(wave.kv_heads), sm_margin=SMS_FOR_NCCL * overlapped
                )
                stages.append(
                    BoundStage(
                        stage.route and self._exchange(stage.route, params.head_dim, params.value_dim),
                        stage.keys,
                        calls(selection.forward, stage.blocks, shape),
                        calls(selection.backward, stage.blocks, shape),
                        resent=0 < index < len(wave.stages) - 1 and _message(stage) == _message(wave.stages[index + 1]),
                    )
                )
            self.waves.append(self._wave(wave, stages, following))

    def note_run(self) -> None:
        """A second stream is used only after the first run, which uploads tables that both read."""
        if not self._has_run:
            self._has_run, self.alternates = True, self._may_alternate
            pairs = zip(self.waves, self.plan.waves, strict=True)
            self.waves = [bound._replace(staggers=self._may_stagger(wave, bound)) for bound, wave in pairs]

    def _may_stagger(self, wave: Wave, bound: BoundWave) -> bool:
        """A ring that packs one message for all stages. Ranks may differ in this: transfers keep their order."""
        if self.params.device.type != "cuda" or len(wave.stages) < 3:
            return False
        work = count(wave.queries) * count(wave.stages[1].keys) * span(wave.heads) * self.params.batch
        return work >= _STAGGERED_WORK and all(stage.resent for stage in bound.stages[1:-1])

    @cached_property
    def lse_outputs(self) -> list[Carrier | None]:
        return [wave.output and self._carrier(wave.output, 1) for wave in self.plan.waves]

    def forward_traffic(self, rank: int) -> tuple[int, int]:
        """Bytes of q, k, v and output that this rank sends to, and receives from, other ranks."""
        flows = []
        for wave in self.waves:
            forwards = [*wave.inputs, *(stage.exchange for stage in wave.stages)]
            flows += [exchange.traffic(rank) for exchange in forwards if exchange]
            flows += [wave.output.traffic(rank)[::-1]] if wave.output else []
        itemsize = self.params.dtype.itemsize
        return sum(sent for sent, _ in flows) * itemsize, sum(received for _, received in flows) * itemsize

    def _wave(self, wave: Wave, stages: list[BoundStage], following: Wave | None) -> BoundWave:
        spans = [call.rows for stage in stages for call in stage.forward]
        steps = sorted([(rows.start, 1) for rows in spans] + [(rows.stop, -1) for rows in spans])
        return BoundWave(
            inputs=[self._input_carrier(route) for route in wave.inputs],
            output=wave.output and self._carrier(wave.output, self.params.value_dim),
            heads=slice(*wave.heads),
            stages=stages,
            reuses_kv=_reuses_kv(wave),
            passes_kv_on=following is not None and _reuses_kv(following),
            calls=len(spans),
            depth=max(accumulate(step for _, step in steps), default=0),
            lone_kernel=_lone_kernel(wave, stages),
            sparse=self._sparse.kernel if self._sparse and span(wave.heads) and self.params.batch else None,
        )

    def _input_carrier(self, route: Route) -> Carrier:
        dims = self.params.head_dim, self.params.head_dim, self.params.value_dim
        return self._carrier(_with_gate(route), *dims, dims[0]) if self.is_gated else self._carrier(route, *dims)

    def _carrier(self, route: Route, *dims: int) -> Carrier:
        if not route.collective and len(route.sends) == 1 and len(route.sends[0].rows) == 1:
            return Slices(route.sends[0])
        return self._exchange(route, *dims)

    def _exchange(self, route: Route, *dims: int) -> Exchange:
        return Exchange(route, dims, self.params.batch, self.size, self.params.device)

    def _calls(self, choice: Choice | None, blocks: tuple[Block, ...], params: KernelParams) -> list[KernelCall]:
        if choice is None or self.is_sparse or not params.batch:
            return []
        return [
            KernelCall(choice.backend.kernel(call.blocks, params), slice(*call.rows), slice(*call.keys))
            for call in group_calls(blocks, choice.capabilities.rules)
        ]


def _lone_kernel(wave: Wave, stages: list[BoundStage]) -> Kernel | None:
    whole = slice(0, count(wave.queries)), slice(0, count(stages[0].keys))
    calls = stages[0].forward
    return calls[0].kernel if len(stages) == len(calls) == 1 and calls[0][1:] == whole else None


def _with_gate(route: Route) -> Route:
    """A fourth tensor goes wherever q goes."""
    sends, receives = (
        tuple(piece._replace(heads=(*piece.heads, piece.heads[0])) for piece in pieces)
        for pieces in (route.sends, route.receives)
    )
    return route._replace(sends=sends, receives=receives, heads=(*route.heads, route.heads[0]))


def _reuses_kv(wave: Wave) -> bool:
    return bool(span(wave.heads) and wave.inputs and not wave.inputs[0].heads[1])


def _message(stage: Stage) -> list[Ranges]:
    assert stage.route is not None
    return [piece.rows for piece in stage.route.sends]
