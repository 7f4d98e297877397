"""The layouts of one forward's latents and text, learnt from the tensors as they are split."""

import torch
from torch import Tensor

from sp_attn import Layout, UnsupportedError
from sp_attn.comm.group import GroupRef
from sp_attn.integrations.diffusers.families import LATENTS, TEXT, Cut, Family


class Streams:
    def __init__(self, family: Family, group: GroupRef) -> None:
        self._family, self._group, self._size = family, group.group, group.resolve().size
        self._layouts: dict[str, Layout] = {}
        self._sources: dict[str, str] = {}  # the tensor that set each stream's length, until the stream is joined
        self.sequence: Layout | None = None  # all of attention's tokens, in the order that one device has them
        self.used: dict[Layout, None] = {}  # every layout that a tensor was cut by, in order
        self.local_lengths: dict[str, int] = {}

    def cut(self, x: Tensor, cut: Cut) -> Tensor:
        if cut.ndim not in (None, x.ndim) or (cut.broadcasts and x.shape[cut.dim] == 1):
            return x
        length = x.shape[cut.dim]
        source = cut.name if isinstance(cut.name, str) else f"output {cut.name} of {cut.path}"
        if self._family.order is None:
            if length < self._size:
                raise UnsupportedError(f"{source} has {length} tokens, too few for {self._size} ranks; use fewer ranks")
            return self._shard(x, Layout.contiguous(length, self._group), cut.dim)
        stream = TEXT if cut.name in self._family.text else LATENTS
        if stream not in self._sources:
            self._open(stream, length, source)
        layout = self._layouts[stream]
        if length != layout.seq_len:  # shards of the two might still fit each other on some ranks
            raise ValueError(
                f"{source} has {length} tokens (shape {list(x.shape)}), but {self._sources[stream]} has "
                f"{layout.seq_len}; both must cover the whole {stream}"
            )
        return self._shard(x, layout, cut.dim)

    def _shard(self, x: Tensor, layout: Layout, dim: int) -> Tensor:
        self.used[layout] = None
        return layout.shard(x, dim)

    def join(self, x: Tensor, dim: int) -> Tensor:
        if self._family.order is None:
            lengths = Layout.contiguous(self._size, self._group).gather(
                torch.tensor([x.shape[dim]], device=x.device), 0
            )
            return Layout.from_lengths(lengths, self._group).gather(x, dim)
        self._sources.pop(LATENTS, None)  # a plan may split anew, at another length
        return self._layouts[LATENTS].gather(x, dim)

    def _open(self, stream: str, length: int, source: str) -> None:
        # The models' own code fails on a tensor without tokens, so a very short stream stays on every rank.
        layout = (Layout.contiguous if length >= self._size else Layout.replicated)(length, self._group)
        self._layouts[stream], self._sources[stream] = layout, source
        self.local_lengths[stream] = len(layout.positions())
        order = self._family.order or ()
        if all(name in self._layouts for name in order):
            self.sequence = Layout.concat(*(self._layouts[name] for name in order))
