"""Memory that only the user's own processes can reach, and that leaves nothing behind."""

import ctypes
import mmap
import os
import secrets
import weakref
from functools import cache
from typing import Any, NamedTuple

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class Address(NamedTuple):
    path: str
    nonce: str


class Memory:
    """A file without a name, which starts with a nonce. It ends with the last process that has it open."""

    def __init__(self, descriptor: int, nonce: str, size: int) -> None:
        self.bytes = mmap.mmap(descriptor, size)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self.address = Address(f"/proc/{os.getpid()}/fd/{descriptor}", nonce)
        if descriptor >= 0:
            weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, size: int) -> "Memory":
        """Where the system has no such files, it is memory that no other rank will be able to open."""
        nonce, descriptor = secrets.token_hex(16), -1
        if hasattr(libc(), "memfd_create"):  # conda's Python lacks os.memfd_create
            descriptor = libc().memfd_create(f"sp_attn-{nonce}".encode(), _CLOSE_ON_EXEC)
        if descriptor >= 0:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
        memory = cls(descriptor, nonce, size)
        memory.bytes[: len(nonce)] = nonce.encode()
        return memory

    @classmethod
    def open(cls, address: Address, size: int) -> "Memory | None":
        """Another rank's, or None unless it proves to be that very memory."""
        path, nonce = address
        try:
            if nonce not in os.readlink(path):  # in another container the path may lead to anything
                return None
            descriptor = os.open(path, os.O_RDWR)
        except OSError:
            return None
        if os.pread(descriptor, len(nonce), 0) != nonce.encode():
            os.close(descriptor)
            return None
        return cls(descriptor, nonce, size)

    def pointer(self, offset: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.start + offset)


@cache
def libc() -> Any:
    """Its functions run without the GIL."""
    return ctypes.CDLL(None)
