"""Measure all contenders on one workload, taking turns."""

import gc
import random
import statistics
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.replay.call_count import CallCount, count_calls
from benchmarks.replay.checkouts import OURS
from benchmarks.replay.contenders import Contender, single_device_contenders
from benchmarks.replay.links import LINKS
from benchmarks.replay.timing import Sample, graph_capturer, steady_sample, time_calls
from benchmarks.replay.world import ReplayWorld, Traffic
from sp_attn.bench.instruments import MIB, Call, peak_bytes, spread, write_trace
from sp_attn.bench.workloads import Workload

_ONE_DEVICE_SHORTLIST = 1.1  # single-device kernels this close to the fastest stay in the race


@dataclass(frozen=True)
class Rules:
    """What a race replays, and how it takes samples."""

    links: Sequence[str]
    ranks: Sequence[int]
    peer_ranks: Sequence[int]  # those of yunchang and PyTorch's ring
    rounds: int
    sample_ms: int
    graphs: bool


@dataclass
class Run:
    """One contender on one rank and link."""

    rank: int
    call: Call
    plan: dict[str, Any] | None
    rough_seconds: float = 0.0
    peak_bytes: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    python: CallCount | None = None
    samples: list[Sample] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples) * 1e3

    def summary(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "ms": self.ms,
            "samples_ms": [sample.seconds * 1e3 for sample in self.samples],
            "host_ms": statistics.median(sample.host_seconds for sample in self.samples) * 1e3,
            "peak_mib": self.peak_bytes / MIB,
            "messages": self.traffic.messages,
            "bytes_sent": self.traffic.bytes_sent,
            "bytes_received": self.traffic.bytes_received,
            "link_ms": self.traffic.link_seconds * 1e3,
            "meetings": self.traffic.meetings,
            "python": None if self.python is None else self.python._asdict(),
            "plan": self.plan,
        }


@dataclass
class Entry:
    """One contender on one link."""

    contender: Contender
    link: str
    runs: list[Run] = field(default_factory=list)
    status: str = "ok"
    reason: str | None = None

    @contextmanager
    def surviving_errors(self) -> Iterator[None]:
        package = (self.contender.checkout or OURS).package  # each copy has its own class of error
        try:
            yield
        except package.UnsupportedError as refusal:
            self.status, self.reason, self.runs = "refused", str(refusal), []
        except Exception as error:
            traceback.print_exc()
            self.status, self.reason, self.runs = "failed", f"{type(error).__name__}: {error}", []

    def summary(self, ideal_ms: float | None) -> dict[str, Any]:
        row: dict[str, Any] = {"contender": self.contender.name, "link": self.link, "status": self.status}
        if self.status != "ok":
            return row | {"reason": self.reason}
        ranks = [run.summary() for run in self.runs]
        slowest = max(ranks, key=lambda rank: rank["ms"])
        return row | {
            "ms": slowest["ms"],
            "spread": spread(slowest["samples_ms"]),
            "efficiency": None if ideal_ms is None else ideal_ms / slowest["ms"],
            "host_ms": max(rank["host_ms"] for rank in ranks),
            "peak_mib": max(rank["peak_mib"] for rank in ranks),
            "ranks": ranks,
        }


