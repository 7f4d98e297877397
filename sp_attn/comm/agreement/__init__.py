"""Checking on the host, through the group's store, that all ranks are about to make the same call.

Each rank appends its record and counts itself in. The last to arrive reads all records and publishes a verdict.
A rank that tires of waiting publishes one instead. The first verdict written stands, so all ranks obey the same.
"""

import json
import os
from collections import defaultdict
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from sp_attn.comm.agreement.claim import Claim, printed
from sp_attn.comm.agreement.threads import one_at_a_time
from sp_attn.comm.group import Group
from sp_attn.errors import RankMismatchError

__all__ = ["Claim", "agree", "last_call", "one_at_a_time", "printed", "report_failure"]

_LONGEST_QUOTE = 2000

Record = dict[str, Any]  # "rank", and either "error" or "fields" and "shared"
Verdict = dict[str, Any]  # either "shared" or "problem"; "final" if the ranks can no longer be paired up


def agree(group: Group, claim: Claim, shared: tuple[int, ...] | None, timeout: float | None) -> list[Any]:
    """Raise `RankMismatchError` unless all ranks pass equal claims. Returns every rank's `shared`."""
    verdict = _channel(group).meet(group, {"fields": claim.fields, "shared": shared}, timeout)
    if "problem" in verdict:
        raise RankMismatchError(verdict["problem"])
    return verdict["shared"]


def last_call(group: Group) -> int:
    """The number of the group's latest meeting, which is the same on all ranks."""
    return _channel(group).calls


def report_failure(group: Group, error: Exception, timeout: float | None) -> None:
    """Stand in for `agree` on a rank that is about to raise, so that the others raise too."""
    _channel(group).meet(group, {"error": f"{type(error).__name__}: {error}"[:_LONGEST_QUOTE]}, timeout)


class _Channel:
    """One group's keys in the store, and its count of calls."""

    def __init__(self, group: Group) -> None:
        assert group.members is not None
        store: Any = group.store()  # PyTorch's type stubs lack `clone` and `append`
        store = store.clone()  # a connection of our own, as we block on it
        # The store outlives restarts and destroyed groups, whose keys must not be taken for ours.
        prefix = f"sp_attn/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        generation = store.add(f"{prefix}/generation/{group.rank}", 1)
        self.store: Any = dist.PrefixStore(f"{prefix}/{generation}", store)
        self.calls = 0
        self.final: Verdict | None = None

    def meet(self, group: Group, record: Record, timeout: float | None) -> Verdict:
        if self.final:
            return self.final
        self.calls += 1
        store, call = self.store, self.calls
        store.append(f"{call}/records", json.dumps({"rank": group.rank, **record}) + "\n")
        arrived = store.add(f"{call}/arrived", 1)
        if arrived == 1:  # it has to wait anyway. All ranks came to the last call, so are done with the one before
            for key in ("records", "arrived", "verdict"):
                store.delete_key(f"{call - 2}/{key}")
        if arrived == group.size:
            verdict = self._publish(_judge(self._records(), group))
        else:
            patience = group.timeout() if timeout is None else timedelta(seconds=max(timeout, 1e-3))
            try:
                store.wait([f"{call}/verdict"], patience)
            except RuntimeError:  # stores differ in the subclass; a lost connection fails again below
                records = self._records()
                complete = len(records) == group.size
                verdict = self._publish(_judge(records, group) if complete else _absence(records, group, patience))
            else:
                verdict = json.loads(self._read("verdict"))
        if verdict.get("final"):
            self.final = verdict
        return verdict

    def _records(self) -> list[Record]:
        return sorted(map(json.loads, self._read("records").splitlines()), key=lambda record: record["rank"])

    def _read(self, key: str) -> bytes:
        """Of a key that exists. A swap that cannot match takes one round trip, where `get` takes two."""
        return self.store.compare_set(f"{self.calls}/{key}", "?", "?")

    def _publish(self, verdict: Verdict) -> Verdict:
        return json.loads(self.store.compare_set(f"{self.calls}/verdict", "", json.dumps(verdict)))


_CHANNELS: WeakKeyDictionary[Any, _Channel] = WeakKeyDictionary()


def _channel(group: Group) -> _Channel:
    assert group.members is not None
    if group.members not in _CHANNELS:
        _CHANNELS[group.members] = _Channel(group)
    return _CHANNELS[group.members]


def _judge(records: list[Record], group: Group) -> Verdict:
    if failures := _failures(records, group):
        return {"problem": f"this attention call was refused elsewhere in the group.{failures}"}
    first = records[0]["fields"]
    if all(record["fields"] == first for record in records):
        return {"shared": [record["shared"] for record in records]}
    lines = []
    for field in dict.fromkeys(field for record in records for field in record["fields"]):
        holders = _ranks_by_value({record["rank"]: record["fields"].get(field, "not checked") for record in records})
        if len(holders) > 1:
            lines.append(f"\n  {field}: " + "; ".join(f"{value} on {_named(ranks, group)}" for value, ranks in holders))
    return {"problem": "the ranks disagree about this attention call; pass the same on all of them." + "".join(lines)}


def _absence(records: list[Record], group: Group, patience: timedelta) -> Verdict:
    missing = sorted(set(range(group.size)) - {record["rank"] for record in records})
    problem = (
        f"{_named(missing, group)} did not arrive at this attention call within the timeout of "
        f"{patience.total_seconds():g} s. Every rank of the group must make the same calls in the same order; raise "
        "`timeout` if a rank is only slow. The ranks are now out of step, so this group refuses further calls."
    )
    return {"problem": problem + _failures(records, group), "final": True}


def _failures(records: list[Record], group: Group) -> str:
    errors = _ranks_by_value({record["rank"]: record["error"] for record in records if "error" in record})
    return "".join(f"\n  {_named(ranks, group)} raised {error}" for error, ranks in errors)


def _ranks_by_value(values: dict[int, str]) -> list[tuple[str, list[int]]]:
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return list(ranks.items())


def _named(ranks: list[int], group: Group) -> str:
    def listed(numbers: list[int]) -> str:
        shown = ", ".join(map(str, numbers[:16])) + (f" and {len(numbers) - 16} more" if numbers[16:] else "")
        return f"rank{'s' if numbers[1:] else ''} {shown}"

    in_world = group.global_ranks()
    world_ranks = [in_world[rank] for rank in ranks]
    return listed(ranks) + ("" if world_ranks == ranks else f" (global {listed(world_ranks)})")
