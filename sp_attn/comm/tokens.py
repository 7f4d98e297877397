"""Taking positions out of a tensor, and moving a sharded tensor's tokens between ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.comm.transfer import Transfer
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Buffer, Ranges, count, intersect


def take(x: Tensor, ranges: Ranges, dim: int) -> Tensor:
    """A new tensor of the given indices along `dim`."""
    edges = [edge for run in ranges or ((0, 0),) for edge in run]
    sizes = [stop - start for start, stop in zip([0, *edges], [*edges, x.shape[dim]], strict=True)]
    return torch.cat(x.split(sizes, dim)[1::2], dim)  # one split, so that its backward fills one tensor


def gather(x: Tensor, placement: Placement, group: Group, dim: int) -> Tensor:
    """All tokens in global order. Replicated ones come from this rank's own copy."""
    local = Buffer(placement.held(group.rank))
    rows = x.movedim(dim, 0)
    arrived = take(rows, local.rows_of(placement.owned[group.rank]), 0)
    if group.size > 1 and placement.is_sharded:
        copies, lengths = arrived.expand(group.size, *arrived.shape).flatten(0, 1), list(map(count, placement.owned))
        arrived = _Exchange.apply(copies, [len(arrived)] * group.size, lengths, group)
    return _in_order(
        arrived, placement.owned, take(rows, local.rows_of(placement.replicated), 0), placement.replicated, dim
    )


def move(x: Tensor, source: Placement, target: Placement, group: Group) -> Tensor:
    """This rank's tokens (dimension 1) under `target`, which replicates none, from every rank's under `source`."""
    if source == target:
        return x
    local, wanted = Buffer(source.held(group.rank)), target.owned[group.rank]
    shared = intersect(source.replicated, wanted)
    if not source.is_sharded:
        return x.narrow(1, wanted[0][0], count(wanted)) if len(wanted) == 1 else take(x, wanted, 1)
    rows = x.transpose(0, 1)
    leaving = [local.rows_of(intersect(source.owned[group.rank], ranges)) for ranges in target.owned]
    arriving = [intersect(ranges, wanted) for ranges in source.owned]
    message = torch.cat([take(rows, ranges, 0) for ranges in leaving])
    arrived = exchange_rows(message, list(map(count, leaving)), list(map(count, arriving)), group)
    return _in_order(arrived, arriving, take(rows, local.rows_of(shared), 0), shared, 1)


def _in_order(arrived: Tensor, senders: Sequence[Ranges], own: Tensor, own_positions: Ranges, dim: int) -> Tensor:
    """Rows that lie sender by sender, and those that did not travel, sorted by position along `dim`."""
    runs = [run for ranges in (*senders, own_positions) for run in ranges]
    rows = torch.cat([arrived, own]) if own_positions else arrived
    pieces = rows.movedim(0, dim).split([stop - start for start, stop in runs] or [0], dim)
    return torch.cat([pieces[i] for i in sorted(range(len(runs)), key=runs.__getitem__)] or pieces, dim).contiguous()


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows. Its backward is the same exchange in reverse."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
        ctx.reverse = receive, send, group
        return exchange_rows(rows, send, receive, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.reverse), None, None, None


def exchange_rows(rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
    """Rows travel as bytes, since not every backend carries every dtype."""
    shape = (sum(receive), *rows.shape[1:])
    row_bytes = math.prod(shape[1:]) * rows.element_size()
    message = rows.new_empty(rows.numel())
    message.view(rows.shape).copy_(rows)
    sizes = ([length * row_bytes for length in lengths] for lengths in (send, receive))
    return Transfer(group, message.view(torch.uint8), *sizes).wait().view(rows.dtype).view(shape)
