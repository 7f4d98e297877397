"""Measuring chunks, and summing their moments up. Neither uses atomics, so results repeat bit for bit."""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.launcher import Launcher
from sp_attn.kernels.rounding import formats
from sp_attn.kernels.tables import upload
from sp_attn.plan.chunks import Chunk
from sp_attn.plan.rounding import Rounding

_LARGEST_FP8 = tl.constexpr(formats.LARGEST["fp8"])
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
_LEAST_SQUARED_ERRORS = tl.constexpr(formats.LEAST_STANDARD_ERRORS**2)
_TILE_ELEMENTS = tl.constexpr(4096)
_CHUNKS_AT_ONCE = tl.constexpr(16)


@triton.constexpr_function
def _columns(dim: int) -> int:
    return 1 << (dim - 1).bit_length()


@triton.constexpr_function
def _tile_rows(dim: int) -> int:
    return max(_TILE_ELEMENTS.value >> (dim - 1).bit_length(), 1)


def _measured_dims(rounding: Rounding) -> tuple[int, int, bool]:
    """Of k, of v or else 0, and whether q is measured."""
    return rounding.head_dim, rounding.value_dim * ("v" in rounding.measured), "q" in rounding.measured


class Measurer:
    """One program measures one head of one chunk."""

    def __init__(self, rounding: Rounding, chunks: Sequence[Chunk], copies: int, device: torch.device) -> None:
        self._rounding, self._chunks, self._copies = rounding, len(chunks), copies
        self._table = upload([chunk.rows for chunk in chunks], device)
        self._launch = Launcher(measure_chunks, self._arguments)

    def __call__(self, tensors: Sequence[Tensor], counted: Tensor | None, moments: Tensor) -> None:
        k, v, q = (*tensors, tensors[0], tensors[0])[:3]  # the kernel always takes three
        self._launch(moments, self._table, self._table if counted is None else counted, k, v, q)

    def _arguments(self, tensors: Sequence[Tensor]) -> tuple[int, tuple[int, ...]]:
        _, table, counted, k, v, q = tensors
        batch, keys, kv_heads, _ = k.shape
        group, has_counted = q.shape[2] // kv_heads, counted is not table
        counted_strides = counted.expand(batch, kv_heads, keys).stride() if has_counted else (0, 0, 0)
        strides = (*counted_strides, *k.stride()[:3], *v.stride()[:3], *q.stride()[:3])
        slots = sum(x.shape[2] for x in (k, v, q)[: len(self._rounding.measured)])
        sizes = (
            self._chunks,
            self._copies,
            batch,
            slots,
            kv_heads,
            group,
            q.shape[1],
            self._rounding.moments_width(group),
        )
        return self._chunks * batch * slots, (*strides, *sizes, *_measured_dims(self._rounding), has_counted)


@triton.jit
def _moments(x: tl.tensor, row_stride: tl.tensor, run: tl.tuple, counted: tl.tuple, DIM: tl.constexpr) -> tuple:
    """`counted` is None, or the address and stride of the rows' flags."""
    ROWS: tl.constexpr = _tile_rows(DIM)
    start, stop = run
    columns = tl.arange(0, _columns(DIM))[None, :]
    sums = tl.zeros([ROWS, _columns(DIM)], tl.float32)
    squares, largest, count = sums, sums, tl.zeros([ROWS], tl.float32)
    for first in tl.range(start, stop, ROWS, num_stages=4):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        live = rows < stop
        tile = tl.load(x + rows[:, None] * row_stride + columns, live[:, None] & (columns < DIM), 0.0).to(tl.float32)
        if counted is not None:
            live &= tl.load(counted[0] + rows * counted[1], live, 0) != 0
        tile = tl.where(live[:, None] & (tl.abs(tile) < float("inf")), tile, 0.0)
        sums += tile
        squares += tile * tile
        largest = tl.maximum(largest, tl.abs(tile))
        count += live.to(tl.float32)
    return tl.sum(sums, 0), tl.sum(squares, 0), tl.sum(count), tl.max(largest)


@triton.jit
def _store_moments(
    record: tl.tensor, copies: tl.tensor, stride: tl.tensor, moments: tl.tuple, DIM: tl.constexpr
) -> None:
    sums, squares, count, largest = moments
    columns = tl.arange(0, _columns(DIM))
    for copy in range(copies):
        at = record + copy * stride
        tl.store(at + columns, sums, columns < DIM)
        tl.store(at + DIM + columns, squares, columns < DIM)
        tl.store(at + 2 * DIM, count)
        tl.store(at + 2 * DIM + 1, largest)


