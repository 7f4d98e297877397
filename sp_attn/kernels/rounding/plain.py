"""The rounding kernels in PyTorch, for any device. Tensors are [batch, tokens, heads, dim]."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from sp_attn.kernels.pack import Box, box_views, view_in
from sp_attn.kernels.rounding.formats import (
    DTYPES,
    LARGEST,
    LEAST_STANDARD_ERRORS,
    SMALLEST_SCALE,
    Lookup,
    looked_up,
    shifts_of,
    values_of,
    word_of,
)
from sp_attn.plan.chunks import Chunk
from sp_attn.plan.geometry.ranges import span, split_evenly
from sp_attn.plan.rounding import Rounding, Row


class Measurer:
    """The moments of each chunk. Values that are not finite count as zero: they spoil only the rows that see them."""

    def __init__(
        self,
        rounding: Rounding,
        chunks: Sequence[Chunk],
        shapes: Sequence[Sequence[int]],
        copies: int,
        device: torch.device,
    ) -> None:
        """`shapes` are those of the tensors that it will measure."""
        self._chunks, self._shapes, self._copies = chunks, shapes, copies

    def __call__(self, tensors: Sequence[Tensor], counted: Tensor | None, moments: Tensor) -> None:
        """`tensors` are those of `Rounding.measured`, and `counted` is a bool [batch or 1, kv_heads or 1, keys]."""
        keys_and_values, queries = tensors[:2], tensors[2:]
        batch, keys, kv_heads, _ = self._shapes[0]
        counted = tensors[0].new_ones(1, 1, keys, dtype=torch.bool) if counted is None else counted
        counted = counted.expand(batch, kv_heads, keys).transpose(1, 2).unsqueeze(3)
        query_runs = split_evenly(queries[0].shape[1] if queries else 0, len(self._chunks))
        records = []
        for chunk, query_run in zip(self._chunks, query_runs, strict=True):
            rows, parts = slice(*chunk.rows), []
            for whole in keys_and_values:
                x = _finite(whole[:, rows]).where(counted[:, rows], 0)
                parts += [x.sum(1), x.square().sum(1), counted[:, rows].sum(1), _largest(x).unsqueeze(2)]
            parts += [_largest(_finite(q[:, slice(*query_run)])).unflatten(1, (kv_heads, -1)) for q in queries]
            records.append(torch.cat(parts, 2))
        moments.view(self._copies, len(moments) // self._copies).copy_(torch.stack(records).flatten())


def _finite(x: Tensor) -> Tensor:
    return x.float().nan_to_num(0, 0, 0)


def _largest(x: Tensor) -> Tensor:
    """[batch, heads]"""
    return x.abs().amax((1, 3)) if x.shape[1] else x.new_zeros(x.shape[0], x.shape[2])


class Summarizer:
    """From all chunks' moments to the statistics. It adds in a fixed order, so all ranks get the same bits."""

    def __init__(self, rounding: Rounding, chunks: Sequence[Sequence[int]], group: int, device: torch.device) -> None:
        """`chunks` lists those of each document, and `group` is the number of query heads for each K/V head."""
        self._rounding, self._chunks, self._width = rounding, chunks, rounding.moments_width(group)

    def __call__(self, moments: Tensor, statistics: Tensor) -> None:
        rounding = self._rounding
        batch, _, kv_heads, _ = statistics.shape
        records = moments.view(sum(map(len, self._chunks)), batch, kv_heads, self._width)
        for chunks, summary in zip(self._chunks, statistics.zero_().unbind(1), strict=True):
            own = torch.stack([records[chunk] for chunk in chunks])
            for name in rounding.measured:
                of_operand = own[..., rounding.moments_at(name) :]
                if name == "q":
                    summary[..., rounding.scale_at(name)] = _shared_scale(of_operand.amax((0, 3)))
                    continue
                row = rounding.row(name)
                assert row.mean_at is not None
                sums, squares, count = of_operand[..., : 2 * row.dim + 1].sum(0).split((row.dim, row.dim, 1), 2)
                largest = of_operand[..., 2 * row.dim + 1].amax(0).unsqueeze(2)
                mean = _mean_to_take_off(sums, squares, count.clamp(min=1)).clamp(-largest, largest)
                summary[..., row.mean_at : row.mean_at + row.dim] = mean
                summary[..., rounding.scale_at(name)] = _shared_scale((largest + mean.abs()).amax(2))


