"""One round through the store: participants file reports, and the first verdict that is written stands."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from sp_attn.comm.group import Group

Found = TypeVar("Found")
Report = dict[str, Any]
Verdict = dict[str, Any]

_LONGEST_PAUSE = 0.01  # seconds between two looks at the store


class Patience:
    """How long a rank waits, counted from now."""

    __slots__ = ("_begun", "_group", "_timeout")

    def __init__(self, group: Group, timeout: float | None) -> None:
        self._group, self._timeout, self._begun = group, timeout, time.monotonic()

    @property
    def seconds(self) -> float:
        if self._timeout is None:  # looked up only by a rank that has to wait
            self._timeout = self._group.timeout().total_seconds()
        return max(self._timeout, 1e-3)

    def left(self) -> float:
        return self._begun + self.seconds - time.monotonic()

    def renewed(self) -> "Patience":
        return Patience(self._group, self._timeout)

    def at_most(self, seconds: float) -> "Patience":
        return Patience(self._group, min(seconds, self.left()))

    def poll(self, look: Callable[[], Found | None]) -> Found | None:
        """The first thing found in time. A store's own `wait` would ignore Ctrl-C."""
        begun = time.monotonic()
        while (found := look()) is None and (left := self.left()) > 0:
            time.sleep(min((time.monotonic() - begun) / 8, _LONGEST_PAUSE, left))
        return found


class Ballot:
    def __init__(self, store: Any, name: str) -> None:
        self._store, self._name = store, name

    def file(self, report: Report) -> None:
        self._store.append(f"{self._name}/reports", json.dumps(report) + "\n")

    def reports(self) -> list[Report]:
        return list(map(json.loads, (self.read("reports") or b"").splitlines()))

    def count(self, key: str = "arrived") -> int:
        """Count this participant, and return its number, from 1."""
        return self._store.add(f"{self._name}/{key}", 1)

    def verdict(self) -> Verdict | None:
        text = self.read("verdict")
        return None if text is None else json.loads(text)

    def propose(self, verdict: Verdict) -> Verdict:
        """Returns the verdict that stands, which may be another's."""
        return json.loads(self._store.compare_set(f"{self._name}/verdict", "", json.dumps(verdict)))

    def write(self, key: str, value: bytes) -> None:
        self._store.set(f"{self._name}/{key}", value)

    def read(self, key: str) -> bytes | None:
        """A swap that cannot match takes one round trip and never blocks, unlike `get`."""
        value = self._store.compare_set(f"{self._name}/{key}", "?", "?")
        return None if value == b"?" else value

    def clear(self, *further_keys: str) -> None:
        for key in ("reports", "arrived", "verdict", *further_keys):
            self._store.delete_key(f"{self._name}/{key}")


def absence(present: Iterable[int], size: int, patience: Patience) -> Verdict | None:
    """The verdict on a group of `size`, if some of its ranks are not among those `present`."""
    absent = sorted(set(range(size)).difference(present))
    return {"absent": absent, "seconds": patience.seconds} if absent else None
