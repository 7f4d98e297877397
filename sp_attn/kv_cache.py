"""`ShardedKVCache`: one layer's keys and values, spread over the ranks."""

import zlib
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sp_attn.comm import tokens
from sp_attn.comm.group import Group, GroupLike, GroupRef
from sp_attn.layout import require_same_ranks
from sp_attn.plan.geometry.placement import Placement, contiguous
from sp_attn.plan.holders import cropped, grow
from sp_attn.support.checks import integer, integers

_SPARE_PART, _SPARE_ROWS = 4, 16  # a new buffer has a quarter more rows than it needs, and these


class Contents(NamedTuple):
    """Buffers have spare rows after this rank's tokens. Writing there leaves earlier `Contents` valid."""

    placement: Placement
    rows: int  # in use on this rank
    k: Tensor  # [batch, capacity, kv_heads, head_dim]
    v: Tensor
    key_mask: Tensor | None  # [batch, capacity, 1 or heads]

    def in_use(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """k, v and the key mask, shaped as a call takes them."""
        k, v, key_mask, rows = self.k, self.v, self.key_mask, self.rows
        return k.narrow(1, 0, rows), v.narrow(1, 0, rows), None if key_mask is None else key_mask[:, :rows].mT


class ShardedKVCache:
    """Pass it as `cache=` to the calls of one layer. Each appends its k and v, and attends to all so far.

    Every rank keeps about an equal part of the tokens. All ranks must `reorder`, `crop` and `reset` alike;
    none of those communicates.
    """

    def __init__(self, group: GroupLike = None) -> None:
        self._group = GroupRef(group)
        self._contents: Contents | None = None
        self._reorders = 0  # a digest of them, for the ranks to compare

    @property
    def seq_len(self) -> int:
        """The number of tokens on all ranks together."""
        return self._contents.placement.length if self._contents else 0

    @property
    def nbytes(self) -> int:
        """The memory that this rank holds, spare room included."""
        return sum(x.nbytes for x in self._contents or () if isinstance(x, Tensor))

    def reset(self) -> None:
        """Forget all tokens and free their memory."""
        self._contents, self._reorders = None, 0

    def crop(self, n: int) -> None:
        """Keep the first `n` tokens."""
        length, contents = integer("crop's n, the number of tokens to keep,", n, 0), self._contents
        if length > self.seq_len:
            raise ValueError(f"crop's n is the number of tokens to keep, at most seq_len, {self.seq_len}; got {length}")
        if contents is None or not length:
            self.reset()
        else:
            placement = cropped(contents.placement, length)
            rows = placement.local_lengths[self._group.resolve().rank]
            self._contents = contents._replace(placement=placement, rows=rows)

    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Make batch row i a copy of the present row `indices[i]`, as beam search needs. The batch may change size."""
        order, contents = integers("indices", indices), self._contents
        if contents is None:
            return
        batch = contents.k.shape[0]
        if not all(0 <= index < batch for index in order):
            raise ValueError(f"indices must be batch rows, from 0 to {batch - 1}; got {list(order)!r:.200}")
        index = torch.tensor(order, dtype=torch.int64, device=contents.k.device)
        buffers: list[Any] = [None if x is None else x.index_select(0, index) for x in contents[2:]]
        self._contents = Contents(contents.placement, contents.rows, *buffers)
        self._reorders = zlib.crc32(repr(order).encode(), self._reorders)

    def __copy__(self) -> Self:
        return deepcopy(self)  # two caches on one buffer would write over each other's tokens

    def __repr__(self) -> str:
        return f"ShardedKVCache(seq_len={self.seq_len})"


class Kind(NamedTuple):
    """What must stay the same from call to call."""

    batch: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device


def _kind(k: Tensor, v: Tensor) -> Kind:
    return Kind(k.shape[0], k.shape[2], k.shape[3], v.shape[3], k.dtype, k.device)


def cache_signature(cache: ShardedKVCache, group: Group) -> tuple[Kind | None, int | None]:
    """All that the validity of a call depends on: the cache's kind, and the heads of its key mask."""
    if not isinstance(cache, ShardedKVCache):
        raise TypeError(f"cache must be a ShardedKVCache or None; got {type(cache)}")
    require_same_ranks("the module and its cache", group, cache._group.resolve())
    if (contents := cache._contents) is None:
        return None, None
    if contents.placement.size != group.size:
        raise ValueError(f"cache was filled on {contents.placement.size} rank(s), not {group.size}; call cache.reset()")
    return _kind(contents.k, contents.v), None if contents.key_mask is None else contents.key_mask.shape[2]


def check_fit(cache: ShardedKVCache, group: Group, q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """Refuse tensors that cannot join the cache. Returns the heads of its key mask, if it has one."""
    kind, mask_heads = cache_signature(cache, group)
    for name, held, given in zip(Kind._fields, kind or (), _kind(k, v), strict=False):
        if held != given:
            raise ValueError(
                f"cache holds keys and values of {name} {held}, but this call's have {given}. Use one cache for each "
                "layer, and cache.reset() before a new batch."
            )
    if mask_heads not in (None, 1, q.shape[2]):
        raise ValueError(f"cache remembers a key_mask for {mask_heads} heads, but q has {q.shape[2]}")
    return mask_heads


def placement_of(cache: ShardedKVCache, size: int) -> Placement:
    return cache._contents.placement if cache._contents else contiguous(0, size)


def summary(cache: ShardedKVCache) -> str:
    """Differs among ranks that have not appended, cropped and reordered alike."""
    if cache._contents is None:
        return "empty"
    return cache._contents.placement.summary + (f", reordered ({cache._reorders:08x})" if cache._reorders else "")


def appended(
    cache: ShardedKVCache, group: Group, arriving: Placement, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> Contents:
    """The cache's contents with new tokens after them. Nothing shows in the cache until `commit`.

    `key_mask` is [batch, heads, keys], with at least as many heads as the cache's, and given if that has one.
    """
    old = cache._contents
    new, whole = grow(placement_of(cache, group.size), arriving)
    rows = whole.local_lengths[group.rank]

    def extended(buffer: Tensor | None, x: Tensor) -> Tensor:
        start = old.rows if old else 0
        if buffer is None or buffer.shape[1] < rows or buffer.shape[2] != x.shape[2]:
            larger = x.new_empty(x.shape[0], rows + rows // _SPARE_PART + _SPARE_ROWS, *x.shape[2:])
            larger[:, :start] = True if buffer is None else buffer[:, :start]  # tokens from before the first mask
            buffer = larger
        x = tokens.move(x.detach(), arriving, new, group)
        if rows > start:
            with torch.inference_mode():  # a buffer that was made or copied in this mode can be written in no other
                buffer.narrow(1, start, rows - start).copy_(x)
        return buffer

    k, v = extended(old and old.k, k), extended(old and old.v, v)
    return Contents(whole, rows, k, v, None if key_mask is None else extended(old and old.key_mask, key_mask.mT))


def commit(cache: ShardedKVCache, contents: Contents) -> None:
    cache._contents = contents
