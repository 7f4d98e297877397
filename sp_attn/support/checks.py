"""Validating plain arguments, with errors that name them."""

import math
import operator
import sys
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sp_attn.support.limits import Limit

_READ_FROM_DEVICE = WeakTensorKeyDictionary()  # tensor -> (version, values)


def integer(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, bool):
        with suppress(TypeError):
            number = operator.index(value)
            if number < minimum:
                raise ValueError(f"{name} must be {minimum} or more; got {number}")
            return number
    raise NotAnInteger(f"{name} must be an integer; got {value!r}")


def integers(name: str, values: Any) -> tuple[int, ...]:
    with suppress(TypeError):
        items = tuple(values.tolist() if hasattr(values, "tolist") else values)
        if bool not in map(type, items):  # a mask would be read as the indices 0 and 1
            return tuple(map(operator.index, items))
    raise NotAnInteger(f"{name} must be a flat sequence of integers; got {values!r:.200}")


class NotAnInteger(TypeError, ValueError):
    """A wrong type to some callers, and a bad value to others."""


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def positive(name: str, value: Any, alternative: str) -> float:
    with suppress(OverflowError):  # an integer beyond the floats
        if not isinstance(value, bool) and isinstance(value, Real) and 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"{name} must be a positive, finite number, {alternative}; got {value!r}")


def timeout_seconds(timeout: Any) -> float | None:
    if isinstance(timeout, int | Fraction) and timeout > sys.maxsize:  # as good as for ever, and it fits a float
        timeout = sys.maxsize
    return None if timeout is None else positive("timeout", timeout, "in seconds, or None for the group's")


def document_boundaries(cu_seqlens: Iterable[int] | Tensor) -> tuple[int, ...]:
    Limit.DOCUMENTS.check(_length_if_known(cu_seqlens) - 1)  # before reading them all
    if isinstance(cu_seqlens, Tensor) and not cu_seqlens.is_cpu and not cu_seqlens.is_inference():
        # Reading it waits for the device, so it is remembered. Inference tensors do not count their changes.
        version, values = _READ_FROM_DEVICE.get(cu_seqlens, (None, ()))
        if version != cu_seqlens._version:
            values = integers("cu_seqlens", cu_seqlens)
            _READ_FROM_DEVICE[cu_seqlens] = cu_seqlens._version, values
        return _ordered(values)
    return _ordered(integers("cu_seqlens", cu_seqlens))


def _length_if_known(values: Any) -> int:
    return values.numel() if isinstance(values, Tensor) else operator.length_hint(values)


@lru_cache(maxsize=16)
def _ordered(boundaries: tuple[int, ...]) -> tuple[int, ...]:
    Limit.DOCUMENTS.check(len(boundaries) - 1)
    if not boundaries or boundaries[0] != 0:
        raise ValueError(
            "cu_seqlens must run from 0 to the sequence's length, as [0, 3, 8] does for documents of 3 and 5 "
            f"tokens; it starts with {list(boundaries[:3])}"
        )
    for index, (before, after) in enumerate(pairwise(boundaries), 1):
        if after < before:
            raise ValueError(
                f"cu_seqlens must never decrease, but entry {index} is {after} after {before}; pass the running "
                "total of the documents' lengths"
            )
    return boundaries
