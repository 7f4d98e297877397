"""Rounding rows while they are packed, restoring them while they are unpacked, and restoring an output.

Beside an attention kernel these get only the few spare SMs, so each instruction for a value counts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.launcher import Launcher
from sp_attn.kernels.pack import Box
from sp_attn.kernels.pack_triton import BOX_ENTRY, box_table
from sp_attn.kernels.rounding import formats
from sp_attn.kernels.rounding.casts import clamped, from_bytes, store_in_range, to_bytes
from sp_attn.kernels.rounding.formats import Lookup
from sp_attn.plan.rounding import Row

_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
# Larger tiles spend less on finding their addresses, but those of several tensors would take too many registers.
_TILE_ELEMENTS_OF_ONE, _TILE_ELEMENTS_OF_SEVERAL = 8192, 4096


@dataclass(frozen=True)
class _Form:
    """A `Row` as a kernel is compiled for it. An offset of -1 means none, and a dim of 0 no tensor."""

    is_int8: bool = False
    largest: float = 0.0
    dim: int = 0
    columns: int = 0
    nbytes: int = 0
    tail_at: int = 0
    mean_at: int = -1
    scale_at: int = -1
    has_shift: bool = False
    has_documents: bool = False


def _form(row: Row, lookup: Lookup) -> _Form:
    sizes = row.dim, triton.next_power_of_2(row.dim), row.nbytes, row.tail_at
    mean_at, scale_at = (-1 if at is None else at for at in (row.mean_at, row.scale_at))
    has_documents = lookup.documents is not None
    return _Form(
        row.format == "int8", formats.LARGEST[row.format], *sizes, mean_at, scale_at, row.has_shift, has_documents
    )


def _tile_rows(rows: Sequence[Row]) -> int:
    elements = _TILE_ELEMENTS_OF_ONE if len(rows) == 1 else _TILE_ELEMENTS_OF_SEVERAL
    return min(max(elements // triton.next_power_of_2(max(row.dim for row in rows)), 1), 128)


class RoundingPacker:
    """One program takes a tile of rows of one head, of up to three tensors, as in `TritonPacker`."""

    def __init__(
        self,
        boxes: Sequence[Box],
        rows: Sequence[Row],
        lookups: Sequence[Lookup],
        batch: int,
        device: torch.device,
        v_row: Row | None = None,
    ) -> None:
        tile_rows, missing = _tile_rows(rows), 3 - len(rows)
        widths = [row.nbytes for row in rows]
        unit = math.gcd(*widths)
        self._table, tiles, slots = box_table(boxes, widths, unit, tile_rows, device)
        self._unused = (self._table,) * missing
        self._documents = (*(self._table if x.documents is None else x.documents for x in lookups), *self._unused)
        heads = [number for x in lookups for number in (x.first_head, x.heads_per_kv_head)] + [0, 1] * missing
        forms = [*map(_form, rows, lookups), *[_Form()] * missing, _form(v_row, lookups[0]) if v_row else _Form()]
        numbers = (*heads, tiles, batch, slots, *forms, unit, tile_rows)
        self._pack = Launcher(round_boxes, partial(_box_arguments, tiles * batch * slots, (*numbers, False)))
        self._unpack = Launcher(round_boxes, partial(_box_arguments, tiles * batch * slots, (*numbers, True)))

    def pack(self, tensors: Sequence[Tensor], statistics: Tensor, message: Tensor, lse: Tensor | None = None) -> None:
        lse = self._table if lse is None else lse
        self._pack(message, self._table, statistics, *tensors, *self._unused, lse, *self._documents)

    def unpack(self, message: Tensor, statistics: Tensor, tensors: Sequence[Tensor]) -> None:
        self._unpack(message, self._table, statistics, *tensors, *self._unused, self._table, *self._documents)


def _box_arguments(programs: int, rest: tuple, tensors: Sequence[Tensor]) -> tuple[int, tuple[Any, ...]]:
    strides = [stride for x in tensors[2:7] for stride in (x.stride()[:3] if x.ndim >= 3 else (0, 0, 0))]
    return programs, (*strides, *rest)


@triton.jit
def _column(first: tl.tensor, stride: tl.tensor, live: tl.tensor) -> tl.tensor:
    """An address for each of a tile's rows."""
    return first + tl.arange(0, live.shape[0]).to(tl.int64)[:, None] * stride


