"""Dense attention on a wave, stage by stage. Each stage's K/V travel while the stage before computes."""

from functools import lru_cache

from sp_attn.plan.calls import Call, group_calls
from sp_attn.plan.geometry.ranges import count, span
from sp_attn.plan.model import Route, Stage, Wave
from sp_attn.plan.ragged import share_calls
from sp_attn.plan.schedule import transfers
from sp_attn.plan.schedule.rounder import place_of, wire_at
from sp_attn.plan.schedule.rounding_steps import AttendRounded
from sp_attn.plan.schedule.steps import (
    MAIN,
    Attend,
    AttendBackward,
    Buffer,
    CatchUp,
    MakeFinite,
    Operands,
    SelectMask,
    SinksBackward,
    Whereabouts,
)
from sp_attn.plan.schedule.sums import Attended, GradientSum, SoftmaxSum
from sp_attn.plan.schedule.transfers import Transfer
from sp_attn.plan.schedule.work import Extras, WaveResult, WaveWork
from sp_attn.plan.schedule.writer import Writer

# Queries x keys of a stage, unmasked 0.7 ms on an H100. In shorter ones, switching streams costs more than it gains.
TWO_STREAM_WORK = 2**30

_KV = ("k", "v")
_group_calls = lru_cache(maxsize=8)(group_calls)  # waves mostly have the same blocks
_share_calls = lru_cache(maxsize=8)(share_calls)


