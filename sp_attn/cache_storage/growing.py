"""A rank's tokens in order of position, in buffers that grow. The host knows where each token is."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sp_attn.comm import tokens
from sp_attn.comm.group import Group
from sp_attn.plan import holders
from sp_attn.plan.geometry.placement import Placement, contiguous, placed
from sp_attn.plan.geometry.ranges import RowIndex
from sp_attn.plan.retention import Retention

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
    placement: Placement  # of the kept tokens, numbered without the freed ones
    k: Tensor  # [batch, rows, kv_heads, head_dim]
    v: Tensor  # [batch, rows, kv_heads, value_dim]
    key_mask: Tensor | None  # [batch, rows, 1 or heads]
    freed: int = 0

    @property
    def seq_len(self) -> int:
        return self.placement.length + self.freed

    @property
    def rows(self) -> int:
        """Those of each buffer that hold tokens."""
        return self.placement.local_lengths[self.owner.rank]

    @property
    def mask_heads(self) -> int | None:
        return None if self.key_mask is None else self.key_mask.shape[2]

    @property
    def summary(self) -> str:
        return self.placement.summary + (f" and {self.freed} freed" if self.freed else "")

    def buffers(self) -> dict[str, Any]:
        """By field name, without an absent key mask."""
        buffers = {"k": self.k, "v": self.v}
        return buffers if self.key_mask is None else {**buffers, "key_mask": self.key_mask}

    def in_order(self) -> Self:
        return self

    def in_use(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """k, v and the key mask, shaped as a call takes them."""
        rows = self.rows
        key_mask = None if self.key_mask is None else self.key_mask[:, :rows].mT
        return self.k.narrow(1, 0, rows), self.v.narrow(1, 0, rows), key_mask

    def cropped(self, seq_len: int, freed: int) -> Self:
        return self._replace(placement=holders.cropped(self.placement, seq_len - freed), freed=freed)

    def reordered(self, index: Tensor) -> Self:
        return self._replace(**{name: buffer.index_select(0, index) for name, buffer in self.buffers().items()})


def appended(
    held: Contents | None, group: Group, arriving: Placement, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> Contents:
    """`held` with new tokens after its own.

    `key_mask` is [batch, heads, keys], with at least as many heads as `held` has, and given if that has one.
    """
    placement = contiguous(0, group.size) if held is None else held.placement
    growth = holders.grow(placement, arriving)
    old_buffers, freed = ({}, 0) if held is None else (held.buffers(), held.freed)
    # A rank's load swings once tokens are freed, so it is given room for the most, and its memory stays flat.
    least_rows = holders.most_per_rank(growth.whole.length, group.size) if freed else 0

    def extended(name: str, x: Tensor) -> Tensor:
        kept_here = tokens.move(x.detach(), arriving, growth.new, group)
        return _written(old_buffers.get(name), placement.local_lengths[group.rank], kept_here, least_rows)

    return Contents(
        owner=Owner.of(group),
        placement=growth.whole,
        k=extended("k", k),
        v=extended("v", v),
        key_mask=None if key_mask is None else extended("key_mask", key_mask.mT),
        freed=freed,
    )


def without_old_tokens(contents: Contents, retention: Retention) -> Contents:
    """What is kept once a call ends. It writes over the freed rows, so `contents` is of no use afterwards."""
    freed = retention.freed_at(contents.seq_len, contents.freed)
    if freed == contents.freed:
        return contents
    going = retention.freed_run(freed - contents.freed)
    start, stop = RowIndex(contents.placement.owned[contents.owner.rank]).rows_within(going)
    placement = holders.without(contents.placement, going)
    rows = contents.rows - (stop - start)
    room = _with_spare(max(rows, holders.most_per_rank(placement.length, placement.size)))

    def shortened(buffer: Tensor) -> Tensor:
        if start and start < stop:  # the few first tokens move up to the last ones, which stay where they are
            with torch.inference_mode():
                buffer[:, stop - start : stop] = buffer[:, :start].clone()
        buffer = buffer[:, stop - start :]
        # After a long call most of a buffer is free.
        is_oversized = buffer.untyped_storage().nbytes() > 2 * room * buffer[:, :1].nbytes
        return _moved(buffer, rows, room) if is_oversized else buffer

    buffers: dict[str, Any] = {name: shortened(buffer) for name, buffer in contents.buffers().items()}
    return contents._replace(placement=placement, freed=freed, **buffers)


def stored(contents: Contents) -> dict[str, Any]:
    fields = {
        "rank": contents.owner.rank,
        "global_ranks": contents.owner.global_ranks,
        "ranges_per_rank": contents.placement.owned,
        "freed": contents.freed,
    }
    for name, buffer in contents.buffers().items():
        # Copy: a view would be saved with its whole buffer, whose spare rows are uninitialised memory.
        fields[name] = buffer[:, : contents.rows].clone(memory_format=torch.contiguous_format)
    return fields


def restored(fields: dict[str, Any]) -> Contents:
    return Contents(
        owner=Owner(fields["rank"], fields["global_ranks"]),
        placement=placed(fields["ranges_per_rank"]),
        k=fields["k"],
        v=fields["v"],
        key_mask=fields.get("key_mask"),
        freed=fields.get("freed", 0),
    )


def _with_spare(rows: int) -> int:
    return rows + rows // _SPARE_DIVISOR + _SPARE_ROWS


def _moved(buffer: Tensor, rows: int, room: int) -> Tensor:
    moved = buffer.new_empty(len(buffer), room, *buffer.shape[2:])
    moved[:, :rows] = buffer[:, :rows]
    return moved


def _written(buffer: Tensor | None, start: int, x: Tensor, least_rows: int) -> Tensor:
    """`buffer` with `x` from row `start` on. It is a new one if the old lacks room, or a key mask gains heads."""
    batch, added, heads = x.shape[:3]
    rows = start + added
    if buffer is None or buffer.shape[1] < rows or buffer.shape[2] != heads:
        larger = x.new_empty(batch, _with_spare(max(rows, least_rows)), *x.shape[2:])
        # Only a key mask can start later than the cache, and the tokens from before it are all visible.
        larger[:, :start] = True if buffer is None else buffer[:, :start]
        buffer = larger
    if added:
        with torch.inference_mode():  # a buffer that was made or copied in this mode can be written in no other
            buffer.narrow(1, start, added).copy_(x)
    return buffer