@triton.jit(do_not_specialize=["chunks", "copies", "batch", "slots", "kv_heads", "group", "queries", "width"])
def measure_chunks(  # type: ignore[no-untyped-def]
    moments, table, counted, k, v, q,
    counted_batch, counted_head, counted_row, k_batch, k_row, k_head, v_batch, v_row, v_head, q_batch, q_row, q_head,
    chunks, copies, batch, slots, kv_heads, group, queries, width,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, HAS_Q: tl.constexpr, HAS_COUNTED: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    slot = program % slots  # counts through the heads of k, then of v, then of q
    sample = program // slots % batch
    chunk = program // slots // batch
    kv_head = tl.where(slot < 2 * kv_heads, slot % kv_heads, (slot - 2 * kv_heads) // group)
    record = moments + ((chunk * batch + sample) * kv_heads + kv_head) * width
    copy_stride = chunks.to(tl.int64) * batch * kv_heads * width
    run = (tl.load(table + 2 * chunk), tl.load(table + 2 * chunk + 1))
    flags = None
    if HAS_COUNTED:
        flags = (counted + sample * counted_batch + kv_head * counted_head, counted_row)
    if slot < kv_heads:
        of_k = _moments(k + sample * k_batch + kv_head * k_head, k_row, run, flags, K_DIM)
        _store_moments(record, copies, copy_stride, of_k, K_DIM)
    if V_DIM > 0:  # noqa: SIM102  (this one is settled when the kernel compiles)
        if slot // kv_heads == 1:
            of_v = _moments(v + sample * v_batch + kv_head * v_head, v_row, run, flags, V_DIM)
            _store_moments(record + 2 * K_DIM + 2, copies, copy_stride, of_v, V_DIM)
    if HAS_Q:
        head = slot - 2 * kv_heads
        if head >= 0:
            share = ((queries * chunk // chunks).to(tl.int32), (queries * (chunk + 1) // chunks).to(tl.int32))
            _, _, _, largest = _moments(q + sample * q_batch + head * q_head, q_row, share, None, K_DIM)
            for copy in range(copies):
                tl.store(record + copy * copy_stride + 2 * (K_DIM + V_DIM) + 4 + head % group, largest)


class Summarizer:
    """One program sums up one head of one document. The table has where each document's list starts, then the lists."""

    def __init__(self, rounding: Rounding, chunks: Sequence[Sequence[int]], group: int, device: torch.device) -> None:
        self._rounding, self._group = rounding, group
        self._table = upload([*accumulate(map(len, chunks), initial=len(chunks) + 1), *chain(*chunks)], device)
        self._launch = Launcher(summarize_chunks, self._arguments)

    def __call__(self, moments: Tensor, statistics: Tensor) -> None:
        self._launch(statistics, moments, self._table)

    def _arguments(self, tensors: Sequence[Tensor]) -> tuple[int, tuple[int, ...]]:
        batch, documents, kv_heads, statistics_width = tensors[0].shape
        rounding, group = self._rounding, self._group
        sizes = batch, documents, kv_heads, group, rounding.moments_width(group), statistics_width
        return batch * documents * kv_heads, (*sizes, rounding.scale_at("q"), *_measured_dims(rounding))


@triton.jit
def _records(moments: tl.tensor, listed: tl.tuple, first: tl.tensor) -> tuple:
    """The addresses of a few of a document's records, and which of them there are."""
    table, _, stop, stride = listed
    places = first + tl.arange(0, _CHUNKS_AT_ONCE)
    return moments + tl.load(table + places, places < stop, 0) * stride, places < stop


@triton.jit
def _shared_scale(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest > 0, tl.maximum(largest / _LARGEST_FP8, _SMALLEST_SCALE), 1.0)


@triton.jit
def _summarize(moments: tl.tensor, listed: tl.tuple, means: tl.tensor, scale: tl.tensor, DIM: tl.constexpr) -> None:
    columns = tl.arange(0, _columns(DIM))
    sums = tl.zeros([_CHUNKS_AT_ONCE, _columns(DIM)], tl.float32)
    squares = sums
    counts = tl.zeros([_CHUNKS_AT_ONCE], tl.float32)
    sizes = counts
    for first in range(listed[1], listed[2], _CHUNKS_AT_ONCE):
        records, live = _records(moments, listed, first)
        inside = live[:, None] & (columns < DIM)[None, :]
        sums += tl.load(records[:, None] + columns[None, :], inside, 0.0).to(tl.float32)
        squares += tl.load(records[:, None] + DIM + columns[None, :], inside, 0.0).to(tl.float32)
        counts += tl.load(records + 2 * DIM, live, 0.0).to(tl.float32)
        sizes = tl.maximum(sizes, tl.load(records + 2 * DIM + 1, live, 0.0).to(tl.float32))
    count, largest = tl.maximum(tl.sum(counts), 1.0), tl.max(sizes)
    mean = tl.sum(sums, 0) / count
    variance = tl.sum(squares, 0) / count - mean * mean
    mean = tl.where(mean * mean * count > _LEAST_SQUARED_ERRORS * variance, mean, 0.0)
    mean = tl.minimum(tl.maximum(mean, -largest), largest)
    tl.store(means + columns, mean, columns < DIM)
    tl.store(scale, _shared_scale(largest + tl.max(tl.abs(mean))))


@triton.jit(do_not_specialize=["batch", "documents", "kv_heads", "group", "width", "statistics_width"])
def summarize_chunks(  # type: ignore[no-untyped-def]
    statistics, moments, table, batch, documents, kv_heads, group, width, statistics_width,
    SCALES_AT: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr, HAS_Q: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    document = program // kv_heads % documents
    moments += (program // kv_heads // documents * kv_heads + program % kv_heads) * width
    statistics += program * statistics_width
    listed = (table, tl.load(table + document), tl.load(table + document + 1), batch.to(tl.int64) * kv_heads * width)
    _summarize(moments, listed, statistics, statistics + SCALES_AT + 1, K_DIM)
    if V_DIM > 0:
        _summarize(moments + 2 * K_DIM + 2, listed, statistics + K_DIM, statistics + SCALES_AT + 2, V_DIM)
    if HAS_Q:
        sizes = tl.zeros([_CHUNKS_AT_ONCE], tl.float32)
        for first in range(listed[1], listed[2], _CHUNKS_AT_ONCE):
            records, live = _records(moments + 2 * (K_DIM + V_DIM) + 4, listed, first)
            for head in range(group):
                sizes = tl.maximum(sizes, tl.load(records + head, live, 0.0).to(tl.float32))
        tl.store(statistics + SCALES_AT, _shared_scale(tl.max(sizes)))
