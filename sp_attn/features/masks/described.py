"""Masks that are given by their outline, and so are never spelled out pair by pair."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from sp_attn.plan.geometry import ranges, stripes
from sp_attn.plan.geometry.ranges import Range
from sp_attn.plan.geometry.stripes import Edge, KeyRun, Stripe
from sp_attn.support.checks import integers
from sp_attn.support.limits import Limit

_SHAPES = {"full": stripes.rectangle, "causal": stripes.triangle}
_SLICE = '((q_start, q_stop), (k_start, k_stop), "full" or "causal")'


def of_slices(slices: Iterable[Any], q_len: int, kv_len: int) -> list[Stripe]:
    if not isinstance(slices, Iterable):
        raise TypeError(f"slices must be a list of {_SLICE}; got {slices!r:.200}")
    given = list(islice(slices, Limit.MASK_PIECES.most + 1))
    Limit.MASK_PIECES.check(len(given))
    shapes = [_of_slice(entry, f"slices[{index}]", q_len, kv_len) for index, entry in enumerate(given)]
    return stripes.union(sorted(shapes))  # neighbours are united first


def _of_slice(entry: Any, name: str, q_len: int, kv_len: int) -> list[Stripe]:
    if not isinstance(entry, tuple | list) or len(entry) != 3:
        raise ValueError(f"{name} must be {_SLICE}; got {entry!r:.200}")
    queries, keys, kind = entry
    if not isinstance(kind, str) or kind not in _SHAPES:
        raise ValueError(f'{name} has the unknown kind {kind!r:.200}; use "full" or "causal"')
    rows = _range(f"the queries of {name}", queries, "q_len", q_len)
    return _SHAPES[kind](rows, _range(f"the keys of {name}", keys, "kv_len", kv_len))


def _range(name: str, given: Any, length_name: str, length: int) -> Range:
    bounds = (given.start, given.stop) if isinstance(given, range) and given.step == 1 else integers(name, given)
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] <= length:
        raise ValueError(
            f"{name} must be (start, stop) with 0 <= start <= stop <= {length_name} = {length}; got {given!r:.200}"
        )
    return bounds[0], bounds[1]


def of_causal_blocks(length: int, block: int, window: int | None, sink: int) -> list[Stripe]:
    whole = (0, length)
    if block == 1:  # straight edges, in place of a step for each token
        causal = stripes.triangle(whole, whole)
        recent = stripes.intersection(causal, stripes.band(length, length, -1 if window is None else window, 0))
        return stripes.union([recent, stripes.intersection(causal, stripes.rectangle(whole, (0, sink)))])

    def stripe(start: int) -> Stripe:
        stop = min(start + block, length)
        first = 0 if window is None else max(start - window * block, 0)
        seen = ranges.union([(0, min(sink, stop)), (first, stop)])
        return Stripe(start, stop, tuple(KeyRun(Edge(low), Edge(high)) for low, high in seen))

    starts = range(0, length, block)
    Limit.MASK_PIECES.check(len(starts))
    return [stripe(start) for start in starts]
