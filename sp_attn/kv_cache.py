"""`ShardedKVCache`: one layer's keys and values, spread over the ranks."""

import zlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sp_attn.cache_storage import growing
from sp_attn.cache_storage.growing import Contents, Owner
from sp_attn.cache_storage.reserved import Reserved
from sp_attn.comm.group import Group, GroupLike, GroupRef
from sp_attn.layout import require_same_ranks
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.retention import ALL, Retention
from sp_attn.support.checks import integer, integers
from sp_attn.support.limits import Limit

_STORED_VERSION = 1


class ShardedKVCache:
    """Pass it as `cache=` to the calls of one layer. Each appends its k and v, and attends to all so far.

    Every rank keeps about an equal part of the tokens. All ranks must `reorder`, `crop` and `reset` alike;
    none of those communicates. To store a cache, every rank saves and loads its own.

    With `capacity`, the first call reserves room for that many tokens, and decode steps can be captured in a CUDA
    graph. With `keep_last`, older tokens, but for the first `keep_first`, are freed once a call ends.
    """

    def __init__(
        self, group: GroupLike = None, *, capacity: int | None = None, keep_last: int | None = None, keep_first: int = 0
    ) -> None:
        # None once loaded, since a process group cannot be stored. The contents' owner then decides who may use it.
        self._group: GroupRef | None = GroupRef(group)
        self._retention = _checked_retention(capacity, keep_last, keep_first)
        self._contents: Contents | Reserved | None = None
        self._reorder_digest = 0  # for the ranks to compare
        self._is_freshly_loaded = False

    @property
    def seq_len(self) -> int:
        """The number of tokens on all ranks together, freed ones included."""
        return 0 if self._contents is None else self._contents.seq_len

    @property
    def nbytes(self) -> int:
        """The memory that this rank holds, spare room included."""
        buffers = {} if self._contents is None else self._contents.buffers()
        return sum(buffer.untyped_storage().nbytes() for buffer in buffers.values())

    def reset(self) -> None:
        """Forget all tokens and free their memory, unless a CUDA graph writes to it."""
        contents = self._contents
        self._contents = contents.cropped(0, 0) if isinstance(contents, Reserved) and contents.is_captured else None
        self._reorder_digest = 0
        self._is_freshly_loaded = False

    def crop(self, n: int) -> None:
        """Keep the first `n` tokens. Freed ones do not come back."""
        length = integer("crop's n, the number of tokens to keep,", n, 0)
        if length > self.seq_len:
            raise ValueError(f"crop's n is the number of tokens to keep, at most seq_len, {self.seq_len}; got {length}")
        if self._contents is None or length == 0:
            self.reset()
        else:
            freed = self._retention.freed_after_crop(length, self._contents.freed)
            self._contents = self._contents.cropped(length, freed)

    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Make batch row i a copy of the present row `indices[i]`, as beam search needs. The batch may change size."""
        order = integers("indices", indices)
        contents = self._contents
        if contents is None:
            return
        batch = contents.k.shape[0]
        if not all(0 <= index < batch for index in order):
            raise ValueError(f"indices must be batch rows, from 0 to {batch - 1}; got {list(order)!r:.200}")
        self._contents = contents.reordered(torch.tensor(order, dtype=torch.int64, device=contents.k.device))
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
            "retention": self._retention._asdict(),
            "contents": None if self._contents is None else growing.stored(self._contents.in_order()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another rank's cache is refused at its first call, not here, so that all ranks get the error."""
        version = state.get("version")
        if version != _STORED_VERSION:
            remedy = "fill a new cache" if version is None else "upgrade sp_attn, or fill a new cache"
            raise ValueError(f"this stored cache has version {version}, and only {_STORED_VERSION} opens; {remedy}")
        self._group = None
        self._retention = Retention(**state.get("retention", {}))
        self._contents = None if state["contents"] is None else growing.restored(state["contents"])
        self._reorder_digest = state["reorder_digest"]
        self._is_freshly_loaded = True

    def __repr__(self) -> str:
        return f"ShardedKVCache(seq_len={self.seq_len}{'' if self._retention == ALL else f', {self._retention}'})"


