"""Packing or unpacking all boxes of a message in one launch."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.launcher import Launcher
from sp_attn.kernels.pack import Box, row_width
from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.ranges import NOTHING, span

_TILE_ELEMENTS = 8192
BOX_ENTRY = tl.constexpr(13)  # table words per box


def box_table(
    boxes: Sequence[Box], dims: Sequence[int], unit: int, tile_rows: int, device: torch.device
) -> tuple[Tensor, int, int]:
    """The table, the number of tiles, and the most heads in a box. The table holds each tile's box, then the boxes.

    A box has its first tile, its rows, its offset and width in `unit`s, and each tensor's first head and head count.
    """
    box_of_tile: list[int] = []
    entries: list[int] = []
    for index, box in enumerate(boxes):
        entries += (len(box_of_tile), *box.rows, box.offset // unit, row_width(box.heads, dims) // unit)
        for heads in (*box.heads, NOTHING, NOTHING, NOTHING)[:4]:
            entries += (heads[0], span(heads))
        box_of_tile += [index] * -(-span(box.rows) // tile_rows)
    slots = max(sum(map(span, box.heads)) for box in boxes)
    return upload(box_of_tile + entries, device, torch.int64), len(box_of_tile), slots


class TritonPacker:
    """One program copies a tile of rows of one head."""

    def __init__(self, boxes: Sequence[Box], dims: Sequence[int], batch: int, device: torch.device) -> None:
        columns = triton.next_power_of_2(max(dims))
        tile_rows = min(max(_TILE_ELEMENTS // columns, 1), 256)
        unit = math.gcd(*dims)  # offsets are stored in units, which tells the compiler how they are aligned
        self.table, tiles, slots = box_table(boxes, dims, unit, tile_rows, device)
        programs = tiles * batch * slots
        numbers = (tiles, batch, slots, *(*dims, 0, 0, 0)[:4], unit, tile_rows, columns)
        self._arguments = partial(_arguments, programs, numbers)
        self._unused = (self.table,) * (4 - len(dims))  # the kernel always takes four tensors
        self._pack = Launcher(_copy_boxes, partial(self._arguments, False, ()))
        self._unpack: dict[tuple[bool, ...], Launcher] = {}

    def pack(self, tensors: Sequence[Tensor], message: Tensor) -> None:
        self._pack(message, self.table, *tensors, *self._unused)

    def unpack(self, message: Tensor, tensors: Sequence[Tensor], add: Sequence[bool]) -> None:
        add = tuple(add)
        if add not in self._unpack:
            self._unpack[add] = Launcher(_copy_boxes, partial(self._arguments, True, add))
        self._unpack[add](message, self.table, *tensors, *self._unused)


def _arguments(
    programs: int, numbers: tuple[int, ...], unpack: bool, add: Sequence[bool], tensors: Sequence[Tensor]
) -> tuple[int, tuple[int, ...]]:
    strides = [stride for x in tensors[2:] for stride in (x.stride()[:3] if x.ndim == 4 else (0, 0, 0))]
    add_bits = sum(flag << index for index, flag in enumerate(add))
    return programs, (*strides, *numbers, unpack, add_bits)


@triton.jit
def _copy_tile(  # type: ignore[no-untyped-def]
    in_message,
    in_tensor,
    live_rows,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNPACK: tl.constexpr,
    ADD: tl.constexpr,
):
    columns = tl.arange(0, COLUMNS)[None, :]
    live = live_rows[:, None] & (columns < DIM)
    in_message, in_tensor = in_message[:, None] + columns, in_tensor[:, None] + columns
    if UNPACK:
        values = tl.load(in_message, live).to(in_tensor.dtype.element_ty)
        if ADD:
            values += tl.load(in_tensor, live)
        tl.store(in_tensor, values, live)
    else:
        tl.store(in_message, tl.load(in_tensor, live), live)


@triton.jit(do_not_specialize=["tiles", "batch", "slots"])
def _copy_boxes(  # type: ignore[no-untyped-def]
    message, table, a, b, c, d,
    a_batch, a_row, a_head, b_batch, b_row, b_head, c_batch, c_row, c_head, d_batch, d_row, d_head,
    tiles, batch, slots,
    A_DIM: tl.constexpr, B_DIM: tl.constexpr, C_DIM: tl.constexpr, D_DIM: tl.constexpr, UNIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNPACK: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    slot = program % slots  # counts through the box's heads of a, then of b, and so on
    sample = (program // slots % batch).to(tl.int64)
    tile = program // slots // batch
    entry = table + tiles + tl.load(table + tile) * BOX_ENTRY
    in_box = (tile - tl.load(entry)) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(entry + 1) + in_box
    live = rows < tl.load(entry + 2)
    message += (tl.load(entry + 3) + (in_box * batch + sample) * tl.load(entry + 4)) * UNIT
    a_heads, b_heads, c_heads = tl.load(entry + 6), tl.load(entry + 8), tl.load(entry + 10)
    if slot < a_heads:
        in_a = a + sample * a_batch + rows * a_row + (tl.load(entry + 5) + slot) * a_head
        _copy_tile(message + slot * A_DIM, in_a, live, A_DIM, COLUMNS, UNPACK, ADD & 1)
    if B_DIM > 0:
        head = slot - a_heads
        message += a_heads * A_DIM
        if (head >= 0) & (head < b_heads):
            in_b = b + sample * b_batch + rows * b_row + (tl.load(entry + 7) + head) * b_head
            _copy_tile(message + head * B_DIM, in_b, live, B_DIM, COLUMNS, UNPACK, ADD & 2)
    if C_DIM > 0:
        head = slot - a_heads - b_heads
        message += b_heads * B_DIM
        if (head >= 0) & (head < c_heads):
            in_c = c + sample * c_batch + rows * c_row + (tl.load(entry + 9) + head) * c_head
            _copy_tile(message + head * C_DIM, in_c, live, C_DIM, COLUMNS, UNPACK, ADD & 4)
    if D_DIM > 0:
        head = slot - a_heads - b_heads - c_heads
        message += c_heads * C_DIM
        if (head >= 0) & (head < tl.load(entry + 12)):
            in_d = d + sample * d_batch + rows * d_row + (tl.load(entry + 11) + head) * d_head
            _copy_tile(message + head * D_DIM, in_d, live, D_DIM, COLUMNS, UNPACK, ADD & 8)
