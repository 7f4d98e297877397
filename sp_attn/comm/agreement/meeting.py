"""Comparing the ranks' digests: on the board inside a node, and through the store between the nodes' leaders.

On one node, a rank that sees all entries needs no verdict. A rank that tires of waiting objects on the board, and
then lets the store decide. It reads the board after its objection, and the others read objections after the board,
each behind a fence. So if any rank went ahead, the objector sees all entries too, and proposes the same.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from sp_attn.comm.agreement.ballot import Ballot, Found, Patience, Report, Verdict, absence
from sp_attn.comm.agreement.board import Entry
from sp_attn.comm.agreement.joining import Session

_LONG_WAIT = 0.5  # seconds, after which a node says who is there, so that a timeout elsewhere blames the right ranks
_CALLS_PER_FILE = 100


class Meetings:
    """A verdict has one of "alike" (the numbers that all ranks gave), "each" (those by rank), "differ" or "absent"."""

    def __init__(self, session: Session, rank: int, size: int) -> None:
        self.store, self._nonce, self._board, self._neighbours, self.nodes = session
        self._rank, self._size = rank, size
        self._file = _file_behind(self.store) if self.nodes > 1 else None
        self.number = 0

    def begin(self) -> None:
        self.number += 1
        if self._file and self.number % _CALLS_PER_FILE == 1:
            # A file store only ever appends. So we use files beside it. With a size of 1, the last to close deletes.
            self.store = dist.FileStore(f"{self._file}.sp_attn-{self._nonce}-{self.number}", 1)

    def compare(self, entry: Entry, patience: Patience) -> Verdict:
        board, call = self._board, self.number
        try:
            board.post(call, entry)
            if self.nodes > 1:
                verdict = self._lead(patience) if self._rank == self._neighbours[0] else self._follow(patience)
                return verdict or self._settle(patience)
            entries = board.all_entries(call) or self._wait(board.all_entries, patience)
            board.wake_sleepers()
            return self._settle(patience) if entries is None or board.has_objection(call) else _compared(entries)
        except BaseException:  # such as Ctrl-C: the ranks that come later must not start an exchange with this one
            board.object_to(call)
            with suppress(RuntimeError):
                verdict = self._judge(patience)
                self._ballot().propose({**verdict, "interrupted": self._rank} if "absent" in verdict else verdict)
            raise

    def _lead(self, patience: Patience) -> Verdict | None:
        entries = self._wait(self._board.all_entries, patience)
        if entries is None:
            return None
        ballot = self._ballot()
        ballot.file(self._report(dict(enumerate(entries))))
        arrival = ballot.count()
        if arrival == 1:  # it has to wait anyway. All ranks came to the last call, so are done with the one before
            Ballot(self.store, str(self.number - 2)).clear()
        verdict = ballot.propose(self._judge(patience)) if arrival == self.nodes else patience.poll(ballot.verdict)
        if verdict is not None:
            self._board.announce(self.number, json.dumps(verdict).encode())
        return verdict

    def _follow(self, patience: Patience) -> Verdict | None:
        self._board.fence()  # so that the last of the node to post sees all entries
        if self._board.all_entries(self.number):
            self._board.wake_sleepers()
        text = self._wait(self._board.announcement, patience)
        return None if text is None else json.loads(text)

    def _wait(self, look: Callable[[int], Found | None], patience: Patience) -> Found | None:
        """What `look` finds on the board, or None if the store must settle the call."""
        board, call = self._board, self.number
        found = board.spin(look, call)
        if found is not None:
            return found
        reported: dict[int, Entry] = {}
        pause = min(_LONG_WAIT, patience.seconds / 4)
        next_report = time.monotonic() + pause
        while found is None and not board.has_objection(call) and (left := patience.left()) > 0:
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + pause
                present = board.entries(call)
                if self._neighbours[min(present)] == self._rank:  # one rank speaks for the node
                    if self.nodes > 1 and present != reported:
                        self._ballot().file(self._report(reported := present))
                    if self._ballot().verdict():  # this also notices a store that has gone
                        return None
            found = board.sleep(look, call, min(left, next_report - time.monotonic()))
        return found

    def _settle(self, patience: Patience) -> Verdict:
        ballot = self._ballot()
        if self._board.has_objection(self.number) and (verdict := patience.at_most(_LONG_WAIT).poll(ballot.verdict)):
            return verdict  # the objector's own, which names its timeout
        self._board.object_to(self.number)
        return ballot.propose(self._judge(patience))

    def _judge(self, patience: Patience) -> Verdict:
        reports = [*self._ballot().reports(), self._report(self._board.entries(self.number))]
        entries = {
            rank: (digest, tuple(numbers))
            for report in reports
            for digest, numbers, ranks in report["entries"]
            for rank in ranks
        }
        return absence(entries, self._size, patience) or _compared([entries[rank] for rank in range(self._size)])

    def _report(self, entries_by_seat: dict[int, Entry]) -> Report:
        holders = defaultdict(list)
        for seat, entry in entries_by_seat.items():
            holders[entry].append(self._neighbours[seat])
        return {"entries": [(digest.hex(), numbers, ranks) for (digest, numbers), ranks in holders.items()]}

    def _ballot(self) -> Ballot:
        return Ballot(self.store, str(self.number))


def _compared(entries: list[Any]) -> Verdict:
    digest, numbers = first = entries[0]
    if entries.count(first) == len(entries):
        return {"alike": numbers}
    if any(other != digest for other, _ in entries):
        return {"differ": True}
    return {"each": [numbers for _, numbers in entries]}


def _file_behind(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.path if isinstance(store, dist.FileStore) else None  # type: ignore[attr-defined]
