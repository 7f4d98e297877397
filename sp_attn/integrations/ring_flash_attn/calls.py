"""Calls in flash-attn's manner: options come with each call, where `SPAttention` takes them when it is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from torch import Tensor

from sp_attn.attention import SPAttention
from sp_attn.comm import agreement
from sp_attn.comm.group import GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.support.checks import integers

BATCHED = ("batch", "tokens", "heads", "head_dim")
VARLEN = ("tokens", "heads", "head_dim")


def attention_for(group: GroupRef, *, window_size: Any, alibi_slopes: Tensor | None, **options: Any) -> SPAttention:
    """The other options have the same names in `SPAttention`."""
    if alibi_slopes is not None:
        raise UnsupportedError("alibi_slopes is not offered, nor any other additive bias; pass None")
    return _attention_on(group, window_size=integers("window_size", window_size), **options)


@lru_cache(maxsize=32, typed=True)
def _attention_on(group: GroupRef, **options: Any) -> SPAttention:
    return SPAttention(group.group, **options)


@contextmanager
def errors_shared(group: GroupRef) -> Iterator[None]:
    """The other ranks would wait in their next check for one that raised before it."""
    try:
        yield
    except Exception as error:
        if (ranks := group.resolve()).size > 1:
            agreement.report_failure(ranks, error, None)
        raise


def unpacked(name: str, x: Any, dimensions: tuple[str, ...], count: int = 1) -> tuple[Tensor, ...]:
    """The `count` tensors that the argument `name` stacks just before its heads."""
    expected = dimensions if count == 1 else (*dimensions[:-2], str(count), *dimensions[-2:])
    if not isinstance(x, Tensor) or x.ndim != len(expected) or (count > 1 and x.shape[-3] != count):
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x)
        raise ValueError(f"{name} must be a tensor [{', '.join(expected)}]; got {got}")
    return (x,) if count == 1 else x.unbind(-3)
