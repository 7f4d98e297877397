"""What a rank says about its call: named fields, and a digest of them."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

DIGEST_BYTES = 16


class Claim:
    """All that must be equal on the ranks, by the names that an error gives it. Immutable, so it can be cached.

    Ranks whose digests differ compare the fields, so the order in which fields were given affects only speed.
    """

    __slots__ = ("_base", "_own", "digest", "is_told_apart")

    def __init__(self, fields: Mapping[str, str], base: "Claim | None" = None) -> None:
        self._own = own = dict(fields)
        self._base = base
        text = repr(own).encode()
        self.digest: bytes = hashlib.blake2s(base.digest + text if base else text, digest_size=DIGEST_BYTES).digest()
        # Whether the claim names one particular call, whichever thread makes it.
        self.is_told_apart: bool = (
            own.get("tag", "None") != "None" or "backward of" in own or (base is not None and base.is_told_apart)
        )

    def extended(self, more: Mapping[str, str]) -> "Claim":
        """With further fields, at a cost that depends on those alone."""
        return Claim(more, self)

    @property
    def fields(self) -> dict[str, str]:
        return {**(self._base.fields if self._base else {}), **self._own}


def printed(value: Any) -> str:
    """A value as a field of `agree`."""
    text = repr(_plain(value))
    return text if len(text) <= 120 else f"{text[:100]} ... (digest {hashlib.sha1(text.encode()).hexdigest()[:16]})"


def _plain(value: Any) -> Any:
    """A value that prints alike on all ranks if it is equal on all: no devices, and no hash order."""
    if isinstance(value, dict):
        return sorted(((_plain(key), _plain(item)) for key, item in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, tuple | list):
        return tuple(value if set(map(type, value)) <= {int} else map(_plain, value))  # boundaries may be many
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, _plain(
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        )
    if type(value).__repr__ is object.__repr__:  # it would print as an address
        if not hasattr(value, "__dict__"):
            raise TypeError(f"tag must be a value that can be compared between processes, such as an int; got {value}")
        return type(value).__name__, _plain(vars(value))
    return value.tolist() if hasattr(value, "tolist") else value