def _mean_to_take_off(sums: Tensor, squares: Tensor, count: Tensor) -> Tensor:
    mean = sums / count
    variance = squares / count - mean.square()
    return mean.where(mean.square() * count > LEAST_STANDARD_ERRORS**2 * variance, 0)


def _shared_scale(largest: Tensor) -> Tensor:
    """Kernels multiply the scales of q and k, so that of zeros must not be tiny."""
    return (largest / LARGEST["fp8"]).clamp(min=SMALLEST_SCALE).where(largest > 0, 1)


class _LookUp(Protocol):
    def __call__(self, start: int, length: int) -> Tensor: ...


class RoundingPacker:
    """As a `Packer`, with a message of rounded rows. A value that is not finite makes its row, or itself, NaN."""

    def __init__(
        self,
        boxes: Sequence[Box],
        rows: Sequence[Row],
        lookups: Sequence[Lookup],
        batch: int,
        device: torch.device,
        v_row: Row | None = None,
    ) -> None:
        """With `v_row`, it packs one tensor: an output that lacks V's scale and mean, and gets them on the way."""
        self._boxes, self._rows, self._lookups, self._batch = boxes, rows, lookups, batch
        self._restorer = OutputRestorer(v_row, lookups[0]) if v_row else None

    def pack(self, tensors: Sequence[Tensor], statistics: Tensor, message: Tensor, lse: Tensor | None = None) -> None:
        """`lse` is that output's."""
        if self._restorer:
            assert lse is not None
            tensors = [tensors[0].to(torch.float32, copy=True)]
            self._restorer(tensors[0], lse, statistics)
        for row, in_tensor, in_message, look_up in self._places(tensors, statistics, message):
            x, top = in_tensor.float(), LARGEST[row.format]
            if row.has_shift:
                shifts_of(in_message, row).copy_((x * look_up(0, row.dim)).sum(3, keepdim=True))
            if row.mean_at is not None:
                x = x - look_up(row.mean_at, row.dim)
            x = x.where(x.isfinite(), torch.nan)
            if row.scale_at is None:
                scale = (x.abs().amax(3, keepdim=True) / top).clamp(min=SMALLEST_SCALE)
                word_of(in_message, row.tail_at).copy_(scale)
            else:
                scale = look_up(row.scale_at, 1)
            scaled = (x / scale).clamp(-top, top)  # a key that is not counted may lie beyond
            values = in_message[..., : row.dim].view(DTYPES[row.format])
            values.copy_(scaled.round() if row.format == "int8" else scaled)

    def unpack(self, message: Tensor, statistics: Tensor, tensors: Sequence[Tensor]) -> None:
        """Of rows with their own scales."""
        for row, in_tensor, in_message, look_up in self._places(tensors, statistics, message):
            x = values_of(in_message, row)
            if row.mean_at is not None:
                x += look_up(row.mean_at, row.dim)
            in_tensor.copy_(_within_range(x, in_tensor.dtype))

    def _places(
        self, tensors: Sequence[Tensor], statistics: Tensor, message: Tensor
    ) -> Iterator[tuple[Row, Tensor, Tensor, _LookUp]]:
        for box in self._boxes if self._batch else ():
            views = box_views(box, [row.nbytes for row in self._rows], self._batch)
            for x, row, lookup, heads, view in zip(tensors, self._rows, self._lookups, box.heads, views, strict=True):
                if span(heads):
                    look_up = partial(looked_up, statistics, lookup, slice(*box.rows), range(*heads))
                    yield row, x[:, slice(*box.rows), slice(*heads)], view_in(message, view), look_up


def _within_range(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounding can lift fp16's largest values past its range."""
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype == torch.float16 else x


class OutputRestorer:
    """Applies V's scale and mean to an output, in place. Rows that see no key stay zero."""

    def __init__(self, row: Row, lookup: Lookup) -> None:
        self._row, self._lookup = row, lookup

    def __call__(self, out: Tensor, lse: Tensor, statistics: Tensor) -> None:
        row = self._row
        assert row.mean_at is not None and row.scale_at is not None
        look_up = partial(looked_up, statistics, self._lookup, slice(None), range(out.shape[2]))
        restored = _within_range(out * look_up(row.scale_at, 1) + look_up(row.mean_at, row.dim), out.dtype)
        out.copy_(out.where(lse.isneginf().transpose(1, 2).unsqueeze(3), restored))
