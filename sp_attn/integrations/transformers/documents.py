"""Finding packed documents in whole `position_ids`, and dealing a batch's tokens to the ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn import Layout
from sp_attn.comm.group import GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.layout import placement_in


class Deal(NamedTuple):
    layout: Layout  # of each row
    is_sharded: bool
    cu_seqlens: list[int] | None = None
    joined_layout: Layout | None = None  # of the rows end to end, if their documents differ; cu_seqlens is then its


def later_starts(positions: Tensor, valid: Tensor | None, jumps_count: bool) -> Tensor:
    """Bool [batch, tokens]: where a document other than the row's first starts. Padding starts none."""
    if positions.shape[1] == 1:  # a decode step, which the search below would make wait for the device
        return torch.zeros_like(positions, dtype=torch.bool, device="cpu")
    if valid is None and jumps_count:
        return positions.diff(prepend=positions[:, :1] - 1) != 1
    valid = torch.ones_like(positions, dtype=torch.bool) if valid is None else valid
    columns = torch.arange(valid.shape[1], device=valid.device).where(valid, -1)
    previous = torch.nn.functional.pad(columns.cummax(1).values[:, :-1], (1, 0), value=-1)  # the last real token
    follows = valid & (previous >= 0)
    starts = follows & (positions == positions.where(valid, positions.max()).amin(1, keepdim=True))
    if (follows & ~starts & (positions < positions.gather(1, previous.clamp(min=0)))).any():
        raise UnsupportedError(
            "position_ids fall without returning to their row's lowest value, so it is unclear whether a document "
            "starts there. Start every packed document at the same position."
        )
    return starts


def joined_boundaries(starts: Tensor) -> list[int]:
    """Of the rows end to end."""
    starts = starts.clone()
    starts[:, 0] = True
    return [*starts.flatten().nonzero().flatten().tolist(), starts.numel()]


def deal(starts: Tensor, group: GroupRef, is_decoding: bool, fewest_tokens: int) -> Deal:
    (batch, length), ranks = starts.shape, group.resolve()
    # A sequence that would leave a rank fewer tokens than the model needs runs whole on every rank.
    is_sharded = length >= max(ranks.size * fewest_tokens, 2) and not is_decoding
    layout = (Layout.zigzag if is_sharded else Layout.replicated)(length, group.group)
    if length == 1 or not starts.any():
        return Deal(layout, is_sharded)
    if (starts != starts[:1]).any():  # attention takes one set of boundaries for all rows
        return Deal(layout, is_sharded, joined_boundaries(starts), Layout.concat(*[layout] * batch))
    cu_seqlens = joined_boundaries(starts[:1])
    balanced = Layout.balanced(cu_seqlens, group.group)
    if is_sharded and min(placement_in(balanced, ranks, "layout").local_lengths) >= fewest_tokens:
        layout = balanced
    return Deal(layout, is_sharded, cu_seqlens)
