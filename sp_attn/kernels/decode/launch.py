"""A decode step in four launches of Triton kernels, or three on one rank."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sp_attn.kernels.attention.scores import LARGE_SOFTCAP, logit_factors
from sp_attn.kernels.decode import merges, split_kv
from sp_attn.kernels.decode.interface import CacheBuffers, StepShape
from sp_attn.kernels.launcher import Launcher
from sp_attn.support.devices import quick_allocator

_TILE_BYTES = 2**14  # of K, and of V. With three stages of both, two programs fit in a Hopper SM's shared memory
_PROGRAMS_PER_SM = 2
_MOST_SPLITS = 64
_INTERPRETER_SMS = 8  # enough that keys are split there too

Arguments = tuple[int, tuple[Any, ...]]  # the number of programs, and all that follows the tensors


class TritonStep:
    """`StepKernels` for a GPU, or for Triton's interpreter."""

    def __init__(self, shape: StepShape) -> None:
        self._shape = shape
        self._columns, self._value_columns = (
            max(next_power_of_2(dim), 16) for dim in (shape.head_dim, shape.value_dim)
        )
        row_bytes = max(self._columns, self._value_columns) * shape.dtype.itemsize
        self._tile_keys = min(_TILE_BYTES // row_bytes, 128)
        rows = shape.tokens * shape.heads // shape.kv_heads
        self._tile_rows = min(max(next_power_of_2(rows), 16), self._tile_keys, 64)
        self._programs_per_split = shape.batch * shape.kv_heads * cdiv(rows, self._tile_rows)
        to_fill_the_gpu = _PROGRAMS_PER_SM * _count_sms(shape.device) // self._programs_per_split
        self._splits = max(min(to_fill_the_gpu, cdiv(shape.slots.total, self._tile_keys), _MOST_SPLITS), 1)

        part = shape.batch, shape.tokens, shape.heads, shape.value_dim + 1
        self._new_parts = quick_allocator((self._splits, *part), torch.float32, shape.device)
        self._new_message = quick_allocator((shape.slots.size, *part), torch.float32, shape.device)
        self._new_out = quick_allocator((*part[:3], shape.value_dim), shape.dtype, shape.device)
        self._new_lse = quick_allocator((shape.batch, shape.heads, shape.tokens), torch.float32, shape.device)

        either = False, True
        self._append = {has: Launcher(split_kv.append, partial(self._append_arguments, has)) for has in either}
        self._attend = Launcher(split_kv.attend, self._attend_arguments)
        self._for_each_rank = Launcher(merges.for_each_rank, self._message_arguments)
        self._finish = {has: Launcher(merges.finish, partial(self._finish_arguments, has)) for has in either}

    def append(self, cache: CacheBuffers, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
        # A launcher takes tensors only, so an absent one has a stand-in that is never read.
        self._append[key_mask is not None](*cache, k, v, cache.key_mask if key_mask is None else key_mask)

    def attend(self, cache: CacheBuffers, q: Tensor, used_slots: int) -> Tensor:
        parts = self._new_parts()
        self._attend(*cache, q, parts)
        return parts

    def for_each_rank(self, parts: Tensor) -> Tensor:
        message = self._new_message()
        self._for_each_rank(parts, message)
        return message

    def finish(self, parts: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = self._new_out(), self._new_lse()
        self._finish[sinks is not None](parts, lse if sinks is None else sinks, out, lse)
        return out, lse

    def _cache_numbers(self) -> tuple[int, ...]:
        shape = self._shape
        _, keep_last, keep_first = shape.retention.as_numbers()
        return shape.tokens, shape.left, keep_last, keep_first, *shape.slots

    def _append_arguments(self, has_mask: bool, tensors: Sequence[Tensor]) -> Arguments:
        shape, (k, v, mask) = self._shape, tensors[-3:]
        strides = *k.stride()[:3], *v.stride()[:3], *mask.stride()[:2]
        constants = has_mask, shape.kv_heads, shape.head_dim, shape.value_dim, max(self._columns, self._value_columns)
        programs = shape.batch * shape.tokens * shape.kv_heads
        return programs, (*strides, *self._cache_numbers(), shape.retention.capacity, *constants)

    def _attend_arguments(self, tensors: Sequence[Tensor]) -> Arguments:
        shape, q = self._shape, tensors[-2]
        needs_exact_tanh = shape.dtype == torch.float32 or shape.softcap >= LARGE_SOFTCAP
        return self._programs_per_split * self._splits, (
            *q.stride()[:3],
            *logit_factors(shape.scale, shape.softcap),
            *(*self._cache_numbers(), shape.right, shape.batch, self._splits),
            *(shape.heads, shape.kv_heads, shape.head_dim, shape.value_dim),
            *(self._columns, self._value_columns, self._tile_rows, self._tile_keys),
            *(shape.retention.keep_last is not None, shape.softcap > 0, needs_exact_tanh),
        )

    def _message_arguments(self, tensors: Sequence[Tensor]) -> Arguments:
        shape = self._shape
        rows = shape.batch * shape.tokens * shape.heads
        return rows, (self._splits, rows, shape.slots.size, shape.value_dim, self._value_columns)

    def _finish_arguments(self, has_sinks: bool, tensors: Sequence[Tensor]) -> Arguments:
        shape, (parts, sinks, _, _) = self._shape, tensors
        rows = shape.batch * shape.tokens * shape.heads
        constants = has_sinks, shape.heads, shape.value_dim, self._value_columns
        return rows, (len(parts), rows, shape.tokens, sinks.stride(0), *constants)


def _count_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _INTERPRETER_SMS
