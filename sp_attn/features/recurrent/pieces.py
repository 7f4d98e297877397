"""Cutting a sharded sequence into pieces: runs of tokens that lie on one rank and in one document."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch

from sp_attn.comm.group import Group
from sp_attn.plan.geometry.placement import Placement, placed
from sp_attn.plan.geometry.ranges import Range, span

Table = TypeVar("Table")


class Piece(NamedTuple):
    positions: Range
    rows: Range  # in its rank's shard
    document: Range

    @property
    def starts_document(self) -> bool:
        return self.positions[0] == self.document[0]


class SplitSequence:
    """The geometry of one forward, which all of its layers share."""

    def __init__(
        self, placement: Placement, group: Group, device: torch.device, cu_seqlens: Sequence[int] | None = None
    ) -> None:
        self.placement = placement
        self.group = group
        self.device = device
        self.documents = [run for run in pairwise(cu_seqlens or (0, placement.length)) if span(run)]
        self._tables: dict[Hashable, Any] = {}

    @property
    def is_whole_here(self) -> bool:
        """Whether every rank holds all tokens."""
        return self.group.size == 1 or not self.placement.is_sharded

    def table(self, make: Callable[..., Table], *arguments: Hashable) -> Table:
        """`make(self, *arguments)`, computed for the first layer that asks."""
        key = make, arguments
        if key not in self._tables:
            self._tables[key] = make(self, *arguments)
        return self._tables[key]

    def pieces_of(self, rank: int) -> Iterator[Piece]:
        row = 0
        for start, stop in self.placement.held(rank):
            index = bisect_right(self.documents, start, key=lambda document: document[1])
            while start < stop:
                end = min(stop, self.documents[index][1])
                yield Piece((start, end), (row, row + end - start), self.documents[index])
                row, start, index = row + end - start, end, index + 1

    def is_chained(self, piece: Piece) -> bool:
        """Whether a state may enter or leave it. A lone document's may come from a cache, and go to one."""
        return piece.positions != piece.document or len(self.documents) == 1

    @cached_property
    def chain(self) -> "Chain":
        owners = {piece: rank for rank in range(self.group.size) for piece in self.pieces_of(rank)}
        pieces = sorted(filter(self.is_chained, owners))
        held: list[list[Range]] = [[] for _ in range(self.group.size)]
        for index, piece in enumerate(pieces):
            held[owners[piece]].append((index, index + 1))
        return Chain(pieces, placed(held))


class Chain(NamedTuple):
    """All ranks' chained pieces in order, as a short sequence of its own with a token for each."""

    pieces: list[Piece]
    placement: Placement
