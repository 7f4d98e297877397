"""`Mask`: which keys each query sees."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from sp_attn.features.masks import described, function
from sp_attn.features.masks.scanned import scan
from sp_attn.plan.geometry.striped_mask import StripedMask
from sp_attn.plan.geometry.stripes import Edge, KeyRun, Stripe, tidied
from sp_attn.support.checks import integer
from sp_attn.support.limits import Limit

_HEADER = 3  # numbers in a table before its runs: the digest, q_len and kv_len
_RUN = 7  # numbers for each run


@dataclass(frozen=True, repr=False)
class Mask:
    """An immutable mask on global positions, for all batch rows and heads. Build one with a class method.

    docs/masks.md describes them.
    """

    q_len: int
    kv_len: int
    _digest: int
    _geometry: StripedMask = field(compare=False)
    _table: Tensor = field(compare=False)  # all of the above, as an input of a compiled graph
    # It is an input of each call, and no part of a plan. So its memory is freed with the mask.
    _pattern: Tensor | None = field(compare=False)
    _pattern_by_device: dict[torch.device, Tensor] = field(compare=False, default_factory=dict)

    @classmethod
    def from_slices(cls, slices: Iterable[tuple[Sequence[int], Sequence[int], str]], q_len: int, kv_len: int) -> "Mask":
        """The union of `((q_start, q_stop), (k_start, k_stop), "full" or "causal")`. Causal aligns bottom-right."""
        q_len, kv_len = _length("q_len", q_len), _length("kv_len", kv_len)
        return _built(q_len, kv_len, described.of_slices(slices, q_len, kv_len))

    @classmethod
    def block_causal(cls, seq_len: int, block: int, window: int | None = None, sink: int = 0) -> "Mask":
        """A token sees its own block and earlier ones: with `window`, only so many, and the first `sink` tokens."""
        seq_len = _length("seq_len", seq_len)
        block, sink = integer("block", block, 1), min(integer("sink", sink, 0), seq_len)
        window = None if window is None else min(integer("window", window, 0), seq_len)
        return _built(seq_len, seq_len, described.of_causal_blocks(seq_len, block, window, sink))

    @classmethod
    def from_dense(cls, visible: Tensor) -> "Mask":
        """From bool [queries, keys], True where a query attends. Later changes to the tensor have no effect."""
        if not isinstance(visible, Tensor):
            raise TypeError(f"visible must be a bool tensor [queries, keys]; got {type(visible)}")
        if visible.dtype != torch.bool:
            raise ValueError(
                f"visible must have dtype bool, True where a query attends; got {visible.dtype}. Pass `mask == 1` for "
                "a mask of ones and zeros, or `mask == 0` for one that is added to the scores."
            )
        if visible.ndim != 2:
            raise ValueError(
                f"visible must be [queries, keys], for all batch rows and heads; got shape {tuple(visible.shape)}. "
                "Index the other dimensions away, and pass padding as key_mask."
            )
        if visible.layout != torch.strided or visible.is_meta:
            raise ValueError(f"visible must be a dense tensor with data; got {visible.layout} on {visible.device}")
        q_len, kv_len = _length("q_len", visible.shape[0]), _length("kv_len", visible.shape[1])
        with torch.inference_mode(False):  # the pattern may be saved for a backward later
            return _built(q_len, kv_len, *scan(lambda start, stop: visible[start:stop], q_len, kv_len))

    @classmethod
    def from_function(cls, mask_mod: Callable[..., Tensor], q_len: int, kv_len: int) -> "Mask":
        """From FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`, which is called now and must not use `b` or `h`."""
        if not callable(mask_mod):
            raise TypeError(
                f"mask_mod must be a function of (b, h, q_idx, kv_idx), such as a BlockMask's .mask_mod; got "
                f"{type(mask_mod)}"
            )
        q_len, kv_len = _length("q_len", q_len), _length("kv_len", kv_len)
        Limit.MASK_PAIRS.check(q_len * kv_len)
        with torch.inference_mode(False):
            rows_of = function.rows_of(mask_mod, kv_len, function.device_for(mask_mod))
            return _built(q_len, kv_len, *scan(rows_of, q_len, kv_len))

    def __repr__(self) -> str:
        return f"Mask({self.q_len} queries x {self.kv_len} keys, digest {self._digest:016x})"


def pattern_on(mask: Mask | None, device: torch.device) -> Tensor | None:
    if mask is None or mask._pattern is None:
        return None
    if device not in mask._pattern_by_device:
        with torch.inference_mode(False):
            mask._pattern_by_device[device] = mask._pattern.to(device)
    return mask._pattern_by_device[device]


def mask_from_table(table: Tensor) -> Mask:
    """Without its pattern, which a graph passes on its own."""
    known = _recall(int(table[0]))
    if not known:
        numbers = table.tolist()
        digest, q_len, kv_len = numbers[:_HEADER]
        runs = (numbers[start : start + _RUN] for start in range(_HEADER, len(numbers), _RUN))
        stripes = tuple(
            Stripe(start, stop, tuple(KeyRun(Edge(*run[2:4]), Edge(*run[4:6]), bool(run[6])) for run in of_stripe))
            for (start, stop), of_stripe in groupby(runs, key=lambda run: run[:2])
        )
        known.append(Mask(q_len, kv_len, digest, StripedMask(q_len, kv_len, stripes), table, None))
    return known[0]


@lru_cache(maxsize=16)
def _recall(digest: int) -> list[Mask]:
    """A slot for the mask with this digest, empty until its table has been read once."""
    return []


def _length(name: str, value: int) -> int:
    length = integer(name, value, 0)
    Limit.TOKENS.check(length)
    return length


def _built(q_len: int, kv_len: int, found: list[Stripe], pattern: Tensor | None = None) -> Mask:
    stripes = tuple(tidied(found))
    numbers = array("q", (0, q_len, kv_len))
    for start, stop, runs in stripes:
        for run in runs:
            numbers.extend((start, stop, *run.first, *run.stop, run.patterned))
    hasher = hashlib.blake2b(numbers, digest_size=8)
    for rows in () if pattern is None else pattern.split(1024):
        words = bytearray(rows.nbytes)
        torch.frombuffer(words, dtype=rows.dtype).copy_(rows.flatten())
        hasher.update(words)
    numbers[0] = int.from_bytes(hasher.digest()) >> 1  # which fits int64
    with torch.inference_mode(False):
        table = torch.frombuffer(numbers, dtype=torch.int64)
    return Mask(q_len, kv_len, numbers[0], StripedMask(q_len, kv_len, stripes), table, pattern)
