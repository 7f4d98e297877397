"""The forward's order of work. Wave i+1 arrives, and wave i-1 leaves, while wave i computes."""

from typing import NamedTuple

from sp_attn.plan.model import Details, Plan
from sp_attn.plan.schedule import transfers
from sp_attn.plan.schedule.rounder import Rounder, callers_place, place_of, wire_at
from sp_attn.plan.schedule.statistics import write_statistics
from sp_attn.plan.schedule.steps import MAIN, SIDE, AddSinks, Buffer, CatchUp, GatherMask, Operands, Pause, Schedule
from sp_attn.plan.schedule.transfers import Transfer
from sp_attn.plan.schedule.waves import (
    WAVES_AHEAD,
    Inbound,
    callers_tensors,
    deals_heads,
    label_of,
    prefetches_a_wave_ahead,
    travelling,
    work_for,
)
from sp_attn.plan.schedule.work import Extras, WaveResult, WaveWork
from sp_attn.plan.schedule.writer import Writer


class ForwardPass(NamedTuple):
    """A forward's schedule, and what the backward's is written from."""

    schedule: Schedule
    key_mask: Buffer | None  # of the whole sequence
    operands: list[Operands]  # of each wave
    saved: list[Operands]


def write_forward(plan: Plan, details: Details) -> ForwardPass:
    return _ForwardWriter(plan, details).write()