def _checked_retention(capacity: Any, keep_last: Any, keep_first: Any) -> Retention:
    retention = Retention(
        None if capacity is None else integer("capacity", capacity, 1),
        None if keep_last is None else integer("keep_last", keep_last, 0),
        integer("keep_first", keep_first, 0),
    )
    Limit.TOKENS.check(max(retention.as_numbers()))
    if retention.keep_first and keep_last is None:
        raise ValueError("keep_first names the tokens that keep_last does not free; pass keep_last too, or drop it")
    return retention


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
    return _kind(contents.k, contents.v), contents.mask_heads


def check_fit(cache: ShardedKVCache, group: Group, q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """Refuse tensors that cannot join the cache. Returns the heads of its key mask, if it has one."""
    kind, mask_heads = cache_signature(cache, group)
    if kind is None:
        return None
    for name, held, given in zip(Kind._fields, kind, _kind(k, v), strict=True):
        if held != given:
            is_captured = isinstance(cache._contents, Reserved) and cache._contents.is_captured
            remedy = "a new cache, as a CUDA graph holds this one," if is_captured else "cache.reset()"
            raise ValueError(
                f"cache holds keys and values of {name} {held}, but this call's have {given}. Use one cache for each "
                f"layer, and {remedy} before a new batch."
            )
    if mask_heads not in (None, 1, q.shape[2]):
        raise ValueError(f"cache remembers a key_mask for {mask_heads} heads, but q has {q.shape[2]}")
    return mask_heads


def summary(cache: ShardedKVCache) -> str:
    """Differs among ranks that have not built, appended, cropped and reordered alike."""
    held = "empty" if cache._contents is None else cache._contents.summary
    reorders = f", reordered ({cache._reorder_digest:08x})" if cache._reorder_digest else ""
    return held + reorders + ("" if cache._retention == ALL else f", {cache._retention}")


def retention_of(cache: ShardedKVCache) -> Retention:
    return cache._retention


def contents_of(cache: ShardedKVCache) -> Contents | Reserved | None:
    return cache._contents


def set_capacity(cache: ShardedKVCache, capacity: int | None) -> None:
    """The next call moves the tokens to buffers of that size. No graph of the cache may be replayed afterwards."""
    cache._contents = None if cache._contents is None else cache._contents.in_order()
    cache._retention = cache._retention._replace(capacity=capacity)


def reserve(cache: ShardedKVCache, group: Group, like_k: Tensor, like_v: Tensor) -> Reserved:
    """The buffers of a cache with a capacity, which its first call makes. Collective."""
    contents = cache._contents
    if contents is None:
        contents = Reserved(Owner.of(group), cache._retention, like_k, like_v)
    elif isinstance(contents, Contents):
        contents = Reserved.holding(contents, cache._retention, group)
    cache._contents = contents
    cache._is_freshly_loaded = False
    return contents


def commit(cache: ShardedKVCache, contents: Contents) -> None:
    """End a call on a cache without a capacity. `contents` has the cached and the new tokens."""
    cache._contents = growing.without_old_tokens(contents, cache._retention)
    cache._is_freshly_loaded = False


def append(
    cache: ShardedKVCache, group: Group, arriving: Placement, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> None:
    """Add tokens without attending to them. Collective. `key_mask` is [batch, keys]."""
    held = cache._contents
    if key_mask is None and held is not None and held.mask_heads:
        key_mask = k.new_ones(k.shape[:2], dtype=torch.bool)
    new_tokens = k, v, None if key_mask is None else key_mask.unsqueeze(1)
    if cache._retention.capacity is None:
        commit(cache, growing.appended(None if held is None else held.in_order(), group, arriving, *new_tokens))
    else:
        reserve(cache, group, k, v).append(group, arriving, *new_tokens)


def take_back(cache: ShardedKVCache, tokens: int) -> None:
    """Undo the latest call on a cache that frees no tokens. Unlike `crop`, a CUDA graph can replay it."""
    if isinstance(cache._contents, Reserved):
        cache._contents.take_back(tokens)
    else:
        cache.crop(cache.seq_len - tokens)


def view(cache: ShardedKVCache, group: Group, change: Callable[[Contents], Contents]) -> ShardedKVCache:
    """For one call: the tokens of a filled cache in other buffers. What the call appends does not show in `cache`."""
    cache_signature(cache, group)
    assert cache._contents is not None
    twin = object.__new__(ShardedKVCache)
    vars(twin).update(vars(cache))
    twin._retention = cache._retention._replace(capacity=None)
    twin._contents = change(cache._contents.in_order())
    return twin