@triton.jit
def _records(
    of_head: tl.tensor, stride: tl.tensor, documents: tl.tensor, live: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """The address of each row's statistics, as a column, or of those that all rows share."""
    if F.has_documents:
        records = of_head + tl.load(_column(documents, 1, live), live, 0).to(tl.int64) * stride
    else:
        records = of_head
    return records


@triton.jit
def _vector(records: tl.tensor, AT: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, F.columns)
    if F.has_documents:
        vector = tl.load(records + AT + columns[None, :], columns[None, :] < F.dim, 0.0)
    else:  # loaded as [1, columns], it would make the compiler spread each row of the tile over all warps
        vector = tl.load(records + AT + columns, columns < F.dim, 0.0)[None, :]
    return vector.to(tl.float32)


@triton.jit
def _with_scale_and_mean(out: tl.tensor, records: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return out * tl.load(records + V.scale_at).to(tl.float32) + _vector(records, V.mean_at, V)


@triton.jit
def _largest_size(x: tl.tensor) -> tl.tensor:
    """Of each row. Sizes' bits are in the order of the sizes, with NaN last; a maximum of floats would pass over it."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def _round_tile(in_message: tl.tensor, x: tl.tensor, records: tl.tensor, live: tl.tensor, F: tl.constexpr) -> None:
    columns = tl.arange(0, F.columns)[None, :]
    tails = (in_message + F.tail_at).to(tl.pointer_type(tl.float32))
    if F.has_shift:
        tl.store(tails + 1, tl.sum(x * _vector(records, 0, F), 1, keep_dims=True), live)
    if F.mean_at >= 0:
        x -= _vector(records, F.mean_at, F)
    if F.scale_at >= 0:
        inverse = 1 / tl.load(records + F.scale_at).to(tl.float32)
        x = clamped(x * inverse + (x - x), F.largest)  # x - x is NaN for an infinite x
    else:
        largest = _largest_size(x)
        scale = tl.where(largest < float("inf"), tl.maximum(largest / F.largest, _SMALLEST_SCALE), float("nan"))
        tl.store(tails, scale, live)
        x *= 1 / scale
    tl.store(in_message + columns, to_bytes(x, F.is_int8), live & (columns < F.dim))


@triton.jit
def _restore_tile(
    in_message: tl.tensor, in_tensor: tl.tensor, records: tl.tensor, live: tl.tensor, F: tl.constexpr
) -> None:
    columns = tl.arange(0, F.columns)[None, :]
    inside = live & (columns < F.dim)
    scale = tl.load((in_message + F.tail_at).to(tl.pointer_type(tl.float32)), live, 0.0)
    x = from_bytes(tl.load(in_message + columns, inside, 0), F.is_int8) * scale
    if F.mean_at >= 0:
        x += _vector(records, F.mean_at, F)
    store_in_range(in_tensor + columns, x, inside)


@triton.jit
def _convert_head(
    message: tl.tuple,
    tensor: tl.tuple,
    heads: tl.tuple,
    slot: tl.tensor,
    statistics: tl.tuple,
    rows: tl.tuple,
    F: tl.constexpr,
    UNPACK: tl.constexpr,
    lse: tl.tuple = None,
    V: tl.constexpr = None,
) -> None:
    """Nothing, unless `slot` is one of the box's `heads` of this tensor. An output with its `lse` is restored first."""
    base, row_stride, head_stride, documents, first_head, heads_per_kv_head = tensor
    first_row, live = rows
    if (slot >= 0) & (slot < heads[1]):
        head = heads[0] + slot
        of_sample, document_stride, kv_head_stride = statistics
        of_head = of_sample + ((first_head + head.to(tl.int32)) // heads_per_kv_head).to(tl.int64) * kv_head_stride
        records = _records(of_head, document_stride, documents + first_row, live, F)
        in_tensor = _column(base + first_row * row_stride + head * head_stride, row_stride, live)
        in_message = _column(message[0] + slot * F.nbytes, message[1], live)
        if UNPACK:
            _restore_tile(in_message, in_tensor, records, live, F)
        else:
            columns = tl.arange(0, F.columns)[None, :]
            x = tl.load(in_tensor + columns, live & (columns < F.dim), 0.0).to(tl.float32)
            if lse is not None:
                row_lse = tl.load(_column(lse[0] + head * lse[1] + first_row * lse[2], lse[2], live), live, 0.0)
                x = tl.where(row_lse == -float("inf"), x, _with_scale_and_mean(x, records, V))
            _round_tile(in_message, x, records, live, F)


@triton.jit(
    do_not_specialize=[
        *("statistics_batch", "statistics_document", "a_first", "a_group", "b_first", "b_group", "c_first", "c_group"),
        *("lse_batch", "lse_head", "tiles", "batch", "slots"),
    ]
)
def round_boxes(  # type: ignore[no-untyped-def]
    message, table, statistics, a, b, c, lse, a_documents, b_documents, c_documents,
    statistics_batch, statistics_document, statistics_head,
    a_batch, a_row, a_head, b_batch, b_row, b_head, c_batch, c_row, c_head, lse_batch, lse_head, lse_row,
    a_first, a_group, b_first, b_group, c_first, c_group, tiles, batch, slots,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, V: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, UNPACK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    slot = program % slots  # counts through the box's heads of a, then of b, then of c
    sample = (program // slots % batch).to(tl.int64)
    tile = program // slots // batch
    entry = table + tiles + tl.load(table + tile) * BOX_ENTRY
    # All of the entry is read here: a load behind a branch would be one more wait for memory.
    a_heads = (tl.load(entry + 5), tl.load(entry + 6))
    b_heads = (tl.load(entry + 7), tl.load(entry + 8))
    c_heads = (tl.load(entry + 9), tl.load(entry + 10))
    in_box = (tile - tl.load(entry)) * ROWS
    first_row = tl.load(entry + 1) + in_box
    rows = (first_row, tl.arange(0, ROWS)[:, None] < tl.minimum(tl.load(entry + 2) - first_row, ROWS).to(tl.int32))
    width = tl.load(entry + 4) * UNIT
    message += tl.load(entry + 3) * UNIT + (in_box * batch + sample) * width
    stride = batch * width
    of_sample = (statistics + sample * statistics_batch, statistics_document, statistics_head)

    of_a = (a + sample * a_batch, a_row, a_head, a_documents, a_first, a_group)
    lse_of_a = None
    if V.dim > 0:
        lse_of_a = (lse + sample * lse_batch, lse_head, lse_row)
    _convert_head((message, stride), of_a, a_heads, slot, of_sample, rows, A, UNPACK, lse_of_a, V)
    if B.dim > 0:
        message += a_heads[1] * A.nbytes
        of_b = (b + sample * b_batch, b_row, b_head, b_documents, b_first, b_group)
        _convert_head((message, stride), of_b, b_heads, slot - a_heads[1], of_sample, rows, B, UNPACK)
    if C.dim > 0:
        message += b_heads[1] * B.nbytes
        of_c = (c + sample * c_batch, c_row, c_head, c_documents, c_first, c_group)
        _convert_head((message, stride), of_c, c_heads, slot - a_heads[1] - b_heads[1], of_sample, rows, C, UNPACK)


class OutputRestorer:
    def __init__(self, row: Row, lookup: Lookup) -> None:
        self._row, self._lookup = row, lookup
        self._launch = Launcher(restore_output, self._arguments)

    def __call__(self, out: Tensor, lse: Tensor, statistics: Tensor) -> None:
        documents = self._lookup.documents
        self._launch(out, lse, statistics, statistics if documents is None else documents)

    def _arguments(self, tensors: Sequence[Tensor]) -> tuple[int, tuple[Any, ...]]:
        out, lse, statistics, _ = tensors
        batch, rows, heads, _ = out.shape
        lookup, tile_rows = self._lookup, _tile_rows([self._row])
        strides = (*out.stride()[:3], *lse.stride(), *statistics.stride()[:3])
        sizes = batch, rows, heads, lookup.first_head, lookup.heads_per_kv_head
        return -(-rows // tile_rows) * batch * heads, (*strides, *sizes, _form(self._row, lookup), tile_rows)


@triton.jit(
    do_not_specialize=[
        *("lse_batch", "lse_head", "statistics_batch", "statistics_document"),
        *("batch", "length", "heads", "first_head", "heads_per_kv_head"),
    ]
)
def restore_output(  # type: ignore[no-untyped-def]
    out, lse, statistics, documents,
    out_batch, out_row, out_head, lse_batch, lse_head, lse_row, statistics_batch, statistics_document, statistics_head,
    batch, length, heads, first_head, heads_per_kv_head, F: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    head, sample = program % heads, program // heads % batch
    first_row = program // heads // batch * ROWS
    rows = first_row + tl.arange(0, ROWS)[:, None]
    row_lse = tl.load(lse + sample * lse_batch + head * lse_head + rows * lse_row, rows < length, -float("inf"))
    live = row_lse != -float("inf")
    of_head = statistics + sample * statistics_batch + (first_head + head) // heads_per_kv_head * statistics_head
    records = _records(of_head, statistics_document, documents + first_row, live, F)

    columns = tl.arange(0, F.columns)[None, :]
    inside = live & (columns < F.dim)
    addresses = out + sample * out_batch + head * out_head + rows * out_row + columns
    x = tl.load(addresses, inside, 0.0).to(tl.float32)
    store_in_range(addresses, _with_scale_and_mean(x, records, F), inside)
