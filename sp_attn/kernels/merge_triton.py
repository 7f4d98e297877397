"""The merge in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.launcher import Launcher

_TILE_ELEMENTS = 4096


def merge_triton(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    batch, rows, heads, dim = out.shape
    columns = 1 << (dim - 1).bit_length()
    tile_rows = min(max(_TILE_ELEMENTS // columns, 1), 128)
    strides = (*out.stride()[:3], *part_out.stride()[:3], *lse.stride(), *part_lse.stride())
    programs = -(-rows // tile_rows) * batch * heads
    _LAUNCH(programs, (out, lse, part_out, part_lse), (*strides, batch, rows, heads, dim, tile_rows, columns))


_LSE_STRIDES = ["lse_batch", "lse_head", "lse_row", "part_lse_batch", "part_lse_head", "part_lse_row"]


@triton.jit(
    do_not_specialize=["batch", "length", "heads", *_LSE_STRIDES],
    do_not_specialize_on_alignment=["lse", "part_lse"],
)
def _merge(  # type: ignore[no-untyped-def]
    out, lse, part, part_lse,
    out_batch, out_row, out_head, part_batch, part_row, part_head,
    lse_batch, lse_head, lse_row, part_lse_batch, part_lse_head, part_lse_row,
    batch, length, heads, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    head = (program % heads).to(tl.int64)
    sample = (program // heads % batch).to(tl.int64)
    rows = (program // heads // batch).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    live_rows = rows < length
    live = live_rows[:, None] & (columns < DIM)

    out += sample * out_batch + head * out_head + rows[:, None] * out_row + columns
    part += sample * part_batch + head * part_head + rows[:, None] * part_row + columns
    lse += sample * lse_batch + head * lse_head + rows * lse_row
    part_lse += sample * part_lse_batch + head * part_lse_head + rows * part_lse_row
    old_out, new_out = tl.load(out, live).to(tl.float32), tl.load(part, live).to(tl.float32)
    old_lse, new_lse = tl.load(lse, live_rows, 0.0), tl.load(part_lse, live_rows, 0.0)

    top = tl.maximum(old_lse, new_lse)
    top = tl.where(top == float("-inf"), 0.0, top)
    old, new = tl.exp(old_lse - top), tl.exp(new_lse - top)
    total = old + new  # 1 or more, or 0 where neither side saw a key
    share = 1.0 / tl.maximum(total, 1.0)
    tl.store(out, old_out * (old * share)[:, None] + new_out * (new * share)[:, None], live)
    tl.debug_barrier()  # several warps read a row's LSE, and one overwrites it
    tl.store(lse, top + tl.log(total), live_rows)


_LAUNCH = Launcher(_merge)
