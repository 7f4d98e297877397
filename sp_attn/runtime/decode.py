"""Attention that leaves K/V where they are: every rank takes all queries to its own keys, and the parts are merged."""

import torch
from torch import Tensor

from sp_attn.comm import tokens
from sp_attn.kernels.merge import merge_weights
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import count
from sp_attn.runtime import autograd
from sp_attn.runtime.program import Program
from sp_attn.runtime.ring import Shared


def forward(
    program: Program, shared: Shared, queries: Placement, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """This rank's rows of the output and the LSE. `shared.key_mask` is of this rank's keys.

    All holders of a row merge the same parts in the same order, so they get the same bits.
    """
    group, sinks = shared.group, shared.sinks
    rows = q.shape[1]
    if queries.is_sharded:
        q = tokens.gather(q, queries, group, 1)
    out, lse = autograd.forward(program, shared._replace(sinks=None), (q, k, v), True, None)
    assert lse is not None
    part = torch.cat([out.transpose(0, 1), lse.permute(2, 0, 1).unsqueeze(3)], 3)  # [rows, batch, heads, dim + 1]
    held = [queries.held(peer) for peer in range(group.size)]
    message = torch.cat([tokens.take(part, ranges, 0) if queries.is_sharded else part for ranges in held])
    parts = tokens.exchange_rows(message, list(map(count, held)), [rows] * group.size, group)
    outs, lses = parts.unflatten(0, (group.size, rows)).split((out.shape[3], 1), 4)
    if sinks is not None:  # one more key, whose value is zero
        lses = torch.cat([lses, sinks.to(lses.dtype).unsqueeze(1).expand(1, *lses.shape[1:])])
    weights, lse = merge_weights(lses)
    merged = (outs * weights[: group.size]).sum(0).transpose(0, 1)
    return merged.to(out.dtype).contiguous(), lse.squeeze(3).permute(1, 2, 0).contiguous()
