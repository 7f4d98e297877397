"""Trading a rank's tokens of all heads for all tokens of its heads, and back. Both ways are differentiable.

Tensors are [batch, tokens, heads, ...], and `heads` counts each rank's, in order.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.comm.tokens import RowExchange, in_order, take
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import RowIndex, count, span, split_evenly


def even_shares(heads: int, group: Group) -> list[int]:
    """The first ranks get one more, and the last may get none."""
    return [span(share) for share in split_evenly(heads, group.size)]


def to_heads(x: Tensor, placement: Placement, heads: Sequence[int], group: Group) -> Tensor:
    """Replicated tokens come from this rank's own copy."""
    local = RowIndex(placement.held(group.rank))
    rows = x.transpose(0, 1)
    owned = take(rows, local.rows_of(placement.owned[group.rank]), 0) if placement.replicated else rows
    replicated = take(rows, local.rows_of(placement.replicated), 0) if placement.replicated else rows[:0]
    parts = owned.split(list(heads), 2)
    row_shape = parts[group.rank].shape[1:]
    lengths = [count(ranges) for ranges in placement.owned]
    received = _exchange(parts, [length * math.prod(row_shape) for length in lengths], group)
    own_replicated = replicated.narrow(2, sum(heads[: group.rank]), heads[group.rank])
    return in_order(received.view(sum(lengths), *row_shape), placement.owned, own_replicated, placement.replicated, 1)


def to_tokens(x: Tensor, placement: Placement, heads: Sequence[int], group: Group) -> Tensor:
    """Replicated tokens go to every rank."""
    runs = sorted(run for ranges in (*placement.owned, placement.replicated) for run in ranges)
    rows = x.transpose(0, 1)
    # One split, so that the backward fills one tensor.
    pieces = dict(zip(runs, rows.split([span(run) for run in runs]), strict=True)) if runs else {}
    parts = [
        torch.cat([pieces[run] for run in sorted(owned + placement.replicated)] or [rows[:0]])
        for owned in placement.owned
    ]
    shapes = [(placement.local_lengths[group.rank], len(x), share, *x.shape[3:]) for share in heads]
    sizes = [math.prod(shape) for shape in shapes]
    received = _exchange(parts, sizes, group).split(sizes)
    from_each = [part.view(shape).transpose(0, 1) for part, shape in zip(received, shapes, strict=True)]
    return torch.cat(from_each, 2).contiguous()


def _exchange(parts: Sequence[Tensor], receive: list[int], group: Group) -> Tensor:
    """A part for each rank. Returns what arrived, flat."""
    message = torch.cat([part.flatten() for part in parts])
    if group.size == 1:
        return message
    return RowExchange.apply(message, [part.numel() for part in parts], receive, group)
