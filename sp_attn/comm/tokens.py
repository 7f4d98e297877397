"""Taking positions out of a tensor, and gathering a sharded tensor onto every rank."""

import math
from typing import Any

import torch
from torch import Tensor

from sp_attn.comm.group import Group, Transfer
from sp_attn.placement import Placement
from sp_attn.ranges import Buffer, Ranges, count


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
    runs = [run for ranges in (*placement.owned, placement.replicated) for run in ranges]
    sizes = [stop - start for start, stop in runs]
    if placement.replicated:
        arrived = torch.cat([arrived, take(rows, local.rows_of(placement.replicated), 0)])
    pieces = arrived.movedim(0, dim).split(sizes or [0], dim)
    return torch.cat([pieces[i] for i in sorted(range(len(runs)), key=runs.__getitem__)] or pieces, dim).contiguous()


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows. Its backward is the same exchange in reverse."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
        ctx.reverse = receive, send, group
        return _exchange_rows(rows, send, receive, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.reverse), None, None, None


def _exchange_rows(rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
    """Rows travel as bytes, since not every backend carries every dtype."""
    shape = (sum(receive), *rows.shape[1:])
    row_bytes = math.prod(shape[1:]) * rows.element_size()
    message = rows.new_empty(rows.numel())
    message.view(rows.shape).copy_(rows)
    sizes = ([length * row_bytes for length in lengths] for lengths in (send, receive))
    return Transfer(group, message.view(torch.uint8), *sizes).wait().view(rows.dtype).view(shape)
