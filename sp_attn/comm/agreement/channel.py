"""One group's meetings over its whole life: the first one, the digests, and the full records when those differ."""

import threading
from datetime import timedelta

from sp_attn.comm.agreement import joining, messages
from sp_attn.comm.agreement.ballot import Ballot, Patience, Report, Verdict, absence
from sp_attn.comm.agreement.claim import DIGEST_BYTES, Claim
from sp_attn.comm.agreement.meeting import Meetings
from sp_attn.comm.agreement.threads import Turn
from sp_attn.comm.group import Group
from sp_attn.errors import RankMismatchError


class Channel:
    def __init__(self, group_timeout: timedelta) -> None:
        self.turn = Turn(group_timeout.total_seconds())
        self.calls = 0
        self.meetings: Meetings | None = None
        self._refusal: str | None = None  # of all further calls
        self._closed = threading.Event()

    def close(self) -> None:
        self._refusal, self.meetings = "this process group has been destroyed; build the module with a new one", None
        self._closed.set()

    def meet(self, group: Group, said: Claim | str, numbers: tuple[int, ...], timeout: float | None) -> Verdict:
        """`said` is a claim, or the error that this rank is about to raise. Returns "alike" or "each", or raises."""
        if self._refusal:
            raise RankMismatchError(self._refusal)
        try:
            verdict = self._meet(group, said, numbers, Patience(group, timeout))
        except joining.Absence as missing:
            self._refusal = messages.absence(missing.verdict, missing.reports, group)
            raise RankMismatchError(self._refusal) from None
        except BaseException as error:
            self._refusal = f"an earlier attention call was interrupted by {error!r}. {messages.OUT_OF_STEP}"
            raise
        if "problem" in verdict:
            raise RankMismatchError(verdict["problem"])
        return verdict

    def _meet(self, group: Group, said: Claim | str, numbers: tuple[int, ...], patience: Patience) -> Verdict:
        error = said if isinstance(said, str) else None
        meetings = self.meetings
        if meetings is None:
            session = joining.join(group, error, patience, self._closed)
            meetings = self.meetings = Meetings(session, group.rank, group.size)
            patience = patience.renewed()
        meetings.begin()
        if isinstance(said, str):
            _records(meetings).file({"rank": group.rank, "error": error})  # now, so that a timeout can quote it
            digest = group.rank.to_bytes(DIGEST_BYTES)  # unlike any other rank's
        else:
            digest = said.digest
        verdict = meetings.compare((digest, numbers), patience)
        if "differ" in verdict:
            if isinstance(said, Claim):
                _records(meetings).file({"rank": group.rank, "fields": said.fields, "numbers": numbers})
            verdict = _compare_records(_records(meetings), group, patience.renewed())
        if "absent" in verdict:
            raise joining.Absence(verdict, _records(meetings).reports())
        return verdict


def _records(meetings: Meetings) -> Ballot:
    return Ballot(meetings.store, f"{meetings.number}/records")


def _compare_records(ballot: Ballot, group: Group, patience: Patience) -> Verdict:
    verdict = None if ballot.count() == group.size else patience.poll(ballot.verdict)
    verdict = verdict or ballot.propose(_judge(ballot.reports(), group, patience))
    if "absent" not in verdict and ballot.count("left") == group.size:
        ballot.clear("left")
    return verdict


def _judge(records: list[Report], group: Group, patience: Patience) -> Verdict:
    if missing := absence((record["rank"] for record in records), group.size, patience):
        return missing
    records.sort(key=lambda record: record["rank"])
    problem = messages.disagreement(records, group)
    return {"problem": problem} if problem else {"each": [record["numbers"] for record in records]}
