"""A rank's tokens in buffers that never move, counted on the device, so that a CUDA graph can append to them."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sp_attn.cache_storage.growing import Contents, Owner
from sp_attn.comm import tokens
from sp_attn.comm.group import Group
from sp_attn.errors import UnsupportedError
from sp_attn.kernels.decode import FREED, SEQ_LEN, CacheBuffers
from sp_attn.plan.geometry.placement import Placement, placed
from sp_attn.plan.geometry.ranges import Range, closed_up, intersect, span, union
from sp_attn.plan.retention import Retention, Slots
from sp_attn.support.devices import is_capturing


class _Piece(NamedTuple):
    """Tokens to be written."""

    positions: Range
    shift: int  # from a token's place in its source to its position


class Reserved:
    """The host follows the device's counts without reading them, unless a graph may have been replayed."""

    def __init__(self, owner: Owner, retention: Retention, like_k: Tensor, like_v: Tensor) -> None:
        self.owner = owner
        self.retention = retention
        self.slots = Slots.for_rank(retention, owner.rank, len(owner.global_ranks))
        self.mask_heads: int | None = None  # 1 once a call has had a key mask
        self.is_captured = False  # a graph holds the buffers' addresses
        self._replays_unseen = False
        self._seq_len = 0
        self._freed = 0
        shape = len(like_k), self.slots.total + 1  # the last slot takes the tokens that a rank does not keep
        self.on_device = CacheBuffers(
            k=like_k.new_empty(*shape, *like_k.shape[2:]),
            v=like_v.new_empty(*shape, *like_v.shape[2:]),
            key_mask=like_k.new_empty(*shape, 1, dtype=torch.bool),
            counts=like_k.new_zeros(3, dtype=torch.int32),
        )

    @classmethod
    def holding(cls, contents: Contents, retention: Retention, group: Group) -> Self:
        """Collective, unless the tokens are on the right ranks already."""
        reserved = cls(contents.owner, retention, contents.k, contents.v)
        gap_start, gap_stop = retention.freed_run(contents.freed)
        first = _Piece((0, min(gap_start, contents.seq_len)), 0)
        last = _Piece((gap_stop, max(gap_stop, contents.seq_len)), contents.freed)
        reserved._write(group, contents.placement, (first, last), *contents.in_use())
        reserved._set_counts(contents.seq_len, contents.freed)
        return reserved

    @property
    def k(self) -> Tensor:
        return self.on_device.k

    @property
    def v(self) -> Tensor:
        return self.on_device.v

    @property
    def seq_len(self) -> int:
        self._catch_up()
        return self._seq_len

    @property
    def freed(self) -> int:
        self._catch_up()
        return self._freed

    @property
    def summary(self) -> str:
        return f"{self.seq_len} tokens, {self._freed} of them freed"

    @property
    def placement(self) -> Placement:
        """Of the kept tokens, numbered without the freed ones."""
        kept, gap = self.retention.kept(self.seq_len, self._freed), self.retention.freed_run(self._freed)
        return placed(
            closed_up(union(run for positions in kept for run in self.slots.dealt(positions, rank)), gap)
            for rank in range(self.slots.size)
        )

    def buffers(self) -> dict[str, Tensor]:
        return {"k": self.k, "v": self.v, "key_mask": self.on_device.key_mask}

    def in_order(self) -> Contents:
        """For a call that the host plans. It shares the buffers, if tokens lie in order there."""
        buffers = self.buffers()
        if self.freed:
            kept = self.retention.kept(self._seq_len, self._freed)
            runs = [run for positions in kept for run in self.slots.holding(positions)] or [(0, 0)]
            buffers = {name: torch.cat([x[:, start:stop] for start, stop in runs], 1) for name, x in buffers.items()}
        key_mask = buffers["key_mask"] if self.mask_heads else None
        return Contents(self.owner, self.placement, buffers["k"], buffers["v"], key_mask, self._freed)

    def append(self, group: Group, arriving: Placement, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
        """Of a call that the host planned. Tokens that would be freed at once are not written."""
        start, stop = self.seq_len, self.seq_len + arriving.length
        freed = self.retention.freed_at(stop, self._freed)
        kept = intersect(self.retention.kept(stop, freed), union([(start, stop)]))
        self._write(group, arriving, [_Piece(positions, start) for positions in kept], k, v, key_mask)
        self._set_counts(stop, freed)

    def note_step(self, new_tokens: int) -> None:
        """The device has appended these by itself."""
        self._seq_len += new_tokens
        self._freed = self.retention.freed_at(self._seq_len, self._freed)

    def note_capture(self) -> None:
        self.is_captured = self._replays_unseen = True

    def note_replay(self, new_tokens: int) -> None:
        """For the owner of the graph, who tells of every replay, and drops the graph if the buffers move."""
        self.is_captured = self._replays_unseen = False
        self.note_step(new_tokens)

    def take_back(self, tokens: int) -> None:
        with torch.inference_mode():
            self.on_device.counts[SEQ_LEN].sub_(tokens)
        if not is_capturing(self.k):  # the host does not count a captured step either
            self._seq_len -= tokens

    def cropped(self, seq_len: int, freed: int) -> Self:
        self._set_counts(seq_len, freed)
        return self

    def reordered(self, index: Tensor) -> Self:
        buffers = self.buffers()
        if len(index) == len(self.k):
            used = self.slots.before(self.seq_len)
            with torch.inference_mode():
                for buffer in buffers.values():
                    buffer[:, :used] = buffer[:, :used].index_select(0, index)
        elif self.is_captured:
            raise UnsupportedError(
                f"a CUDA graph was captured with this cache's batch of {len(self.k)}, so reorder cannot make it "
                f"{len(index)}. Reorder a copy.deepcopy of the cache, and capture again."
            )
        else:
            self.on_device = self.on_device._replace(**{name: x.index_select(0, index) for name, x in buffers.items()})
        return self

    def __deepcopy__(self, memo: dict) -> Self:
        """No graph knows of a copy."""
        self._catch_up()
        twin = copy(self)
        twin.on_device = CacheBuffers(*(x.clone() for x in self.on_device))
        twin.is_captured = twin._replays_unseen = False
        return twin

    def _catch_up(self) -> None:
        if self._replays_unseen and not is_capturing(self.k):
            counts = self.on_device.counts.tolist()
            self._seq_len, self._freed = counts[SEQ_LEN], counts[FREED]

    def _set_counts(self, seq_len: int, freed: int) -> None:
        self._seq_len, self._freed = seq_len, freed
        with torch.inference_mode():  # a buffer that was made or copied in this mode can be written in no other
            self.on_device.counts[SEQ_LEN].fill_(seq_len)
            self.on_device.counts[FREED].fill_(freed)

    def _write(
        self, group: Group, source: Placement, pieces: Sequence[_Piece], k: Tensor, v: Tensor, key_mask: Tensor | None
    ) -> None:
        """The tensors are this rank's under `source`, and `key_mask` is [batch, 1, keys]."""
        dealt = (
            union((a - shift, b - shift) for positions, shift in pieces for a, b in self.slots.dealt(positions, rank))
            for rank in range(group.size)
        )
        target = Placement(source.length, tuple(dealt))
        k, v = (tokens.move(x.detach(), source, target, group) for x in (k, v))
        if key_mask is None:
            visible = k.new_ones(*k.shape[:2], 1, dtype=torch.bool)
        else:
            self.mask_heads = 1
            visible = tokens.move(key_mask.mT, source, target, group)
            v = v.where(visible.unsqueeze(3), 0)  # so that a step need not look for NaN in masked slots
        runs = [run for piece in pieces for run in self.slots.holding(piece.positions)]
        with torch.inference_mode():
            for buffer, x in zip(self.buffers().values(), (k, v, visible), strict=True):
                for (start, stop), part in zip(runs, x.split([span(run) for run in runs], 1), strict=True):
                    buffer[:, start:stop] = part
