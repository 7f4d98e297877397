"""Telling when the calls of different threads could be paired up.

A lock is not enough: one rank may run thread A's call while another runs thread B's. Nor can all ranks be held to one
thread, since a server's thread on one rank may rightly meet the main threads of the rest. So the ranks compare their
threads' names. They refuse if two of them call from different threads while each has the other's thread at work too.
"""

import sys
import threading
from types import FrameType
from zlib import crc32

from sp_attn.comm.agreement import messages
from sp_attn.errors import RankMismatchError

# In place of a thread's number:
ANY_THREAD = -1  # the claim tells the call apart
CROWDED = -2  # threads are known to compete on this rank

# Where a pool's worker waits for work. Which worker takes a job is chance, so an idle one is no rival.
_IDLE = {("concurrent.futures.thread", "_worker"), ("multiprocessing.pool", "worker"), ("queue", "get")}
_MOST_COMPARED = 63  # different threads in one call: the bits of a number on the board


class Turn:
    """One group's lock, which notices when threads compete for it. The thread that holds it may enter again."""

    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = min(longest_wait, threading.TIMEOUT_MAX)  # seconds
        self._lock = threading.RLock()
        self._depth = 0
        self._queue: list[None] = []  # an item for each waiting thread, as appending is atomic
        self._had_to_wait = False
        self._suspects: set[threading.Thread] = set()
        self.is_checked = False  # whether the ranks have met about the holder's call

    def __enter__(self) -> None:
        if not self._lock.acquire(False):
            self._queue.append(None)
            try:
                if not self._lock.acquire(timeout=self._longest_wait):
                    raise RankMismatchError(messages.HELD_BY_ANOTHER_THREAD)
            finally:
                self._queue.pop()
            self._had_to_wait = True
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        may_have_mixed = False
        if not self._depth:
            may_have_mixed = (self._had_to_wait or bool(self._queue)) and not self.is_checked
            self._had_to_wait = self.is_checked = False
        self._lock.release()
        if may_have_mixed and error is None:  # only now, so that no rank is left inside an exchange
            raise RankMismatchError(messages.UNCHECKED_OVERLAP)

    def caller(self) -> int:
        thread = threading.current_thread()
        return CROWDED if self._had_to_wait or self._queue or thread in self._suspects else _number(thread)

    def distrust_threads(self) -> None:
        """After a refusal. When one rival has ended, the other's next call would look innocent."""
        self._suspects = set(_python_threads()) - {threading.main_thread()}


def at_work_here(callers: list[int]) -> int:
    """A bit for each of the ranks' calling threads, set if this process has a busy thread of that name."""
    frames = sys._current_frames()
    busy = {_number(thread) for thread in _python_threads() if not _is_idle(frames.get(thread.ident or 0))}
    return sum(bit for caller, bit in _bits(callers).items() if caller in busy)


def crossed_ranks(callers: list[int], at_work: list[int]) -> list[int]:
    """The ranks with a thread at work that is calling elsewhere, on a rank that has their own caller at work."""
    bits = _bits(callers)
    at_work_beside = dict.fromkeys(callers, 0)  # by caller, over all ranks where it calls
    for caller, threads in zip(callers, at_work, strict=True):
        at_work_beside[caller] |= threads
    return [
        rank
        for rank, (caller, threads) in enumerate(zip(callers, at_work, strict=True))
        if any(threads & bit and at_work_beside[other] & bits[caller] for other, bit in bits.items() if other != caller)
    ]


def _bits(callers: list[int]) -> dict[int, int]:
    return {caller: 1 << index % _MOST_COMPARED for index, caller in enumerate(dict.fromkeys(callers))}


def _number(thread: threading.Thread) -> int:
    return crc32(thread.name.encode(errors="replace"))


def _python_threads() -> list[threading.Thread]:
    """Without those that C++ started, such as autograd's, which only work for a thread that waits for them."""
    return [thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-")]


def _is_idle(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") == "threading":
        frame = frame.f_back
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _IDLE
