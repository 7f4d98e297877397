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
from sp_attn.plan.geometry.placement import Placement, contiguous, placed
from sp_attn.plan.holders import cropped, grow
from sp_attn.support.checks import integer, integers

_STORED_VERSION = 1
# A new buffer has a quarter more rows than it needs, and a few on top.
_SPARE_DIVISOR = 4
_SPARE_ROWS = 16


class Owner(NamedTuple):
    """The rank whose part of the tokens a cache holds."""

    rank: int  # in the group
    global_ranks: tuple[int, ...]  # of the group's members

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(group.rank, tuple(group.global_ranks()))

    def __str__(self) -> str:
        size = len(self.global_ranks)
        members = f"{list(self.global_ranks)!r:.100}"
        return f"rank {self.rank} of {size} (global rank {self.global_ranks[self.rank]}, in the group {members})"


class Contents(NamedTuple):
    """Buffers have spare rows after this rank's tokens. Writing there leaves earlier `Contents` valid."""

    owner: Owner
    placement: Placement
    k: Tensor  # [batch, capacity, kv_heads, head_dim]
    v: Tensor  # [batch, capacity, kv_heads, value_dim]
    key_mask: Tensor | None  # [batch, capacity, 1 or heads]

    @property
    def rows(self) -> int:
        """Those of each buffer that hold tokens."""
        return self.placement.local_lengths[self.owner.rank]

    def buffers(self) -> dict[str, Any]:
        """By field name, without an absent key mask."""
        buffers = {"k": self.k, "v": self.v}
        return buffers if self.key_mask is None else {**buffers, "key_mask": self.key_mask}

    def in_use(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """k, v and the key mask, shaped as a call takes them."""
        rows = self.rows
        key_mask = None if self.key_mask is None else self.key_mask[:, :rows].mT
        return self.k.narrow(1, 0, rows), self.v.narrow(1, 0, rows), key_mask


class ShardedKVCache:
    """Pass it as `cache=` to the calls of one layer. Each appends its k and v, and attends to all so far.

    Every rank keeps about an equal part of the tokens. All ranks must `reorder`, `crop` and `reset` alike;
    none of those communicates. To store a cache, every rank saves and loads its own.
    """

    def __init__(self, group: GroupLike = None) -> None:
        # None once loaded, since a process group cannot be stored. The contents' owner then decides who may use it.
        self._group: GroupRef | None = GroupRef(group)
        self._contents: Contents | None = None
        self._reorder_digest = 0  # for the ranks to compare
        self._is_freshly_loaded = False

    @property
    def seq_len(self) -> int:
        """The number of tokens on all ranks together."""
        return 0 if self._contents is None else self._contents.placement.length

    @property
    def nbytes(self) -> int:
        """The memory that this rank holds, spare room included."""
        return 0 if self._contents is None else sum(buffer.nbytes for buffer in self._contents.buffers().values())

    def reset(self) -> None:
        """Forget all tokens and free their memory."""
        self._contents = None
        self._reorder_digest = 0
        self._is_freshly_loaded = False

    def crop(self, n: int) -> None:
        """Keep the first `n` tokens."""
        length = integer("crop's n, the number of tokens to keep,", n, 0)
        if length > self.seq_len:
            raise ValueError(f"crop's n is the number of tokens to keep, at most seq_len, {self.seq_len}; got {length}")
        if self._contents is None or length == 0:
            self.reset()
        else:
            self._contents = self._contents._replace(placement=cropped(self._contents.placement, length))

    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Make batch row i a copy of the present row `indices[i]`, as beam search needs. The batch may change size."""
        order = integers("indices", indices)
        contents = self._contents
        if contents is None:
            return
        batch = contents.k.shape[0]
        if not all(0 <= index < batch for index in order):
            raise ValueError(f"indices must be batch rows, from 0 to {batch - 1}; got {list(order)!r:.200}")
        index = torch.tensor(order, dtype=torch.int64, device=contents.k.device)
        reordered = {name: buffer.index_select(0, index) for name, buffer in contents.buffers().items()}
        self._contents = contents._replace(**reordered)
        self._reorder_digest = zlib.crc32(repr(order).encode(), self._reorder_digest)

    def __copy__(self) -> Self:
        return deepcopy(self)  # two caches on one buffer would write over each other's tokens

    def __deepcopy__(self, memo: dict) -> Self:
        """Unlike a stored cache, a copy keeps its group and its spare room."""
        twin = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Only tensors and built-in values, so that a file outlives changes to this package."""
        return {
            "version": _STORED_VERSION,
            "reorder_digest": self._reorder_digest,
            "contents": None if self._contents is None else _stored(self._contents),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another rank's cache is refused at its first call, not here, so that all ranks get the error."""
        version = state.get("version")
        if version != _STORED_VERSION:
            remedy = "fill a new cache" if version is None else "upgrade sp_attn, or fill a new cache"
            raise ValueError(f"this stored cache has version {version}, and only {_STORED_VERSION} opens; {remedy}")
        self._group = None
        self._contents = None if state["contents"] is None else _restored(state["contents"])
        self._reorder_digest = state["reorder_digest"]
        self._is_freshly_loaded = True

    def __repr__(self) -> str:
        return f"ShardedKVCache(seq_len={self.seq_len})"


def _stored(contents: Contents) -> dict[str, Any]:
    stored = {
        "rank": contents.owner.rank,
        "global_ranks": contents.owner.global_ranks,
        "ranges_per_rank": contents.placement.owned,
    }
    for name, buffer in contents.buffers().items():
        # Copy: a view would be saved with its whole buffer, whose spare rows are uninitialised memory.
        stored[name] = buffer[:, : contents.rows].clone(memory_format=torch.contiguous_format)
    return stored


def _restored(stored: dict[str, Any]) -> Contents:
    return Contents(
        owner=Owner(stored["rank"], stored["global_ranks"]),
        placement=placed(stored["ranges_per_rank"]),
        k=stored["k"],
        v=stored["v"],
        key_mask=stored.get("key_mask"),
    )


class Kind(NamedTuple):
    """What must stay the same from call to call."""

    batch: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device


def _kind(k: Tensor, v: Tensor) -> Kind:
    batch, _, kv_heads, head_dim = k.shape
    return Kind(batch, kv_heads, head_dim, value_dim=v.shape[3], dtype=k.dtype, device=k.device)


def is_freshly_loaded(cache: object) -> bool:
    """Whether no call has used it since it was loaded. The ranks then check the call, even with `check=False`."""
    return isinstance(cache, ShardedKVCache) and cache._is_freshly_loaded


def cache_signature(cache: ShardedKVCache, group: Group) -> tuple[Kind | None, int | None]:
    """Refuse another rank's cache. Returns all that a call's validity depends on: its kind, and its mask's heads."""
    if not isinstance(cache, ShardedKVCache):
        raise TypeError(f"cache must be a ShardedKVCache or None; got {type(cache)}")
    if cache._group is not None:
        require_same_ranks("the module and its cache", group, cache._group.resolve())
    contents = cache._contents
    if contents is None:
        return None, None
    if contents.owner != Owner.of(group):
        raise ValueError(
            f"cache belongs to {contents.owner}, but is used by {Owner.of(group)}. It holds one rank's part of the "
            "tokens: let each rank save and load its own, in a group of the same ranks, or call cache.reset()."
        )
    mask_heads = None if contents.key_mask is None else contents.key_mask.shape[2]
    return _kind(contents.k, contents.v), mask_heads


def check_fit(cache: ShardedKVCache, group: Group, q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """Refuse tensors that cannot join the cache. Returns the heads of its key mask, if it has one."""
    kind, mask_heads = cache_signature(cache, group)
    if kind is None:
        return None
    for name, held, given in zip(Kind._fields, kind, _kind(k, v), strict=True):
        if held != given:
            raise ValueError(
                f"cache holds keys and values of {name} {held}, but this call's have {given}. Use one cache for each "
                "layer, and cache.reset() before a new batch."
            )
    if mask_heads not in (None, 1, q.shape[2]):
        raise ValueError(f"cache remembers a key_mask for {mask_heads} heads, but q has {q.shape[2]}")
    return mask_heads


def placement_of(cache: ShardedKVCache, size: int) -> Placement:
    return contiguous(0, size) if cache._contents is None else cache._contents.placement


def summary(cache: ShardedKVCache) -> str:
    """Differs among ranks that have not appended, cropped and reordered alike."""
    if cache._contents is None:
        return "empty"
    reorders = f", reordered ({cache._reorder_digest:08x})" if cache._reorder_digest else ""
    return cache._contents.placement.summary + reorders


def appended(
    cache: ShardedKVCache, group: Group, arriving: Placement, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> Contents:
    """The cache's contents with new tokens after them. Nothing shows in the cache until `commit`.

    `key_mask` is [batch, heads, keys], with at least as many heads as the cache's, and given if that has one.
    """
    held = placement_of(cache, group.size)
    growth = grow(held, arriving)
    old_buffers = {} if cache._contents is None else cache._contents.buffers()

    def extended(name: str, x: Tensor) -> Tensor:
        kept_here = tokens.move(x.detach(), arriving, growth.new, group)
        return _written(old_buffers.get(name), held.local_lengths[group.rank], kept_here)

    return Contents(
        owner=Owner.of(group),
        placement=growth.whole,
        k=extended("k", k),
        v=extended("v", v),
        key_mask=None if key_mask is None else extended("key_mask", key_mask.mT),
    )


def commit(cache: ShardedKVCache, contents: Contents) -> None:
    cache._contents = contents
    cache._is_freshly_loaded = False


def _written(buffer: Tensor | None, start: int, x: Tensor) -> Tensor:
    """`buffer` with `x` from row `start` on. It is a new one if the old lacks room, or a key mask gains heads."""
    batch, added, heads = x.shape[:3]
    rows = start + added
    if buffer is None or buffer.shape[1] < rows or buffer.shape[2] != heads:
        capacity = rows + rows // _SPARE_DIVISOR + _SPARE_ROWS
        larger = x.new_empty(batch, capacity, *x.shape[2:])
        # Only a key mask can start later than the cache, and the tokens from before it are all visible.
        larger[:, :start] = True if buffer is None else buffer[:, :start]
        buffer = larger
    if added:
        with torch.inference_mode():  # a buffer that was made or copied in this mode can be written in no other
            buffer.narrow(1, start, added).copy_(x)
    return buffer