class Race:
    def __init__(self, world: ReplayWorld, workload: Workload, device: torch.device) -> None:
        self._world = world
        self._workload = workload
        self._device = device
        self._inputs = cache(partial(_random_inputs, workload, device))
        self._captured: list[Call] = []

    def enter(
        self,
        contenders: Sequence[Contender],
        links: Sequence[str],
        ranks: Sequence[int],
        peer_ranks: Sequence[int] | None = None,
    ) -> list[Entry]:
        """Set each contender up, warm it, and note its traffic, memory and rough time."""
        entries = [Entry(contender, link) for link in links for contender in contenders]
        for entry in entries:
            entry_ranks = peer_ranks if peer_ranks and entry.contender.checkout is None else ranks
            with entry.surviving_errors():
                entry.runs = [self._seat(entry, rank) for rank in entry_ranks]
        # Only now, since setting one contender up may drop what another has compiled.
        self._on_each_run(entries, self._warm_up)
        return entries

    def run(self, contenders: Sequence[Contender], rules: Rules, trace_folder: Path | None = None) -> dict[str, Any]:
        one_device = self._shortlist_one_device(rules.links[0])
        entries = self.enter(contenders, rules.links, rules.ranks, rules.peer_ranks)
        for entry in entries:
            if checkout := entry.contender.checkout:
                self._on_each_run([entry], partial(self._count_calls, checkout.folder))
        everyone = one_device + entries
        if rules.graphs:
            self._on_each_run(everyone, partial(self._capture, graph_capturer()))

        # A call's clock depends on the load before it, so contenders and ranks come in a new order each round.
        order = random.Random(0)
        take_sample = partial(self._sample, rules.sample_ms)
        with _no_garbage_collection():
            for turn in range(rules.rounds):
                self._on_each_run(order.sample(everyone, len(everyone)), take_sample, first=turn)
        if trace_folder is not None:
            self._trace(entries, trace_folder)

        single_ms = {entry.contender.name: entry.runs[0].ms for entry in one_device if entry.runs}
        ideal_ms = min(single_ms.values()) / self._world.size if single_ms else None
        return {
            "workload": asdict(self._workload),
            "one_device_ms": single_ms,
            "one_device_errors": {entry.contender.name: entry.reason for entry in one_device if entry.reason},
            "ideal_ms": ideal_ms,
            "rows": [entry.summary(ideal_ms) for entry in entries],
        }

    def _shortlist_one_device(self, link: str) -> list[Entry]:
        entries = self.enter(single_device_contenders(self._workload, self._device), [link], [0])
        fastest = min((run.rough_seconds for entry in entries for run in entry.runs), default=0.0)
        # Short calls all stay: they cost little, and their rough times are mostly launch delay.
        cutoff = max(fastest * _ONE_DEVICE_SHORTLIST, 20e-3)
        return [entry for entry in entries if all(run.rough_seconds <= cutoff for run in entry.runs)]

    def _pose(self, entry: Entry, rank: int) -> None:
        self._world.rank, self._world.links = rank, LINKS[entry.link]
        self._world.sends_bare_fp8 = entry.contender.sends_bare_fp8

    def _on_each_run(self, entries: Sequence[Entry], action: Callable[[Run], None], first: int = 0) -> None:
        """An entry's runs start at the `first`, and wrap around."""
        for entry in entries:
            with entry.surviving_errors():
                runs = deque(entry.runs)
                runs.rotate(-first)
                for run in runs:
                    self._pose(entry, run.rank)
                    action(run)

    def _seat(self, entry: Entry, rank: int) -> Run:
        self._pose(entry, rank)
        seat = entry.contender.seat(self._world.links)
        inputs = self._inputs(len(seat.positions), seat.heads_first)
        return Run(rank, partial(seat.step, *inputs), seat.plan(*inputs[:3]) if seat.plan else None)

    def _warm_up(self, run: Run) -> None:
        samples: list[Sample] = []
        run.call()
        # Compilers also strike on a second or third call, which then looks bound by the host.
        for _ in range(3 if self._device.type == "cuda" else 1):
            self._world.traffic = run.traffic = Traffic()
            run.peak_bytes = peak_bytes(lambda: samples.append(time_calls(run.call, 1, self._device)), self._device)
            if samples[-1].host_seconds < samples[-1].seconds / 2:
                break
        run.rough_seconds = min(sample.seconds for sample in samples)
        self._world.traffic = Traffic()

    def _count_calls(self, package: Path, run: Run) -> None:
        run.python = count_calls(run.call, package)

    def _capture(self, capture: Callable[[Call], Call], run: Run) -> None:
        self._captured.append(run.call)  # a graph does not keep alive the tensors that it reads
        run.call = capture(run.call)
        run.call()
        run.rough_seconds = time_calls(run.call, 1, self._device).seconds

    def _sample(self, sample_ms: int, run: Run) -> None:
        run.samples.append(steady_sample(run.call, run.rough_seconds, sample_ms, self._device))

    def _trace(self, entries: Sequence[Entry], folder: Path) -> None:
        def slowest_ranks() -> Iterator[tuple[str, Call]]:
            for entry in entries:
                if entry.runs:
                    run = max(entry.runs, key=lambda run: run.ms)
                    self._pose(entry, run.rank)
                    yield f"{entry.contender.name} {entry.link} rank {run.rank}", run.call

        write_trace(folder / f"{self._workload.name}.json", slowest_ranks(), self._device)


def _random_inputs(workload: Workload, device: torch.device, tokens: int, heads_first: bool) -> list[Tensor]:
    inputs = workload.random_inputs(tokens, device)
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs] if heads_first else inputs


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection pauses the host for longer than a short workload runs."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