class _ForwardWriter:
    def __init__(self, plan: Plan, details: Details) -> None:
        self.plan = plan
        self.details = details
        self.writer = Writer(details)
        self.inputs = callers_tensors(self.writer, plan)
        self.extras = Extras(self._gather_key_mask(), self.inputs.get("sinks"))
        self.brings_lse_home = details.returns_lse
        if details.rounding:  # the sinks need the true LSE, which only the rank that holds a query can restore
            rounder = Rounder(self.writer, details.rounding, write_statistics(self.writer, plan, self.inputs))
            self.extras = Extras(self.extras.key_mask, rounder=rounder)
            self.brings_lse_home |= details.has_sinks
        self.works: list[WaveWork] = []
        self.results: list[WaveResult] = []

    def write(self) -> ForwardPass:
        outputs = self._through_exchanges() if self.plan.waves[0].output else self._in_place()
        if self.extras.rounder:
            outputs = self._finish_rounded(self.extras.rounder, outputs)
        return ForwardPass(
            Schedule(self.writer.steps, self.inputs, outputs),
            self.extras.key_mask,
            operands=[work.operands for work in self.works],
            saved=[result.saved for result in self.results],
        )

    def _finish_rounded(self, rounder: Rounder, outputs: Operands) -> Operands:
        place, out, lse = callers_place(self.plan), outputs["out"], outputs.get("lse")
        self.writer.suffix = ""
        if rounder.rounding.rehearses_exchange and out.nbytes:
            out = rounder.there_and_back({"out": out}, place)["out"]
        if lse is None:
            return {"out": out}
        rounder.restore_lse(self.inputs["q"], lse, place)
        if sinks := self.inputs.get("sinks"):
            self.writer.add(AddSinks(sinks, (0, self.plan.problem.heads), out, lse))
        return {"out": out, "lse": lse} if self.details.returns_lse else {"out": out}

    def _gather_key_mask(self) -> Buffer | None:
        """A byte per key: cheaper to share once than to send along with each block."""
        if "key_mask" not in self.inputs:
            return None
        own, keys = self.inputs["key_mask"], self.plan.problem.keys
        whole = self.writer.buffer("whole_key_mask", (*own.shape[:2], keys.length), itemsize=1)
        self.writer.add(GatherMask(own, whole, keys))
        return whole

    def _in_place(self) -> Operands:
        """One wave, on the caller's tensors."""
        self._open_wave(travelling(self.inputs))
        result = self.works[0].forward()
        self.results.append(result)
        self._restore_output(0)
        return {"out": result.out, "lse": result.lse} if self.brings_lse_home else {"out": result.out}

    def _through_exchanges(self) -> Operands:
        writer, waves = self.writer, self.plan.waves
        streams = self._streams()
        inbound = Inbound(writer, self.plan, travelling(self.inputs), rounder=self.extras.rounder)
        in_turn = SIDE in streams
        inbound.pack(dict(enumerate(wave.inputs for wave in waves)), streams, send=1 if in_turn else WAVES_AHEAD)
        ahead = int(prefetches_a_wave_ahead(self.plan))
        leaving: list[list[Transfer]] = []  # by wave
        for index in range(len(waves)):
            writer.stream = streams[index]
            while len(self.works) <= min(index + ahead, len(waves) - 1):
                self._open_wave(inbound.receive(len(self.works)))
            if in_turn and index == 0:
                self._attend_and_then_send_second(inbound)
            else:
                self.results.append(self.works[index].forward())
            if (earlier := index - WAVES_AHEAD) >= 0:  # its results have long arrived, and waiting frees what was sent
                leaving[earlier] = [transfers.wait(writer, transfer) for transfer in leaving[earlier]]
            inbound.send_next()  # before the results, for which no kernel waits
            leaving.append(self._send_results(index))
        return self._collect([transfer for of_wave in leaving for transfer in of_wave])

    def _attend_and_then_send_second(self, inbound: Inbound) -> None:
        """The second wave leaves a moment after the first has arrived, so that the first kernel starts before it.

        NCCL then gets only the spare SMs. Otherwise it takes more, and the kernel's work for those starts late.
        """
        writer = self.writer
        writer.stream = SIDE
        writer.add(CatchUp())
        writer.stream = MAIN
        self.results.append(self.works[0].forward())
        writer.stream = SIDE
        writer.add(Pause())
        inbound.send_next()
        writer.stream = MAIN

    def _send_results(self, index: int) -> list[Transfer]:
        writer, route, result = self.writer, self.plan.waves[index].output, self.results[index]
        assert route is not None
        writer.suffix = label_of(self.plan, index)
        wire = wire_at(self.extras.rounder, self.plan.waves[index])
        if wire and wire.rounder.rounding.kernel and not route.is_local:
            wire = wire._replace(lse=result.lse)  # one pass for both, since the next wave leaves it only a few SMs
        else:
            self._restore_output(index)
        leaving = [transfers.send_back(writer, route, ("out",), {"out": result.out}, wire=wire)]
        if self.brings_lse_home:
            leaving.append(transfers.send_back(writer, route, ("lse",), {"lse": writer.as_rows(result.lse)}))
        return leaving

    def _restore_output(self, index: int) -> None:
        if rounder := self.extras.rounder:
            rounder.restore_output(self.results[index].out, self.results[index].lse, place_of(self.plan.waves[index]))

    def _streams(self) -> list[int]:
        """Ulysses' waves take two streams in turn, so that one kernel's start fills the SMs left by another's end."""
        waves = self.plan.waves
        in_turn = self.details.has_streams and len(waves[0].stages) == 1 and deals_heads(self.plan)
        return [index % 2 if in_turn else MAIN for index in range(len(waves))]

    def _open_wave(self, arrived: Operands) -> None:
        writer, index = self.writer, len(self.works)
        wave = self.plan.waves[index]
        if wave.reuses_kv:
            arrived = self.works[-1].operands | arrived
        # A member without heads in this wave works on empty tensors.
        operands = {
            name: arrived.get(name) or writer.allocate(writer.tensor(name, 0, 0)) for name in travelling(self.inputs)
        }
        work = work_for(self.details)(writer, wave, label_of(self.plan, index), operands, self.extras)
        work.prefetch()
        self.works.append(work)

    def _collect(self, leaving: list[Transfer]) -> Operands:
        """The earlier waves are unpacked while the last one travels."""
        writer = self.writer
        writer.stream = MAIN
        writer.suffix = ""
        _, rows, heads, _ = self.inputs["q"].shape
        outputs = {"out": writer.allocate(writer.tensor("out", rows, heads))}
        targets = dict(outputs)
        if self.brings_lse_home:
            outputs["lse"] = writer.allocate(writer.lse(rows, heads))
            targets["lse"] = writer.as_rows(outputs["lse"])
        wire = wire_at(self.extras.rounder, self.plan)
        for transfer in leaving:
            transfers.collect(writer, transfer, {name: targets[name] for name in transfer.operands}, wire=wire)
        return outputs
