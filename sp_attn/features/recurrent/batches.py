"""Giving a kernel many pieces in few calls, each piece as a row of a batch.

Every kernel keeps a batch's rows apart. Only some can be told where documents start, and others ignore being told.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor

from sp_attn.plan.geometry.ranges import Range, span

_MOST_PIECES = 128  # kernels put rows times heads on an axis of their grid that ends at 65,535


def of_like_length(runs: Iterable[Range]) -> list[list[Range]]:
    """Groups in which padding to the longest at most doubles a run."""
    groups: list[list[Range]] = []
    for run in sorted(runs, key=span, reverse=True):
        if not groups or 2 * span(run) < span(groups[-1][0]) or len(groups[-1]) == _MOST_PIECES:
            groups.append([])
        groups[-1].append(run)
    return groups


def of_equal_length(runs: Iterable[Range]) -> list[list[Range]]:
    """Groups that keep the order and need no padding, which would change a piece's last state."""
    groups: list[list[Range]] = []
    for run in runs:
        if not groups or span(run) != span(groups[-1][0]) or len(groups[-1]) == _MOST_PIECES:
            groups.append([])
        groups[-1].append(run)
    return groups


class Batches:
    """`groups` hold each row of a shard once. A short run is padded with its last token, which nothing earlier sees."""

    def __init__(self, groups: Sequence[Sequence[Range]], device: torch.device) -> None:
        self.counts = [len(runs) for runs in groups]
        self._lengths = [max(map(span, runs)) for runs in groups]
        self._sizes = [count * length for count, length in zip(self.counts, self._lengths, strict=True)]
        self._rows = self._slots = None  # the shard's row for each slot of the batches, and the reverse
        runs = [(0, 0), *chain.from_iterable(groups)]
        if runs[-1][1] == sum(self._sizes) and all(a[1] == b[0] for a, b in pairwise(runs)):
            return  # the batches are views of the shard

        rows, is_real = [], []
        for group, length in zip(groups, self._lengths, strict=True):
            starts, stops = torch.tensor(group, device="cpu").split(1, dim=1)
            unbounded = starts + torch.arange(length, device="cpu")
            rows.append(unbounded.minimum(stops - 1).flatten())
            is_real.append((unbounded < stops).flatten())
        all_rows, real_slots = torch.cat(rows), torch.cat(is_real).nonzero().flatten()
        self._rows = all_rows.to(device)
        self._slots = real_slots[all_rows[real_slots].argsort()].to(device)

    def cut(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each batch, its part of each [batch, tokens, ...] tensor, as [batch * pieces, length, ...]."""
        batches: list[list[Tensor]] = [[] for _ in self.counts]
        for x in tensors if batches else ():
            slots = x if self._rows is None else x.index_select(1, self._rows)
            for batch, part, length in zip(batches, slots.split(self._sizes, 1), self._lengths, strict=True):
                batch.append(part.reshape(-1, length, *x.shape[2:]))
        return batches

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        """The reverse of `cut`, for one tensor."""
        parts = [x.reshape(-1, size, *x.shape[2:]) for x, size in zip(outputs, self._sizes, strict=True)]
        slots = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return slots if self._slots is None else slots.index_select(1, self._slots)
