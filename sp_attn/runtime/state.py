"""What a backward needs of its forward, as one flat tensor, which is how it can pass through a compiled graph."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn.plan.geometry.ranges import count, span
from sp_attn.runtime.program import Program
from sp_attn.runtime.ring import Attended
from sp_attn.support.dtypes import accumulation_dtype

_ALIGNMENT = 128  # bytes


class _Slot(NamedTuple):
    start: int  # in bytes
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def of(self, state: Tensor) -> Tensor:
        return state[self.start : self.stop].view(self.dtype).view(self.shape)


def pack(program: Program, kept: list[Attended], key_mask: Tensor | None) -> Tensor:
    size, mask_slot, waves = _slots(program, None if key_mask is None else tuple(key_mask.shape))
    state = torch.empty(size, dtype=torch.uint8, device=program.params.device)
    contents: dict[_Slot, Any] = {} if mask_slot is None or key_mask is None else {mask_slot: key_mask}
    for slots, attended in zip(waves, kept, strict=True):
        contents.update(zip(slots, attended, strict=False))
    for slot, tensor in contents.items():
        if slot.stop > slot.start:
            slot.of(state).copy_(tensor)
    return state


def unpack(program: Program, state: Tensor, mask_shape: tuple[int, ...] | None) -> tuple[list[Attended], Tensor | None]:
    """Views of `state`."""
    size, mask_slot, waves = _slots(program, mask_shape)
    if size != len(state):
        raise RuntimeError("this backward's plan is not its forward's; cu_seqlens must not change between the two")
    return [Attended(*(slot.of(state) for slot in slots)) for slots in waves], mask_slot and mask_slot.of(state)


def _slots(program: Program, mask_shape: tuple[int, ...] | None) -> tuple[int, _Slot | None, list[tuple[_Slot, ...]]]:
    """The state's size, the key mask's place, and the places of each wave's `Attended`."""
    params, size = program.params, 0

    def place(*shape: int, dtype: torch.dtype = params.dtype) -> _Slot:
        nonlocal size
        slot = _Slot(size, size + math.prod(shape) * dtype.itemsize, shape, dtype)
        size = slot.stop + -slot.stop % _ALIGNMENT
        return slot

    mask_slot = None if mask_shape is None else place(*mask_shape, dtype=torch.bool)
    dims, waves, kv = (params.head_dim, params.value_dim), [], {}
    for wave in program.plan.waves:
        rows, heads, keys = count(wave.queries), span(wave.heads), wave.stages[0].keys
        if (wave.kv_heads, keys) not in kv:  # waves that share K/V keep them once
            kv[wave.kv_heads, keys] = [place(params.batch, count(keys), span(wave.kv_heads), dim) for dim in dims]
        q, out = (place(params.batch, rows, heads, dim) for dim in dims)
        lse = place(params.batch, heads, rows, dtype=accumulation_dtype(params.dtype))
        gate = [place(*q.shape)] if program.is_gated else []
        waves.append((q, *kv[wave.kv_heads, keys], out, lse, *gate))
    return size, mask_slot, waves
