"""What all libraries with flash-attn's calling convention share: varlen calls and key masks."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn.backends.base import Feature, Kernel, KernelParams
from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.blocks import CAUSAL, Block

# Of a full build of FlashAttention 2, 3 or 4. The key mask is ours: see `_Packing`.
FLASH_FEATURES = Feature.WINDOW | Feature.SOFTCAP | Feature.KEY_MASK | Feature.BACKWARD | Feature.DETERMINISTIC_BACKWARD


class Segments(NamedTuple):
    """The four varlen arguments, in flash-attn's order."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def without_dispatcher(function: Any) -> Callable[..., Any]:
    """The plain function behind a `torch.library.custom_op`, whose dispatch costs more than a small kernel."""
    return getattr(function, "_init_fn", function)


def out_and_lse(result: Any, library: str) -> tuple[Tensor, Tensor]:
    """Unpack the result of a library whose version is not pinned. A bare tensor would unpack along its batch."""
    if not isinstance(result, tuple | list) or len(result) < 2:
        raise RuntimeError(f"this version of {library} returns no LSE; upgrade it or choose another backend")
    return result[0], result[1]


def _with_empty_rows_negative(lse: Tensor) -> Tensor:
    """Some libraries give an LSE of +inf to a row with no key, or with scores of -inf alone. It would swamp a merge."""
    return lse.nan_to_num_(torch.nan, -torch.inf, -torch.inf)


class FlashKernel(Kernel):
    """Subclasses make the library's calls: dense [batch, tokens, heads, dim] with LSE [batch, heads, tokens]
    when `segments` is None, else varlen [tokens, heads, dim] with LSE [heads, tokens]."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.causal = blocks[0].band == CAUSAL
        self.window = (-1, -1) if self.causal else blocks[0].band
        self._segments_by_batch: dict[int, Segments] = {}

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]: ...

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} is forward-only")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if key_mask is None and len(self.blocks) == 1:
            out, lse = self._forward(q, k, v, None)
            return out, _with_empty_rows_negative(lse)
        packing = _Packing(q, k, key_mask)
        segments = packing.select(self._segments(packing.sequences))
        out, lse = self._forward(packing.rows(q), packing.keys(k), packing.keys(v), segments)
        return packing.restore_rows(out), packing.restore_lse(_with_empty_rows_negative(lse))

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if key_mask is None and len(self.blocks) == 1:
            return self._backward(dout, q, k, v, out, lse.contiguous(), None)
        packing = _Packing(q, k, key_mask)
        segments = packing.select(self._segments(packing.sequences))
        dout, q, out = map(packing.rows, (dout, q, out))
        dq, dk, dv = self._backward(dout, q, packing.keys(k), packing.keys(v), out, packing.lse(lse), segments)
        return packing.restore_rows(dq), packing.restore_keys(dk), packing.restore_keys(dv)

    def _segments(self, sequences: int) -> Segments:
        """The blocks, once per sequence. Rows or keys between blocks become segments with an empty partner."""
        if sequences not in self._segments_by_batch:
            corners = [(0, 0)]
            for block in self.blocks:
                for corner in ((block.q_start, corners[-1][1]), (block.q_start, block.k_start)):
                    if corner != corners[-1]:
                        corners.append(corner)
                corners.append((block.q_stop, block.k_stop))
            rows, keys = corners[-1]
            cu_q = [0] + [n * rows + row for n in range(sequences) for row, _ in corners[1:]]
            cu_k = [0] + [n * keys + key for n in range(sequences) for _, key in corners[1:]]
            max_q, max_k = (max(b - a for a, b in pairwise(cu)) for cu in (cu_q, cu_k))
            device = self.params.device
            # With max_seqlen_q 1, FA2 takes a path that assumes one row in every segment.
            segments = Segments(upload(cu_q, device), upload(cu_k, device), max(max_q, 2), max_k)
            self._segments_by_batch[sequences] = segments
        return self._segments_by_batch[sequences]


class _Packing:
    """Lays a batch end to end for a varlen call, with the keys that a mask keeps moved to the front.

    The number of kept keys never reaches the host: buffers keep their size, and the device computes offsets.
    A mask that differs between heads makes each head a sequence of its own.
    """

    def __init__(self, q: Tensor, k: Tensor, key_mask: Tensor | None) -> None:
        self.batch, _, self.heads, _ = q.shape
        self.kv_heads = k.shape[2]
        self.per_head = key_mask is not None and key_mask.shape[1] > 1
        self.sequences = self.batch * self.heads if self.per_head else self.batch
        self.kept = None if key_mask is None else key_mask.reshape(-1)
        if self.kept is not None:
            self.kept_so_far = self.kept.cumsum(0)
            dropped_so_far = (~self.kept).cumsum(0)
            self.slots = torch.where(self.kept, self.kept_so_far - 1, len(self.kept) - dropped_so_far)

    def select(self, segments: Segments) -> Segments:
        if self.kept is None:
            return segments
        kept_before = torch.nn.functional.pad(self.kept_so_far, (1, 0))
        return segments._replace(cu_seqlens_k=kept_before.index_select(0, segments.cu_seqlens_k).int())

    def rows(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(-1, 1, x.shape[3]) if self.per_head else x.flatten(0, 1)

    def restore_rows(self, x: Tensor) -> Tensor:
        if self.per_head:
            return x.reshape(self.batch, self.heads, -1, x.shape[2]).transpose(1, 2)
        return x.unflatten(0, (self.batch, -1))

    def keys(self, x: Tensor) -> Tensor:
        if self.per_head:
            x = x.unsqueeze(3).expand(-1, -1, -1, self.heads // self.kv_heads, -1).flatten(2, 3)
        x = self.rows(x)
        if self.kept is None:
            return x
        # Kernels read whole tiles past a segment's end, and 0 * NaN is NaN: dropped keys must hold zeros.
        return x.new_empty(x.shape).index_copy_(0, self.slots, torch.where(self.kept[:, None, None], x, 0))

    def restore_keys(self, x: Tensor) -> Tensor:
        if self.kept is not None:
            x = torch.where(self.kept[:, None, None], x.index_select(0, self.slots), 0)
        x = self.restore_rows(x)
        return x.unflatten(2, (self.kv_heads, -1)).sum(3) if self.per_head else x

    def lse(self, lse: Tensor) -> Tensor:
        return (lse.reshape(1, -1) if self.per_head else lse.transpose(0, 1).flatten(1)).contiguous()

    def restore_lse(self, lse: Tensor) -> Tensor:
        if self.per_head:
            return lse.reshape(self.batch, self.heads, -1)
        return lse.unflatten(1, (self.batch, -1)).transpose(0, 1)
