"""Memory that the ranks of one node share. Each posts an entry for a call and reads the others'.

Python has no atomic operations, and a CPU may show one process's writes to another late and out of order. So each
message carries its call's number and a checksum, and counts only when both are right. Where order matters, a POSIX
semaphore serves as a fence. There is no lock that a killed process could keep.
"""

import ctypes
import struct
import time
from collections.abc import Callable
from typing import TypeVar
from zlib import crc32

from sp_attn.comm.agreement.claim import DIGEST_BYTES
from sp_attn.comm.agreement.memory import Memory, libc

Found = TypeVar("Found")
Entry = tuple[bytes, tuple[int, ...]]  # a claim's digest, and numbers for all to see

MOST_NUMBERS = 5
_ENTRY = struct.Struct(f"<Q{DIGEST_BYTES}sB{MOST_NUMBERS}q")  # call, digest, how many numbers, numbers
_PADDING = (0,) * MOST_NUMBERS
_SLOT = _ENTRY.size + 4
_ANNOUNCEMENT = struct.Struct("<QII")  # call, length and checksum of the text that follows
_LINE = 64  # room for a nonce or a semaphore
_FENCE, _OBJECTIONS, _BELLS = _LINE, 2 * _LINE, 3 * _LINE  # offsets; the nonce comes first
_SPIN_SECONDS = 200e-6  # a few times what it costs to sleep and be woken


def capacity(group_size: int) -> int:
    """Bytes enough for all ranks on one node, and for the text of all their numbers. Untouched pages cost nothing."""
    return _BELLS + 1024 + group_size * (_LINE + 1 + 2 * _SLOT + 24 * MOST_NUMBERS)


def new_memory(group_size: int) -> Memory:
    memory = Memory.create(capacity(group_size))
    libc().sem_init(memory.pointer(_FENCE), 1, 0)
    return memory


class Board:
    """The view of the rank in `seat`, one of `seats`.

    Odd and even calls have their own slots. That is enough, as no rank can be two calls ahead of another.
    """

    def __init__(self, memory: Memory, seat: int, seats: int) -> None:
        self._memory, self._bytes, self._seat, self._seats = memory, memory.bytes, seat, seats
        self._asleep = slice(_BELLS + seats * _LINE, _BELLS + seats * (_LINE + 1))  # a byte for each seat
        self._nobody = bytes(seats)
        first, length = self._asleep.stop, seats * _SLOT
        self._slots = slice(first, first + length), slice(first + length, first + 2 * length)
        self._announcement = first + 2 * length
        self._fence = memory.pointer(_FENCE)
        self._bells = [memory.pointer(_BELLS + other * _LINE) for other in range(seats)]
        quick = ctypes.PyDLL(None)  # it keeps the GIL, which a busy thread would not soon give back
        self._raise, self._lower = quick.sem_post, quick.sem_trywait
        libc().sem_init(self._bells[seat], 1, 0)  # nobody rings it before this rank has gone to sleep

    def post(self, call: int, entry: Entry) -> None:
        digest, numbers = entry
        packed = _ENTRY.pack(call, digest, len(numbers), *numbers, *_PADDING[len(numbers) :])
        slot = packed + crc32(packed).to_bytes(4)
        start = self._slots[call & 1].start + self._seat * _SLOT
        self._bytes[start : start + _SLOT] = slot
        self._entry, self._all_alike = entry, slot * self._seats

    def all_entries(self, call: int) -> list[Entry] | None:
        """By seat, once all have posted."""
        slots = self._bytes[self._slots[call & 1]]
        if slots == self._all_alike:
            return [self._entry] * self._seats
        if slots[::_SLOT].count(call & 0xFF) < self._seats:  # a quick look at the first byte of each
            return None
        entries = self.entries(call)
        return list(entries.values()) if len(entries) == self._seats else None

    def entries(self, call: int) -> dict[int, Entry]:
        """Of the seats that have posted."""
        slots, entries = self._bytes[self._slots[call & 1]], {}
        for seat in range(self._seats):
            slot = slots[seat * _SLOT : (seat + 1) * _SLOT]
            posted_call, digest, count, *numbers = _ENTRY.unpack_from(slot)
            if posted_call == call and slot[-4:] == crc32(slot[:-4]).to_bytes(4):
                entries[seat] = digest, tuple(numbers[:count])
        return entries

    def announce(self, call: int, text: bytes) -> None:
        """Only the first seat may."""
        message = _ANNOUNCEMENT.pack(call, len(text), crc32(text, call)) + text
        self._bytes[self._announcement : self._announcement + len(message)] = message
        self.wake_sleepers()

    def announcement(self, call: int) -> bytes | None:
        announced_call, length, checksum = _ANNOUNCEMENT.unpack_from(self._bytes, self._announcement)
        if announced_call != call:
            return None
        start = self._announcement + _ANNOUNCEMENT.size
        text = self._bytes[start : start + length]
        return text if text and crc32(text, call) == checksum else None

    def object_to(self, call: int) -> None:
        """Tell the node not to trust the board for this call's verdict."""
        start = _OBJECTIONS + 8 * (call & 1)
        self._bytes[start : start + 8] = call.to_bytes(8)
        self.wake_sleepers()

    def has_objection(self, call: int) -> bool:
        start = _OBJECTIONS + 8 * (call & 1)
        return self._bytes[start : start + 8] == call.to_bytes(8)

    def fence(self) -> None:
        """Of two ranks that pass this, the later one sees all that the earlier one had written or seen."""
        self._raise(self._fence)
        self._lower(self._fence)

    def wake_sleepers(self) -> None:
        """Also a fence."""
        self.fence()
        asleep = self._bytes[self._asleep]
        if asleep != self._nobody:
            for seat, flag in enumerate(asleep):
                if flag:
                    self._bytes[self._asleep.start + seat] = 0
                    self._raise(self._bells[seat])

    def spin(self, look: Callable[[int], Found | None], call: int) -> Found | None:
        """Look for a moment, offering the core to other processes in between."""
        until, offer_core = time.perf_counter() + _SPIN_SECONDS, libc().sched_yield
        while (found := look(call)) is None and time.perf_counter() < until:
            offer_core()
        return found

    def sleep(self, look: Callable[[int], Found | None], call: int, seconds: float) -> Found | None:
        """Until woken, a signal comes or the time is up. Look before and after."""
        flag = self._asleep.start + self._seat
        self._bytes[flag] = 1
        self.fence()  # a rank that writes after the look below will see the flag
        if look(call) is None and not self.has_objection(call):
            until = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
            libc().sem_timedwait(self._bells[self._seat], until)
        self._bytes[flag] = 0
        return look(call)
