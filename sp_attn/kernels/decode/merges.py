"""The Triton kernels that merge a decode step's parts. Each program takes one row: a head of a token."""

import triton
import triton.language as tl

_PARTS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _merged(
    parts: tl.tensor, count: tl.tensor, rows: tl.tensor, sink: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """The row's output and LSE. The order of the sums is fixed, so all ranks get the same bits."""
    columns = tl.arange(0, COLUMNS)[None, :]
    peak = sink
    total = tl.where(sink == -float("inf"), 0.0, tl.exp(sink - sink))  # a sink is one more key, whose value is zero
    acc = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, count, _PARTS_AT_ONCE):
        part = first + tl.arange(0, _PARTS_AT_ONCE)
        at = parts + (part.to(tl.int64) * rows + tl.program_id(0)) * (DIM + 1)
        lses = tl.load(at + DIM, part < count, -float("inf"))
        outs = tl.load(at[:, None] + columns, (part < count)[:, None] & (columns < DIM), 0.0)
        new_peak = tl.maximum(peak, tl.max(lses, 0))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights, decay = tl.exp(lses - shift), tl.exp(peak - shift)
        peak = new_peak
        total = total * decay + tl.sum(weights, 0)
        acc = acc * decay + tl.sum(outs * weights[:, None], 0)
    return acc / tl.where(total == 0, 1.0, total), peak + tl.log(total)


@triton.jit(do_not_specialize=["count", "rows", "ranks"])
def for_each_rank(  # type: ignore[no-untyped-def]
    parts, message, count, rows, ranks, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    out, lse = _merged(parts, count, rows, tl.full([], -float("inf"), tl.float32), DIM, COLUMNS)
    columns = tl.arange(0, COLUMNS)
    at = message + tl.program_id(0).to(tl.int64) * (DIM + 1)
    for _ in range(ranks):
        tl.store(at + columns, out, columns < DIM)
        tl.store(at + DIM, lse)
        at += rows * (DIM + 1)


@triton.jit(do_not_specialize=["count", "rows", "tokens", "sink_stride"])
def finish(  # type: ignore[no-untyped-def]
    parts, sinks, out, lse, count, rows, tokens, sink_stride,
    HAS_SINKS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head, token, sample = row % HEADS, row // HEADS % tokens, row // HEADS // tokens
    sink = tl.full([], -float("inf"), tl.float32)
    if HAS_SINKS:
        sink = tl.load(sinks + head * sink_stride).to(tl.float32)
    row_out, row_lse = _merged(parts, count, rows, sink, DIM, COLUMNS)
    columns = tl.arange(0, COLUMNS)
    tl.store(out + row * DIM + columns, row_out, columns < DIM)
    tl.store(lse + (sample * HEADS + head) * tokens + token, row_lse)
