"""A group's first meeting, in which its ranks find each other and learn who shares memory with whom.

The store outlives restarts and destroyed groups, and nothing tells a rank which life of the group wrote a key. So
the ranks try numbered sessions in turn. Each has one seat per rank. A rank whose seat is taken, by its former self,
marks the session as stale, and all move on. A session counts only once all ranks have answered in a second round,
which the dead cannot do.
"""

import atexit
import itertools
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from sp_attn.comm.agreement.ballot import Ballot, Patience, Report, Verdict, absence
from sp_attn.comm.agreement.board import Board, capacity, new_memory
from sp_attn.comm.agreement.memory import Address, Memory
from sp_attn.comm.group import Group

_LOG = logging.getLogger("sp_attn")
_WITNESS_PAUSE = 0.1  # seconds


class Session(NamedTuple):
    store: Any
    nonce: str  # the same on all ranks, and never used before
    board: Board
    neighbours: list[int]  # the ranks on this board, by seat
    nodes: int


class Absence(Exception):
    """The ranks did not all come. `reports` may hold the errors of those that did."""

    def __init__(self, verdict: Verdict, reports: list[Report]) -> None:
        self.verdict, self.reports = verdict, reports


class _Stale(Exception):
    """The session is one of an earlier life of the group."""


def host_identity() -> str:
    """Equal for processes that can probably open each other's memory."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return os.uname().nodename


def join(group: Group, error: str | None, patience: Patience, closed: threading.Event) -> Session:
    """`error` is this rank's, if it is about to raise one. `closed` is set when the group is destroyed."""
    store: Any = group.store()  # PyTorch's type stubs lack `clone`
    store = store.clone()  # a connection of our own, as another thread may be blocked on the group's
    for number in itertools.count():  # an elastic job may come back with more ranks, whose seats were never taken
        attempt = _Attempt(dist.PrefixStore(f"sp_attn/{group.size} ranks/{number}", store), group, patience)
        with suppress(_Stale):
            return attempt.join(error, closed)
    raise AssertionError("unreachable")


class _Attempt:
    def __init__(self, store: Any, group: Group, patience: Patience) -> None:
        self._store, self._group, self._patience = store, group, patience
        self._roll_call = Ballot(store, "roll call")

    def join(self, error: str | None, closed: threading.Event) -> Session:
        rank, size = self._group.rank, self._group.size
        if self._roll_call.count(f"seat {rank}") > 1:
            self._roll_call.write("stale", b"yes")
            raise _Stale
        own = new_memory(size)
        report = {"host": host_identity(), "address": own.address, "error": error}
        offers, arrival = self._hold(self._roll_call, report, _offers)
        if "absent" in offers:
            self._confirm_absence(offers, arrival, closed)
            raise Absence(offers, self._roll_call.reports())

        offered = offers["first on host"][rank]
        shared = own if offered == rank else Memory.open(Address(*offers["addresses"][str(offered)]), capacity(size))
        self._patience = self._patience.renewed()
        choice, _ = self._hold(Ballot(self._store, "nodes"), {"leader": offered if shared else rank}, _leaders)
        if "absent" in choice:
            raise Absence(choice, self._roll_call.reports())
        if shared is None:
            _LOG.warning("rank %d cannot share memory with rank %d, so its checks go through the store", rank, offered)
        leaders = choice["leaders"]
        neighbours = [other for other in range(size) if leaders[other] == leaders[rank]]
        board = Board(shared or own, neighbours.index(rank), len(neighbours))
        return Session(self._store, Address(*offers["addresses"]["0"]).nonce, board, neighbours, len(set(leaders)))

    def _hold(self, ballot: Ballot, report: Report, judge: Callable[[list[Report]], Verdict]) -> tuple[Verdict, int]:
        """The verdict, and this rank's number in the order of arrival."""
        rank, size = self._group.rank, self._group.size
        ballot.file({"rank": rank, **report})
        arrival = ballot.count()
        verdict = None if arrival == size else self._poll(ballot.verdict)
        if verdict is None:
            reports = sorted(ballot.reports(), key=lambda report: report["rank"])
            missing = absence((report["rank"] for report in reports), size, self._patience)
            verdict = ballot.propose({**missing, "witness": rank} if missing else judge(reports))
        return verdict, arrival

    def _poll(self, look: Callable[[], Any]) -> Any:
        def look_unless_stale() -> Any:
            found = look()
            if found is None and self._roll_call.read("stale"):
                raise _Stale
            return found

        return self._patience.poll(look_unless_stale)

    def _confirm_absence(self, verdict: Verdict, arrival: int, closed: threading.Event) -> None:
        """A verdict from before this rank came may be of an earlier life. Its author vouches that it is not."""
        if self._group.rank == verdict["witness"]:
            _start_witness(self._roll_call, self._group.size, closed)
        elif self._group.rank in verdict["absent"]:
            vouched = self._poll(lambda: int(self._roll_call.read("vouched") or 0) >= arrival or None)
            verdict["unconfirmed"] = not vouched


def _offers(reports: list[Report]) -> Verdict:
    """The first rank of each host offers its memory to the rest."""
    firsts: dict[str, int] = {}
    first_on_host = [firsts.setdefault(report["host"], report["rank"]) for report in reports]
    return {"first on host": first_on_host, "addresses": {rank: reports[rank]["address"] for rank in firsts.values()}}


def _leaders(reports: list[Report]) -> Verdict:
    return {"leaders": [report["leader"] for report in reports]}


def _start_witness(roll_call: Ballot, size: int, closed: threading.Event) -> None:
    """Answer late ranks for as long as this life of the group lasts."""

    def answer() -> None:
        vouched = 0
        with suppress(RuntimeError):  # the store has gone, and the late ranks will find that too
            while vouched < size and not closed.wait(_WITNESS_PAUSE):
                if (arrived := int(roll_call.read("arrived") or 0)) > vouched:
                    roll_call.write("vouched", str(vouched := arrived).encode())

    def stop() -> None:
        closed.set()
        thread.join(1)

    thread = threading.Thread(target=answer, name="sp_attn witness", daemon=True)
    thread.start()
    atexit.register(stop)  # a thread that returns from the store while Python shuts down would abort the process
