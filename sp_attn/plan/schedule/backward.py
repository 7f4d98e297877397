"""The backward's order of work: the forward's routes in reverse.

Waves run last to first, so that the wave that brought some K/V also takes their finished gradients home.
"""

from collections import deque
from dataclasses import replace

from sp_attn.plan.model import Details, Plan
from sp_attn.plan.schedule import transfers
from sp_attn.plan.schedule.forward import ForwardPass
from sp_attn.plan.schedule.steps import Buffer, Operands, Schedule, Slice
from sp_attn.plan.schedule.sums import GradientSum
from sp_attn.plan.schedule.transfers import Transfer
from sp_attn.plan.schedule.waves import Inbound, label_of, prefetches_a_wave_ahead, travelling, work_for
from sp_attn.plan.schedule.work import Extras
from sp_attn.plan.schedule.writer import Writer


def write_backward(plan: Plan, details: Details, forward: ForwardPass) -> Schedule:
    """Its inputs are dout, the sinks, the pattern, the seed, and the caller's tensors that it reads in place."""
    return _BackwardWriter(plan, details, forward).write()


class _BackwardWriter:
    def __init__(self, plan: Plan, details: Details, forward: ForwardPass) -> None:
        self.plan = plan
        self.forward = forward
        self.writer = Writer(details)
        self.forward_inputs = travelling(forward.schedule.inputs)
        self.dout = self.writer.buffer("dout", forward.schedule.outputs["out"].shape)
        sinks = forward.schedule.inputs.get("sinks")
        dsinks = None
        if sinks:
            dsinks = self.writer.allocate(self.writer.buffer("dsinks", sinks.shape, self.writer.sum_itemsize), 0.0)
        self.extras = Extras(forward.key_mask, sinks, dsinks)
        self.works = [
            work_for(details)(self.writer, wave, label_of(plan, index), forward.operands[index], self.extras)
            for index, wave in enumerate(plan.waves)
        ]
        self.sums: dict[int, dict[str, GradientSum]] = {}  # by wave

    def write(self) -> Schedule:
        borrowed, kept = self._recall_forward()
        gradients = self._through_exchanges() if self.plan.waves[0].output else self._in_place()
        inputs = {"dout": self.dout, **borrowed, **self.writer.pair_inputs}
        if self.extras.sinks and self.extras.dsinks:
            inputs["sinks"] = self.extras.sinks
            gradients["sinks"] = self.extras.dsinks
        return Schedule(self.writer.steps, inputs, gradients, kept)

    def _recall_forward(self) -> tuple[Operands, tuple[Buffer, ...]]:
        """What the backward needs of the caller's tensors, and of the forward's own."""
        forward = self.forward
        needed = dict.fromkeys(x for tensors in (*forward.operands, *forward.saved) for x in tensors.values())
        if forward.key_mask:
            needed[forward.key_mask] = None
        borrowed = {name: x for name, x in self.forward_inputs.items() if name in self.plan.read_in_place}
        if (out := forward.schedule.outputs["out"]) in needed:
            borrowed["out"] = out
        for step in forward.schedule.steps:
            if isinstance(step, Slice) and step.target in needed:  # of a tensor of the caller's, so sliced again
                self.writer.add(replace(step))
                del needed[step.target]
        return borrowed, tuple(x for x in needed if x not in borrowed.values())

    def _in_place(self) -> Operands:
        self.works[0].prefetch()
        self._attend(0, self.dout)
        return self._finish(0)

    def _through_exchanges(self) -> Operands:
        waves = self.plan.waves
        order = list(reversed(range(len(waves))))
        inbound = Inbound(self.writer, self.plan, {"out": self.dout}, prefix="d")
        inbound.pack({index: [route] for index in order if (route := waves[index].output)})
        gradients, added = self._allocate_gradients()
        # Ahead by a wave, K/V arrive behind the wave before, and their gradients return behind the next.
        ahead = int(prefetches_a_wave_ahead(self.plan))
        to_prefetch = deque(order)
        to_send_home = deque(order)
        leaving: list[Transfer] = []

        def send_home_next() -> None:
            """The gradients that left before these are collected while these travel."""
            earlier = leaving.copy()
            leaving[:] = self._send_gradients(to_send_home.popleft())
            self._collect(earlier, gradients, added)

        for turn, index in enumerate(order):
            while to_prefetch and to_prefetch[0] >= index - ahead:
                self.works[to_prefetch.popleft()].prefetch()
            dout = inbound.receive(index).get("out") or self.writer.allocate(self.writer.tensor("out", 0, 0, "d"))
            self._attend(index, dout)
            inbound.send_next()
            if turn >= ahead:
                send_home_next()
        while to_send_home:
            send_home_next()
        self._collect(leaving, gradients, added)
        return {name: self.writer.cast(x, self.dout.itemsize) for name, x in gradients.items()}

    def _collect(self, leaving: list[Transfer], gradients: Operands, added: tuple[str, ...]) -> None:
        for transfer in leaving:
            transfers.collect(self.writer, transfer, gradients, added)

    def _attend(self, index: int, dout: Buffer) -> None:
        waves = self.plan.waves
        sums = {name: GradientSum(self.writer, x) for name, x in self.forward.operands[index].items()}
        if index + 1 < len(waves) and waves[index + 1].reuses_kv:
            sums.update({name: self.sums[index + 1][name] for name in ("k", "v")})
        self.sums[index] = sums
        self.works[index].backward(dout, self.forward.saved[index], sums)

    def _finish(self, index: int) -> Operands:
        """The gradients of the tensors that the wave brought."""
        self.works[index].settle()
        passed_on = ("k", "v") if self.plan.waves[index].reuses_kv else ()
        return {name: total.result() for name, total in self.sums[index].items() if name not in passed_on}

    def _send_gradients(self, index: int) -> list[Transfer]:
        results = self._finish(index)
        operands = tuple(self.forward_inputs)
        self.writer.suffix = label_of(self.plan, index)
        routes = self.plan.waves[index].inputs
        return [transfers.send_back(self.writer, route, operands, results, "d") for route in routes]

    def _allocate_gradients(self) -> tuple[Operands, tuple[str, ...]]:
        """Where the inputs' gradients go, and which of them are sums of several pieces."""
        writer = self.writer
        writer.suffix = ""
        added = () if self.plan.covers_keys else ("k", "v")
        gradients = {}
        for name, x in self.forward_inputs.items():
            # A replicated query's gradient reaches only the rank that computed it.
            has_gaps = name in added if name in ("k", "v") else bool(self.plan.problem.queries.replicated)
            target = writer.buffer(f"d{name}", x.shape, writer.sum_itemsize if name in added else None)
            gradients[name] = writer.allocate(target, 0.0 if has_gaps else None)
        return gradients, added