class DenseWork(WaveWork):
    def __init__(self, writer: Writer, wave: Wave, label: str, operands: Operands, extras: Extras) -> None:
        super().__init__(writer, wave, label, operands, extras)
        self._packed: Transfer | None = None  # the K/V that left last
        self._arriving: dict[int, Transfer] = {}  # by stage
        self._returning: list[Transfer] = []  # gradients of this rank's K/V
        self._gradients: dict[str, GradientSum] = {}

    def prefetch(self) -> None:
        self._send(stage=1)

    def forward(self) -> WaveResult:
        calls = self._calls(backward=False)
        sinks = self.extras.sinks
        rows = [call.rows for of_stage in calls for call in of_stage]
        total = SoftmaxSum(self.writer, self.operands["q"], rows, has_sinks=sinks is not None)
        if self._takes_two_streams():
            self._attend_on_two_streams(calls, total)
        else:
            self._attend_on_one_stream(calls, total)
        if sinks:
            total.add_sinks(sinks, self.wave.heads)
        out, lse = total.result()
        return WaveResult(out, lse, saved={"out": out, "lse": lse})

    def _attend_on_one_stream(self, calls: list[list[Call]], total: SoftmaxSum) -> None:
        for stage, of_stage in enumerate(calls):
            kv, key_mask = self._receive(stage)
            if stage:
                self._send(stage + 1)
            for number, call in enumerate(of_stage):
                total.add(call.rows, self._attend(stage, number, call, kv, key_mask))

    def _attend_on_two_streams(self, calls: list[list[Call]], total: SoftmaxSum) -> None:
        """Each stage's kernel fills the SMs that the one before leaves idle as it ends, and merges run beside it.

        A transfer starts once the stage two before it has ended. So only one kernel runs beside it, and leaves it SMs.
        """
        for stage, of_stage in enumerate(calls):
            self.writer.stream = (len(calls) - 1 - stage) % 2  # the last stage makes the result, on the caller's
            kv, key_mask = self._receive(stage)
            parts = [self._attend(stage, number, call, kv, key_mask) for number, call in enumerate(of_stage)]
            self.writer.add(CatchUp())  # or parts that the other stream merges could never be freed
            self._send(stage + 2)
            for call, part in zip(of_stage, parts, strict=True):
                total.add(call.rows, part)
        assert self.writer.stream == MAIN

    def _takes_two_streams(self) -> bool:
        """Only a ring that packs one message for all stages. Ranks may differ in this: transfers keep their order."""
        wave, details = self.wave, self.writer.details
        routes = [stage.route for stage in wave.stages if stage.route]
        if not details.has_streams or len(routes) < 2:
            return False
        work = count(wave.queries) * count(wave.stages[1].keys) * span(wave.heads) * details.batch
        return work >= TWO_STREAM_WORK and all(_send_the_same(routes[0], route) for route in routes)

    def _attend(self, stage: int, number: int, call: Call, kv: Operands, key_mask: Buffer | None) -> Attended:
        writer, rounder, q = self.writer, self.extras.rounder, self.operands["q"]
        self._name_after(stage, number)
        out = writer.tensor("out", span(call.rows), q.shape[2])
        lse = writer.lse(span(call.rows), q.shape[2])
        if rounder:
            q = rounder.for_kernel({"q": q}, place_of(self.wave))["q"]
            kv = rounder.for_kernel(kv, place_of(self.wave, stage))
        fields = call, q, kv["k"], kv["v"], key_mask, out, lse, writer.shares_the_device, *self._pairs_of(stage, call)
        if rounder and rounder.rounding.kernel:
            writer.add(AttendRounded(*fields, rounder.statistics, self.wave.kv_heads[0]))
        else:
            writer.add(Attend(*fields))
        return Attended(out, lse)

    def backward(self, dout: Buffer, saved: Operands, gradients: dict[str, GradientSum]) -> None:
        writer, extras, q = self.writer, self.extras, self.operands["q"]
        self._gradients = gradients
        out = saved["out"]
        lse = writer.lse(q.shape[1], q.shape[2], "finite_")
        writer.add(MakeFinite(saved["lse"], lse))  # overflowing scores give -inf too, even with no mask
        if extras.sinks and extras.dsinks:
            writer.add(SinksBackward(extras.sinks, self.wave.heads, dout, out, lse, extras.dsinks))

        ends_kv = len(self.wave.stages) == 1 and not self.wave.reuses_kv  # no other team or wave adds to them later
        for stage, calls in enumerate(self._calls(backward=True)):
            kv, key_mask = self._receive(stage)
            if stage:
                self._send(stage + 1)
            sums = {name: GradientSum(writer, kv[name]) if stage else gradients[name] for name in _KV}
            for number, call in enumerate(calls):
                self._name_after(stage, number)
                dq = writer.tensor("q", span(call.rows), q.shape[2], "d")
                dk, dv = (writer.tensor(name, span(call.keys), kv[name].shape[2], "d") for name in _KV)
                tensors = dout, q, kv["k"], kv["v"], out, lse, key_mask, dq, dk, dv
                writer.add(AttendBackward(call, *tensors, writer.shares_the_device, *self._pairs_of(stage, call)))
                ends_stage = number == len(calls) - 1
                gradients["q"].add(call.rows, dq, last=ends_stage and stage == len(self.wave.stages) - 1)
                # Those of another team's keys go home as soon as their stage ends.
                ends_these_kv = ends_stage and (ends_kv or stage > 0)
                sums["k"].add(call.keys, dk, last=ends_these_kv)
                sums["v"].add(call.keys, dv, last=ends_these_kv)
            if route := self.wave.stages[stage].route:
                results = {name: total.result() for name, total in sums.items()}
                self._returning.append(transfers.send_back(writer, route, _KV, results, "d"))
            self._collect_returned(leave=1)  # the one before travelled while this stage computed

    def settle(self) -> None:
        self._collect_returned(leave=0)

    def _collect_returned(self, leave: int) -> None:
        while len(self._returning) > leave:
            transfer = self._returning.pop(0)
            totals = {name: self._gradients[name].running_total() for name in _KV} if transfer.route.sends else {}
            transfers.collect(self.writer, transfer, totals, added=_KV)

    def _calls(self, backward: bool) -> list[list[Call]]:
        """Each stage's kernel calls."""
        details = self.writer.details
        rules = details.backward_rules if backward else details.forward_rules

        def calls_of(stage: Stage) -> list[Call]:
            if not details.has_mask:
                return _group_calls(stage.blocks, rules)
            patterned = stage.patterned.blocks if stage.patterned else ()
            heads = span(self.wave.heads) * details.batch
            return _share_calls(stage.blocks, patterned, rules, details.has_ragged_kernel, heads)

        return [calls_of(stage) if details.batch else [] for stage in self.wave.stages]

    def _pairs_of(self, stage: int, call: Call) -> tuple[Operands, Whereabouts]:
        """What decides on a call's single pairs, and the positions by which it does."""
        wave, inputs = self.wave, dict(self.writer.pair_inputs)
        if call.patterned and (patterned := wave.stages[stage].patterned):
            return inputs, Whereabouts(patterned.queries, patterned.keys, wave.heads[0])
        inputs.pop("pattern", None)
        return inputs, Whereabouts(wave.queries, wave.stages[stage].keys, wave.heads[0])

    def _send(self, stage: int) -> None:
        stages = self.wave.stages
        if stage >= len(stages):
            return
        route = stages[stage].route
        assert route is not None
        self._name_after(stage)
        if self._packed and _send_the_same(self._packed.route, route):
            self._packed = self._packed._replace(route=route)
        else:
            kv = {name: self.operands[name] for name in _KV}
            self._packed = transfers.pack(self.writer, route, kv, wire=wire_at(self.extras.rounder, self.wave))
        self._arriving[stage] = transfers.send(self.writer, self._packed)

    def _receive(self, stage: int) -> tuple[Operands, Buffer | None]:
        """The stage's k and v, and their key mask."""
        self._name_after(stage)
        kv = {name: self.operands[name] for name in _KV}
        if stage:
            wire = wire_at(self.extras.rounder, self.wave, stage)
            kv |= transfers.receive(self.writer, self._arriving.pop(stage), wire=wire)  # an idle wave keeps its own
        whole_mask, (_, keys, blocks, patterned) = self.extras.key_mask, self.wave.stages[stage]
        if whole_mask is None or not (blocks or patterned):
            return kv, None
        batch, mask_heads, _ = whole_mask.shape
        heads = self.wave.heads if mask_heads > 1 else (0, 1)
        key_mask = self.writer.buffer("key_mask", (batch, span(heads), count(keys)), itemsize=1)
        self.writer.add(SelectMask(whole_mask, key_mask, heads, keys))
        return kv, key_mask

    def _name_after(self, stage: int, call: int = 0) -> None:
        self.writer.suffix = f"{self.label}.s{stage}" + (f".c{call}" if call else "")


def _send_the_same(a: Route, b: Route) -> bool:
    """The same rows, if to other peers."""
    return [piece.rows for piece in a.sends] == [piece.rows for piece in b.sends]
