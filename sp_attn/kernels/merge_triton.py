"""The merge in one pass over memory."""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.launcher import Launcher
from sp_attn.kernels.merge import Partial

_TILE_ELEMENTS = 4096


class TritonMerger:
    """A `Merger` for one shape and number of parts."""

    def __init__(self) -> None:
        self._launch: Launcher | None = None

    def __call__(self, parts: Sequence[Partial], into: Tensor) -> None:
        if self._launch is None:
            self._launch = Launcher(_merge, partial(_arguments, has_third=len(parts) > 2))
        a, b, c = parts[0], parts[1], parts[-1]
        self._launch(into, a.out, b.out, c.out, a.lse, b.lse, c.lse)


def _arguments(tensors: Sequence[Tensor], has_third: bool) -> tuple[int, tuple[int, ...]]:
    batch, rows, heads, dim = tensors[0].shape
    columns = 1 << (dim - 1).bit_length()
    tile_rows = min(max(_TILE_ELEMENTS // columns, 1), 128)
    strides = [stride for tensor in tensors for stride in tensor.stride()[:3]]
    programs = -(-rows // tile_rows) * batch * heads
    return programs, (*strides, batch, rows, heads, has_third, dim, tile_rows, columns)


_LSES = ["a_lse", "b_lse", "c_lse"]
_LSE_STRIDES = [f"{lse}_{axis}" for lse in _LSES for axis in ("batch", "head", "row")]


@triton.jit(do_not_specialize=["batch", "length", "heads", *_LSE_STRIDES], do_not_specialize_on_alignment=_LSES)
def _merge(  # type: ignore[no-untyped-def]
    into, a, b, c, a_lse, b_lse, c_lse,
    into_batch, into_row, into_head, a_batch, a_row, a_head, b_batch, b_row, b_head, c_batch, c_row, c_head,
    a_lse_batch, a_lse_head, a_lse_row, b_lse_batch, b_lse_head, b_lse_row, c_lse_batch, c_lse_head, c_lse_row,
    batch, length, heads, HAS_C: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    head = (program % heads).to(tl.int64)
    sample = (program // heads % batch).to(tl.int64)
    rows = (program // heads // batch).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    live_rows = rows < length
    live = live_rows[:, None] & (columns < DIM)

    a_lse += sample * a_lse_batch + head * a_lse_head + rows * a_lse_row
    a_out = tl.load(a + sample * a_batch + head * a_head + rows[:, None] * a_row + columns, live)
    b_out = tl.load(b + sample * b_batch + head * b_head + rows[:, None] * b_row + columns, live)
    a_log = tl.load(a_lse, live_rows, 0.0)
    b_log = tl.load(b_lse + sample * b_lse_batch + head * b_lse_head + rows * b_lse_row, live_rows, 0.0)
    top = tl.maximum(a_log, b_log)
    if HAS_C:
        c_out = tl.load(c + sample * c_batch + head * c_head + rows[:, None] * c_row + columns, live)
        c_log = tl.load(c_lse + sample * c_lse_batch + head * c_lse_head + rows * c_lse_row, live_rows, 0.0)
        top = tl.maximum(top, c_log)

    top = tl.where(top == float("-inf"), 0.0, top)
    a_weight, b_weight = tl.exp(a_log - top), tl.exp(b_log - top)
    total = a_weight + b_weight  # 1 or more in the end, or 0 where no part saw a key
    merged = a_out.to(tl.float32) * a_weight[:, None] + b_out.to(tl.float32) * b_weight[:, None]
    if HAS_C:
        c_weight = tl.exp(c_log - top)
        total += c_weight
        merged += c_out.to(tl.float32) * c_weight[:, None]
    merged *= (1.0 / tl.maximum(total, 1.0))[:, None]
    tl.debug_barrier()  # what one warp overwrites, another may have had to read
    tl.store(into + sample * into_batch + head * into_head + rows[:, None] * into_row + columns, merged, live)
    tl.store(a_lse, top + tl.log(total), live_rows)
