"""Rounding rows while they are packed, restoring them while they are unpacked, and restoring an output."""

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
from sp_attn.plan.rounding import WORD, Row

_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
_WORD = tl.constexpr(WORD)
_TILE_ELEMENTS = 4096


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
    return min(max(_TILE_ELEMENTS // triton.next_power_of_2(max(row.dim for row in rows)), 1), 128)


class RoundingPacker:
    """One program takes a tile of rows of one head, of up to three tensors, as in `TritonPacker`."""

    def __init__(
        self, boxes: Sequence[Box], rows: Sequence[Row], lookups: Sequence[Lookup], batch: int, device: torch.device
    ) -> None:
        tile_rows, missing = _tile_rows(rows), 3 - len(rows)
        self._table, tiles, slots = box_table(boxes, [row.nbytes for row in rows], WORD, tile_rows, device)
        self._unused = (self._table,) * missing
        self._documents = (*(self._table if x.documents is None else x.documents for x in lookups), *self._unused)
        heads = [number for x in lookups for number in (x.first_head, x.heads_per_kv_head)] + [0, 1] * missing
        forms = [*map(_form, rows, lookups), *[_Form()] * missing]
        arguments = partial(_box_arguments, tiles * batch * slots, (*heads, tiles, batch, slots, *forms, tile_rows))
        self._pack = Launcher(round_boxes, partial(arguments, False))
        self._unpack = Launcher(round_boxes, partial(arguments, True))

    def pack(self, tensors: Sequence[Tensor], statistics: Tensor, message: Tensor) -> None:
        self._pack(message, self._table, statistics, *tensors, *self._unused, *self._documents)

    def unpack(self, message: Tensor, statistics: Tensor, tensors: Sequence[Tensor]) -> None:
        self._unpack(message, self._table, statistics, *tensors, *self._unused, *self._documents)


def _box_arguments(programs: int, rest: tuple, unpack: bool, tensors: Sequence[Tensor]) -> tuple[int, tuple[Any, ...]]:
    strides = [stride for x in tensors[2:6] for stride in (x.stride()[:3] if x.ndim == 4 else (0, 0, 0))]
    return programs, (*strides, *rest, unpack)


@triton.jit
def _records(of_head: tl.tensor, stride: tl.tensor, documents: tl.tensor, rows: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """The address of each row's statistics, as a column, or of those that all rows share."""
    numbers, live = rows
    if F.has_documents:
        records = of_head + tl.load(documents + numbers, live, 0).to(tl.int64)[:, None] * stride
    else:
        records = of_head
    return records


@triton.jit
def _vector(records: tl.tensor, AT: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, F.columns)[None, :]
    return tl.load(records + AT + columns, columns < F.dim, 0.0).to(tl.float32)


@triton.jit
def _round_tile(
    in_message: tl.tensor, in_tensor: tl.tensor, records: tl.tensor, live: tl.tensor, F: tl.constexpr
) -> None:
    columns = tl.arange(0, F.columns)[None, :]
    inside = live[:, None] & (columns < F.dim)
    tails = (in_message + F.tail_at).to(tl.pointer_type(tl.float32))
    x = tl.load(in_tensor[:, None] + columns, inside, 0.0).to(tl.float32)
    if F.has_shift:
        tl.store(tails + 1, tl.sum(x * _vector(records, 0, F), 1), live)
    if F.mean_at >= 0:
        x -= _vector(records, F.mean_at, F)
    size = tl.where(tl.abs(x) < float("inf"), tl.abs(x), float("inf"))  # a maximum would pass over NaN
    if F.scale_at >= 0:
        x *= 1 / tl.load(records + F.scale_at).to(tl.float32)
        x = tl.where(size < float("inf"), clamped(x, F.largest), float("nan"))
    else:
        largest = tl.max(size, 1)
        scale = tl.where(largest < float("inf"), tl.maximum(largest / F.largest, _SMALLEST_SCALE), float("nan"))
        tl.store(tails, scale, live)
        x *= (1 / scale)[:, None]
    tl.store(in_message[:, None] + columns, to_bytes(x, F.is_int8), inside)


@triton.jit
def _restore_tile(
    in_message: tl.tensor, in_tensor: tl.tensor, records: tl.tensor, live: tl.tensor, F: tl.constexpr
) -> None:
    columns = tl.arange(0, F.columns)[None, :]
    inside = live[:, None] & (columns < F.dim)
    scale = tl.load((in_message + F.tail_at).to(tl.pointer_type(tl.float32)), live, 0.0)
    x = from_bytes(tl.load(in_message[:, None] + columns, inside, 0), F.is_int8) * scale[:, None]
    if F.mean_at >= 0:
        x += _vector(records, F.mean_at, F)
    store_in_range(in_tensor[:, None] + columns, x, inside)


@triton.jit
def _convert_head(
    in_message: tl.tensor,
    tensor: tl.tuple,
    heads: tl.tensor,
    slot: tl.tensor,
    statistics: tl.tuple,
    rows: tl.tuple,
    F: tl.constexpr,
    UNPACK: tl.constexpr,
) -> None:
    """Nothing, unless `slot` is one of the box's `heads` of this tensor."""
    base, row_stride, head_stride, documents, first_head, heads_per_kv_head = tensor
    if (slot >= 0) & (slot < tl.load(heads + 1)):
        head = tl.load(heads) + slot
        of_sample, document_stride, kv_head_stride = statistics
        of_head = of_sample + (first_head + head) // heads_per_kv_head * kv_head_stride
        records = _records(of_head, document_stride, documents, rows, F)
        in_tensor = base + rows[0] * row_stride + head * head_stride
        if UNPACK:
            _restore_tile(in_message + slot * F.nbytes, in_tensor, records, rows[1], F)
        else:
            _round_tile(in_message + slot * F.nbytes, in_tensor, records, rows[1], F)


@triton.jit(
    do_not_specialize=[
        *("statistics_batch", "statistics_document", "a_first", "a_group", "b_first", "b_group", "c_first", "c_group"),
        *("tiles", "batch", "slots"),
    ]
)
def round_boxes(  # type: ignore[no-untyped-def]
    message, table, statistics, a, b, c, a_documents, b_documents, c_documents,
    statistics_batch, statistics_document, statistics_head,
    a_batch, a_row, a_head, b_batch, b_row, b_head, c_batch, c_row, c_head,
    a_first, a_group, b_first, b_group, c_first, c_group, tiles, batch, slots,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, UNPACK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    slot = program % slots  # counts through the box's heads of a, then of b, then of c
    sample = (program // slots % batch).to(tl.int64)
    tile = program // slots // batch
    entry = table + tiles + tl.load(table + tile) * BOX_ENTRY
    in_box = (tile - tl.load(entry)) * ROWS + tl.arange(0, ROWS)
    numbers = tl.load(entry + 1) + in_box
    rows = (numbers, numbers < tl.load(entry + 2))
    message += (tl.load(entry + 3) + (in_box * batch + sample) * tl.load(entry + 4)) * _WORD
    of_sample = (statistics + sample * statistics_batch, statistics_document, statistics_head)
    a_heads, b_heads = tl.load(entry + 6), tl.load(entry + 8)

    of_a = (a + sample * a_batch, a_row, a_head, a_documents, a_first, a_group)
    _convert_head(message, of_a, entry + 5, slot, of_sample, rows, A, UNPACK)
    if B.dim > 0:
        message += a_heads * A.nbytes
        of_b = (b + sample * b_batch, b_row, b_head, b_documents, b_first, b_group)
        _convert_head(message, of_b, entry + 7, slot - a_heads, of_sample, rows, B, UNPACK)
    if C.dim > 0:
        message += b_heads * B.nbytes
        of_c = (c + sample * c_batch, c_row, c_head, c_documents, c_first, c_group)
        _convert_head(message, of_c, entry + 9, slot - a_heads - b_heads, of_sample, rows, C, UNPACK)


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
    rows = program // heads // batch * ROWS + tl.arange(0, ROWS)
    row_lse = tl.load(lse + sample * lse_batch + head * lse_head + rows * lse_row, rows < length, -float("inf"))
    live = row_lse != -float("inf")
    of_head = statistics + sample * statistics_batch + (first_head + head) // heads_per_kv_head * statistics_head
    records = _records(of_head, statistics_document, documents, (rows, live), F)

    columns = tl.arange(0, F.columns)[None, :]
    inside = live[:, None] & (columns < F.dim)
    addresses = out + sample * out_batch + head * out_head + rows[:, None] * out_row + columns
    x = tl.load(addresses, inside, 0.0).to(tl.float32) * tl.load(records + F.scale_at).to(tl.float32)
    store_in_range(addresses, x + _vector(records, F.mean_at, F), inside)
