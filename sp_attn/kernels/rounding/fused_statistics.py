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
from sp_attn.plan.geometry.ranges import Range, span, split_evenly
from sp_attn.plan.rounding import Rounding

_LARGEST_FP8 = tl.constexpr(formats.LARGEST["fp8"])
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
_LEAST_SQUARED_ERRORS = tl.constexpr(formats.LEAST_STANDARD_ERRORS**2)
_TILE_ELEMENTS = tl.constexpr(4096)
_CHUNKS_AT_ONCE = tl.constexpr(16)
_RUNS_AT_ONCE, _MOMENTS_AT_ONCE = tl.constexpr(32), tl.constexpr(64)
_PROGRAMS_WANTED = 396  # that measure: as many as an H100 runs at once
_LEAST_ROWS = 256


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
    """One program measures one head of a run of a chunk's rows. A second launch adds up each chunk's runs.

    Many runs keep the GPU busy, and few chunks keep short the message for which all else waits.
    """

    def __init__(
        self,
        rounding: Rounding,
        chunks: Sequence[Chunk],
        shapes: Sequence[Sequence[int]],
        copies: int,
        device: torch.device,
    ) -> None:
        self._rounding, self._chunks, self._copies = rounding, len(chunks), copies
        self._batch, keys, self._kv_heads, _ = shapes[0]
        self._slots = sum(shape[2] for shape in shapes)
        self._group = shapes[-1][2] // self._kv_heads
        self._width = rounding.moments_width(self._group)
        runs_wanted = max(_PROGRAMS_WANTED // (self._batch * self._slots), 1)
        runs = [_runs_of(chunk.rows, max(-(-keys // runs_wanted), _LEAST_ROWS)) for chunk in chunks]
        self._runs = upload(list(chain(*runs)), device)
        self._first_runs = upload(list(accumulate(map(len, runs), initial=0)), device)
        self._size_of_runs = len(self._runs) * self._batch * self._kv_heads * self._width
        self._measure = Launcher(measure_runs, self._measuring_arguments)
        self._add_up = Launcher(add_up_runs, self._adding_arguments)

    def __call__(self, tensors: Sequence[Tensor], counted: Tensor | None, moments: Tensor) -> None:
        k, v, q = (*tensors, tensors[0], tensors[0])[:3]  # the kernel always takes three
        of_runs = moments.new_empty(self._size_of_runs)
        self._measure(of_runs, self._runs, self._runs if counted is None else counted, k, v, q)
        self._add_up(moments, of_runs, self._first_runs)

    def _measuring_arguments(self, tensors: Sequence[Tensor]) -> tuple[int, tuple[int, ...]]:
        _, table, counted, k, v, q = tensors
        runs, has_counted = len(table), counted is not table
        counted_strides = counted.expand(self._batch, self._kv_heads, k.shape[1]).stride() if has_counted else (0, 0, 0)
        strides = (*counted_strides, *k.stride()[:3], *v.stride()[:3], *q.stride()[:3])
        sizes = runs, self._batch, self._slots, self._kv_heads, self._group, q.shape[1], self._width
        return runs * self._batch * self._slots, (*strides, *sizes, *_measured_dims(self._rounding), has_counted)

    def _adding_arguments(self, _: Sequence[Tensor]) -> tuple[int, tuple[int, ...]]:
        per_chunk = self._batch * self._kv_heads * self._width
        programs = self._chunks * triton.cdiv(per_chunk, _MOMENTS_AT_ONCE.value)
        return programs, (self._chunks, self._copies, per_chunk, self._width, *_measured_dims(self._rounding)[:2])


def _runs_of(rows: Range, most_rows: int) -> list[Range]:
    runs = split_evenly(span(rows), max(-(-span(rows) // most_rows), 1))
    return [(rows[0] + start, rows[0] + stop) for start, stop in runs]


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
def _store_moments(record: tl.tensor, moments: tl.tuple, DIM: tl.constexpr) -> None:
    sums, squares, count, largest = moments
    columns = tl.arange(0, _columns(DIM))
    tl.store(record + columns, sums, columns < DIM)
    tl.store(record + DIM + columns, squares, columns < DIM)
    tl.store(record + 2 * DIM, count)
    tl.store(record + 2 * DIM + 1, largest)


@triton.jit(do_not_specialize=["runs", "batch", "slots", "kv_heads", "group", "queries", "width"])
def measure_runs(  # type: ignore[no-untyped-def]
    moments, table, counted, k, v, q,
    counted_batch, counted_head, counted_row, k_batch, k_row, k_head, v_batch, v_row, v_head, q_batch, q_row, q_head,
    runs, batch, slots, kv_heads, group, queries, width,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, HAS_Q: tl.constexpr, HAS_COUNTED: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    slot = program % slots  # counts through the heads of k, then of v, then of q
    sample = program // slots % batch
    run = program // slots // batch
    kv_head = tl.where(slot < 2 * kv_heads, slot % kv_heads, (slot - 2 * kv_heads) // group)
    record = moments + ((run * batch + sample) * kv_heads + kv_head) * width
    rows = (tl.load(table + 2 * run), tl.load(table + 2 * run + 1))
    flags = None
    if HAS_COUNTED:
        flags = (counted + sample * counted_batch + kv_head * counted_head, counted_row)
    if slot < kv_heads:
        of_k = _moments(k + sample * k_batch + kv_head * k_head, k_row, rows, flags, K_DIM)
        _store_moments(record, of_k, K_DIM)
    if V_DIM > 0:  # noqa: SIM102  (this one is settled when the kernel compiles)
        if slot // kv_heads == 1:
            of_v = _moments(v + sample * v_batch + kv_head * v_head, v_row, rows, flags, V_DIM)
            _store_moments(record + 2 * K_DIM + 2, of_v, V_DIM)
    if HAS_Q:
        head = slot - 2 * kv_heads
        if head >= 0:
            share = ((queries * run // runs).to(tl.int32), (queries * (run + 1) // runs).to(tl.int32))
            _, _, _, largest = _moments(q + sample * q_batch + head * q_head, q_row, share, None, K_DIM)
            tl.store(record + 2 * (K_DIM + V_DIM) + 4 + head % group, largest)


@triton.jit(do_not_specialize=["chunks", "copies", "per_chunk", "width"])
def add_up_runs(  # type: ignore[no-untyped-def]
    moments, of_runs, first_runs, chunks, copies, per_chunk, width, K_DIM: tl.constexpr, V_DIM: tl.constexpr
):
    program = tl.program_id(0)
    chunk = program % chunks
    places = program // chunks * _MOMENTS_AT_ONCE + tl.arange(0, _MOMENTS_AT_ONCE)
    sums = tl.zeros([_RUNS_AT_ONCE, _MOMENTS_AT_ONCE], tl.float32)
    largest = sums
    stop = tl.load(first_runs + chunk + 1)
    for first in range(tl.load(first_runs + chunk), stop, _RUNS_AT_ONCE):
        runs = (first + tl.arange(0, _RUNS_AT_ONCE)).to(tl.int64)[:, None]
        inside = (runs < stop) & (places < per_chunk)[None, :]
        tile = tl.load(of_runs + runs * per_chunk + places[None, :], inside, 0.0).to(tl.float32)
        sums += tile
        largest = tl.maximum(largest, tile)
    in_record = places % width  # k's and v's moments each end in their largest size, and q has only those
    is_largest = (in_record == 2 * K_DIM + 1) | (in_record >= 2 * (K_DIM + V_DIM) + 3)
    total = tl.where(is_largest, tl.max(largest, 0), tl.sum(sums, 0))
    for copy in range(copies):
        tl.store(moments + (copy * chunks + chunk).to(tl.int64) * per_chunk + places, total, places < per_chunk)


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
