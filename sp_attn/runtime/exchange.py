"""A route, bound to a batch size, head dims and a device: packing, sending and unpacking, in both directions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.comm.transfer import Transfer
from sp_attn.kernels.pack import Box, Packer, box_views, copy_in_words, make_packer, row_width, view_in
from sp_attn.plan.geometry.ranges import Range, count, span, union
from sp_attn.plan.model import Piece, Route
from sp_attn.support.dtypes import accumulation_dtype


class _End:
    """One end of a route: some tensors' pieces, and their places in a message."""

    def __init__(
        self, pieces: Sequence[Piece], dims: Sequence[int], batch: int, size: int, device: torch.device
    ) -> None:
        self.pieces, self.dims, self.batch, self.device = pieces, dims, batch, device
        self.sizes = [0] * size
        for piece in pieces:
            self.sizes[piece.peer] = count(piece.rows) * batch * row_width(piece.heads, dims)
        self.total = sum(self.sizes)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        message = tensors[0].new_empty(self.total)
        self._packer.pack(tensors, message)
        return message

    def unpack(self, message: Tensor, tensors: Sequence[Tensor], add: Sequence[bool]) -> None:
        for packer in self._layers if self.overlaps else (self._packer,):
            packer.unpack(message, tensors, add)

    @cached_property
    def overlaps(self) -> bool:
        """Whether two pieces share an element. Their runs of heads are either equal or disjoint."""
        rows: dict[tuple[int, Range], list[Range]] = defaultdict(list)
        for piece in self.pieces:
            for cell in _cells(piece):
                rows[cell] += piece.rows
        return any(count(runs) > count(union(runs)) for runs in rows.values())

    @cached_property
    def _boxes(self) -> list[list[Box]]:
        boxes, offset = [], 0
        for piece in self.pieces:
            stride = self.batch * row_width(piece.heads, self.dims)
            boxes.append(run_boxes := list[Box]())
            for run in piece.rows:
                run_boxes.append(Box(run, piece.heads, offset))
                offset += span(run) * stride
        return boxes

    @cached_property
    def _packer(self) -> Packer:
        return make_packer([box for boxes in self._boxes for box in boxes], self.dims, self.batch, self.device)

    @cached_property
    def _layers(self) -> list[Packer]:
        """Pieces of the same heads go in successive launches, so that sums have no race and a fixed order."""
        layers: dict[int, list[Box]] = defaultdict(list)
        depth = Counter[tuple[int, Range]]()
        for piece, boxes in zip(self.pieces, self._boxes, strict=True):
            layer = max(depth[cell] for cell in _cells(piece))
            layers[layer] += boxes
            for cell in _cells(piece):
                depth[cell] = layer + 1
        return [make_packer(boxes, self.dims, self.batch, self.device) for boxes in layers.values()]


def _cells(piece: Piece) -> list[tuple[int, Range]]:
    return [(tensor, heads) for tensor, heads in enumerate(piece.heads) if span(heads)]


def _lie_in_order(pieces: Sequence[Piece], rows: int) -> bool:
    row = 0
    for piece in pieces:
        for start, stop in piece.rows:
            if start != row:
                return False
            row = stop
    return row == rows


class Carrier(Protocol):
    """Takes tensors along a route to a parcel (pack, send, receive), and tensors like the parcel back."""

    def pack(self, tensors: Sequence[Tensor]) -> Any: ...

    def send(self, group: Group, message: Any) -> Any: ...

    def receive(self, transfer: Any) -> list[Tensor]: ...

    def send_back(self, group: Group, tensors: Sequence[Tensor]) -> Any: ...

    def receive_back(self, transfer: Any, tensors: Sequence[Tensor], add: Sequence[bool]) -> None: ...

    def traffic(self, rank: int) -> tuple[int, int]:
        """Elements sent to, and received from, other ranks."""


class Slices:
    """The carrier of a route that stays on this rank and takes one run of rows: views, in place of a message."""

    def __init__(self, piece: Piece) -> None:
        self._indices = [(slice(None), slice(*piece.rows[0]), slice(*heads)) for heads in piece.heads]

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[index] for tensor, index in zip(tensors, self._indices, strict=True)]

    def send(self, group: Group, message: Sequence[Tensor]) -> Sequence[Tensor]:
        return message

    def send_back(self, group: Group, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors

    def receive(self, transfer: list[Tensor]) -> list[Tensor]:
        return transfer

    def receive_back(self, transfer: Sequence[Tensor], tensors: Sequence[Tensor], add: Sequence[bool]) -> None:
        for target, part, adds in zip(self.pack(tensors), transfer, add, strict=True):
            if target.shape[2]:
                (Tensor.add_ if adds else copy_in_words)(target, part)

    def traffic(self, rank: int) -> tuple[int, int]:
        return 0, 0


class Exchange:
    """The carrier of any route."""

    def __init__(self, route: Route, dims: Sequence[int], batch: int, size: int, device: torch.device) -> None:
        self.route = route
        self.local = _End(route.sends, dims, batch, size, device)
        self.parcel = _End(route.receives, dims, batch, size, device)
        self._views = box_views(Box((0, route.rows), tuple((0, heads) for heads in route.heads), 0), dims, batch)
        self._in_order = _lie_in_order(route.receives, route.rows)  # the messages, end to end, are the parcel
        self._carries_first_only = route.heads[0] > 0 and not any(route.heads[1:])

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.local.pack(tensors)

    def send(self, group: Group, message: Tensor) -> Transfer:
        return Transfer(group if self.route.collective else None, message, self.local.sizes, self.parcel.sizes)

    def receive(self, transfer: Transfer) -> list[Tensor]:
        message = transfer.wait()
        if self._in_order:
            return [view_in(message, view) for view in self._views]
        shapes = [shape for shape, _, _ in self._views]
        if self.parcel.overlaps:
            tensors = [message.new_zeros(shape, dtype=accumulation_dtype(message.dtype)) for shape in shapes]
        else:
            tensors = [message.new_empty(shape) for shape in shapes]
        self.parcel.unpack(message, tensors, [self.parcel.overlaps] * len(tensors))
        return [tensor.to(message.dtype) for tensor in tensors] if self.parcel.overlaps else tensors

    def send_back(self, group: Group, tensors: Sequence[Tensor]) -> Transfer:
        if self._in_order and self._carries_first_only and (by_token := tensors[0].transpose(0, 1)).is_contiguous():
            message = by_token.view(-1)
        else:
            message = self.parcel.pack(tensors)
        return Transfer(group if self.route.collective else None, message, self.parcel.sizes, self.local.sizes)

    def receive_back(self, transfer: Transfer, tensors: Sequence[Tensor], add: Sequence[bool]) -> None:
        self.local.unpack(transfer.wait(), tensors, add)

    def traffic(self, rank: int) -> tuple[int, int]:
        return self.local.total - self.local.sizes[rank], self.parcel.total - self.parcel.sizes[rank]
