"""Taking positions out of a tensor, and moving a sharded tensor's tokens between ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.comm.transfer import all_to_all
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Ranges, RowIndex, count, intersect, span


def take(x: Tensor, ranges: Ranges, dim: int) -> Tensor:
    """A new tensor of the given indices along `dim`."""
    edges = [edge for run in ranges or ((0, 0),) for edge in run]
    starts = [0, *edges]
    stops = [*edges, x.shape[dim]]
    sizes = [stop - start for start, stop in zip(starts, stops, strict=True)]
    # One split, so that the backward fills one tensor. Its pieces are a gap, a range, a gap, and so on.
    pieces = x.split(sizes, dim)
    return torch.cat(pieces[1::2], dim)


def gather(x: Tensor, placement: Placement, group: Group, dim: int) -> Tensor:
    """All tokens in global order. Replicated ones come from this rank's own copy."""
    local = RowIndex(placement.held(group.rank))
    rows = x.movedim(dim, 0)
    owned = take(rows, local.rows_of(placement.owned[group.rank]), 0)
    received = owned
    if group.size > 1 and placement.is_sharded:
        copy_per_rank = owned.expand(group.size, *owned.shape).flatten(0, 1)
        send_rows = [len(owned)] * group.size
        receive_rows = [count(ranges) for ranges in placement.owned]
        received = RowExchange.apply(copy_per_rank, send_rows, receive_rows, group)
    replicated = take(rows, local.rows_of(placement.replicated), 0)
    return in_order(received, placement.owned, replicated, placement.replicated, dim)


def move(x: Tensor, source: Placement, target: Placement, group: Group) -> Tensor:
    """This rank's tokens (dimension 1) under `target`, which replicates none, from every rank's under `source`."""
    if source == target:
        return x
    wanted = target.owned[group.rank]
    if not source.is_sharded:  # every rank has all tokens
        if len(wanted) != 1:
            return take(x, wanted, 1)
        start, stop = wanted[0]
        return x.narrow(1, start, stop - start)

    local = RowIndex(source.held(group.rank))
    rows = x.transpose(0, 1)
    rows_to_each = [local.rows_of(intersect(source.owned[group.rank], ranges)) for ranges in target.owned]
    positions_from_each = [intersect(ranges, wanted) for ranges in source.owned]
    message = torch.cat([take(rows, ranges, 0) for ranges in rows_to_each])
    send_rows = [count(ranges) for ranges in rows_to_each]
    receive_rows = [count(ranges) for ranges in positions_from_each]
    received = exchange_rows(message, send_rows, receive_rows, group)

    replicated_positions = intersect(source.replicated, wanted)
    replicated = take(rows, local.rows_of(replicated_positions), 0)
    return in_order(received, positions_from_each, replicated, replicated_positions, 1)


def exchange_rows(rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
    """An all-to-all along dimension 0. `send` and `receive` count the rows for and from each rank."""
    row_shape = rows.shape[1:]
    row_bytes = math.prod(row_shape) * rows.element_size()
    message = rows.new_empty(rows.numel())
    message.view(rows.shape).copy_(rows)
    # Rows travel as bytes, since not every backend carries every dtype.
    send_bytes = [length * row_bytes for length in send]
    receive_bytes = [length * row_bytes for length in receive]
    received = all_to_all(group, message.view(torch.uint8), send_bytes, receive_bytes)
    return received.view(rows.dtype).view(sum(receive), *row_shape)


def in_order(
    received: Tensor, positions_from_each: Sequence[Ranges], replicated: Tensor, replicated_positions: Ranges, dim: int
) -> Tensor:
    """Join rows that lie sender by sender with those that did not travel, sorted by position along `dim`."""
    runs = [run for ranges in (*positions_from_each, replicated_positions) for run in ranges]
    rows = torch.cat([received, replicated]) if replicated_positions else received
    tokens = rows.movedim(0, dim)
    if not runs:
        return tokens.clone(memory_format=torch.contiguous_format)
    pieces = tokens.split([span(run) for run in runs], dim)
    order = sorted(range(len(runs)), key=lambda index: runs[index])
    return torch.cat([pieces[index] for index in order], dim).contiguous()


class RowExchange(torch.autograd.Function):
    """`exchange_rows` with a backward, which is the same exchange in reverse."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
        ctx.send = send
        ctx.receive = receive
        ctx.group = group
        return exchange_rows(rows, send, receive, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return RowExchange.apply(gradient, ctx.receive, ctx.send, ctx.group), None, None, None
