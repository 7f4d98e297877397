"""What the forward and the backward share: the caller's tensors, the work on a wave, and bringing tensors to waves."""

from collections.abc import Sequence

from sp_attn.plan.model import Details, Plan, Route
from sp_attn.plan.schedule import transfers
from sp_attn.plan.schedule.dense import DenseWork
from sp_attn.plan.schedule.rounder import Rounder, wire_at
from sp_attn.plan.schedule.sparse import SparseWork
from sp_attn.plan.schedule.steps import MAIN, Operands
from sp_attn.plan.schedule.transfers import Transfer
from sp_attn.plan.schedule.work import WaveWork
from sp_attn.plan.schedule.writer import Writer

WAVES_AHEAD = 2  # the wave that computes, and the next


def work_for(details: Details) -> type[WaveWork]:
    return DenseWork if details.sparse_share is None else SparseWork


def callers_tensors(writer: Writer, plan: Plan) -> Operands:
    """This rank's q, k, v and, where the call has them, its gate, key mask, sinks, pattern and seed."""
    problem, details = plan.problem, writer.details
    rows = problem.queries.local_lengths[plan.rank]
    keys = problem.keys.local_lengths[plan.rank]
    tensors = {
        "q": writer.tensor("q", rows, problem.heads),
        "k": writer.tensor("k", keys, problem.kv_heads),
        "v": writer.tensor("v", keys, problem.kv_heads),
    }
    if details.has_gate:
        tensors["gate"] = writer.tensor("gate", rows, problem.heads)
    if details.mask_heads:
        tensors["key_mask"] = writer.buffer("key_mask", (details.batch, details.mask_heads, keys), itemsize=1)
    if details.has_sinks:
        tensors["sinks"] = writer.buffer("sinks", (problem.heads,))
    return tensors | writer.pair_inputs


def travelling(tensors: Operands) -> Operands:
    return {name: x for name, x in tensors.items() if name in ("q", "k", "v", "gate")}


def label_of(plan: Plan, wave: int) -> str:
    return f".w{wave}" if plan.waves[0].output else ""


def deals_heads(plan: Plan) -> bool:
    return not all(route.is_local for wave in plan.waves for route in wave.inputs)


def prefetches_a_wave_ahead(plan: Plan) -> bool:
    """Where a wave's K/V are at hand and leave in one transfer, that can start while the wave before computes."""
    return len(plan.waves[0].stages) == 2 and not deals_heads(plan)


class Inbound:
    """Brings the caller's tensors to each wave, in the order of `waves`, two waves ahead.

    All are packed at the start, while the first is on its way and the SMs are idle.
    """

    def __init__(
        self, writer: Writer, plan: Plan, sources: Operands, prefix: str = "", rounder: Rounder | None = None
    ) -> None:
        self._writer = writer
        self._plan = plan
        self._sources = sources
        self._prefix = prefix
        self._rounder = rounder
        self._unsent: list[int] = []
        self._transfers: dict[int, list[Transfer]] = {}

    def pack(
        self, routes: dict[int, Sequence[Route]], streams: Sequence[int] | None = None, send: int = WAVES_AHEAD
    ) -> None:
        """`routes` has the waves in the order in which they run. The first `send` of them leave at once."""
        writer = self._writer
        wire = wire_at(self._rounder, self._plan)
        for turn, (wave, of_wave) in enumerate(routes.items()):
            writer.stream = streams[wave] if streams else MAIN
            writer.suffix = label_of(self._plan, wave)
            self._transfers[wave] = [
                transfers.pack(writer, route, self._sources, self._prefix, wire) for route in of_wave
            ]
            self._unsent.append(wave)
            writer.transfers_to_come += _travelling_count(self._transfers[wave])
            if turn < send:
                self.send_next()

    def send_next(self) -> None:
        if self._unsent:
            wave = self._unsent.pop(0)
            self._writer.transfers_to_come -= _travelling_count(self._transfers[wave])
            self._writer.suffix = label_of(self._plan, wave)
            self._transfers[wave] = [transfers.send(self._writer, packed) for packed in self._transfers[wave]]

    def receive(self, wave: int) -> Operands:
        self._writer.suffix = label_of(self._plan, wave)
        wire = wire_at(self._rounder, self._plan.waves[wave])
        arrived: Operands = {}
        for transfer in self._transfers.pop(wave):
            arrived |= transfers.receive(self._writer, transfer, self._prefix, wire)
        return arrived


def _travelling_count(packed: list[Transfer]) -> int:
    return sum(not transfer.route.is_local for transfer in packed)
