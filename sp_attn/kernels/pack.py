"""Copying between up to four tensors [batch, rows, heads, dim] and a flat message.

A message is token-major: [rows, batch, width], where a row's width holds the chosen heads of each tensor in turn.
So messages laid end to end are again such an array, which attention kernels read through strides.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sp_attn.plan.geometry.ranges import Range, span


class Box(NamedTuple):
    """A run of rows, with a run of heads from each tensor, and where it starts in the message."""

    rows: Range
    heads: tuple[Range, ...]
    offset: int


def row_width(heads: Sequence[Range], dims: Sequence[int]) -> int:
    return sum([span(run) * dim for run, dim in zip(heads, dims, strict=True)])


View = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset


def box_views(box: Box, dims: Sequence[int], batch: int) -> list[View]:
    """Where each tensor's [batch, rows, heads, dim] lies in a message."""
    width, offset = row_width(box.heads, dims), box.offset
    views: list[View] = []
    for heads, dim in zip(box.heads, dims, strict=True):
        views.append(((batch, span(box.rows), span(heads), dim), (width, batch * width, dim, 1), offset))
        offset += span(heads) * dim
    return views


def view_in(message: Tensor, view: View) -> Tensor:
    return message.as_strided(view[0], view[1], message.storage_offset() + view[2])


def copy_in_words(target: Tensor, source: Tensor) -> None:
    """`copy_`, which between strided tensors moves one element at a time: too slow for 16-bit ones."""
    if target.dtype == source.dtype and _has_whole_words(target) and _has_whole_words(source):
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


def _has_whole_words(x: Tensor) -> bool:
    batch, row, head, column = x.stride()
    return column == 1 and (batch | row | head | x.shape[3] | int(x.storage_offset())) * x.itemsize % 8 == 0


class Packer(Protocol):
    def pack(self, tensors: Sequence[Tensor], message: Tensor) -> None: ...

    def unpack(self, message: Tensor, tensors: Sequence[Tensor], add: Sequence[bool]) -> None:
        """Write, or where `add` says so add, the boxes into the tensors. Boxes must not overlap there."""


class PlainPacker:
    def __init__(self, boxes: Sequence[Box], dims: Sequence[int], batch: int) -> None:
        self.boxes, self.dims, self.batch = boxes, dims, batch

    def pack(self, tensors: Sequence[Tensor], message: Tensor) -> None:
        for _, in_tensor, in_message in self._pairs(tensors, message):
            in_message.copy_(in_tensor)

    def unpack(self, message: Tensor, tensors: Sequence[Tensor], add: Sequence[bool]) -> None:
        for index, in_tensor, in_message in self._pairs(tensors, message):
            (in_tensor.add_ if add[index] else in_tensor.copy_)(in_message)

    def _pairs(self, tensors: Sequence[Tensor], message: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        return [
            (index, tensors[index][:, slice(*box.rows), slice(*box.heads[index])], view_in(message, view))
            for box in self.boxes
            for index, view in enumerate(box_views(box, self.dims, self.batch))
            if span(box.heads[index])
        ]
