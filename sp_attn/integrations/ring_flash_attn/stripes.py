"""Striped shards. A layout of single tokens would cut attention into tiny blocks, so they are dealt anew as zigzag."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.attention import SPAttention
from sp_attn.comm.group import Group, GroupRef
from sp_attn.comm.tokens import RowExchange
from sp_attn.integrations.step_check import StepCheck
from sp_attn.layout import Layout
from sp_attn.plan.geometry import placement


class Stripes(NamedTuple):
    """Tokens are dealt in turn to `number` stripes. These are joined, and cut into one equal piece per rank."""

    group: GroupRef
    number: int
    pieces: tuple[int, ...]  # which piece each rank holds


def striped_positions(length: int, stripes: int, pieces: int) -> Tensor:
    """[pieces, length / pieces]: the tokens of each piece."""
    return torch.arange(length, device="cpu").view(length // stripes, stripes).T.reshape(pieces, length // pieces)


def attend_to_stripes(
    attention: SPAttention, stripes: Stripes, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, for this rank's own tokens."""
    group = stripes.group.resolve()
    with StepCheck(stripes.group.group, {}).step() as agreed:  # data moves before the attention's own check
        agreed["stripes"] = stripes.number, stripes.pieces
        for name, x in {"q": q, "k": k, "v": v}.items():
            agreed[f"{name}'s shape, dtype and device"] = list(x.shape), x.dtype, x.device.type
            agreed[f"{name} needs a gradient"] = x.requires_grad and torch.is_grad_enabled()
    q_deal, k_deal, v_deal = (_deal(stripes, group.rank, x.shape[1], x.device) for x in (q, k, v))
    out, lse = attention(
        q_deal.to_zigzag(q, group),
        k_deal.to_zigzag(k, group),
        v_deal.to_zigzag(v, group),
        q_deal.layout,
        kv_layout=None if k_deal.layout == q_deal.layout else k_deal.layout,
        return_lse=True,
    )
    return q_deal.to_stripes(out, group), q_deal.to_stripes(lse.mT, group).mT.contiguous()


class _Deal(NamedTuple):
    layout: Layout
    send_rows: list[int]
    receive_rows: list[int]
    sent: Tensor  # the striped shard's rows, in the order of the message
    unsent: Tensor  # the inverse
    sorted: Tensor  # the received rows, in the order of their positions
    unsorted: Tensor  # the inverse

    def to_zigzag(self, x: Tensor, group: Group) -> Tensor:
        message = x.transpose(0, 1).index_select(0, self.sent)
        received = _exchange(message, self.send_rows, self.receive_rows, group)
        return received.transpose(0, 1).index_select(1, self.sorted)

    def to_stripes(self, x: Tensor, group: Group) -> Tensor:
        message = x.transpose(0, 1).index_select(0, self.unsorted)
        received = _exchange(message, self.receive_rows, self.send_rows, group)
        return received.transpose(0, 1).index_select(1, self.unsent)


def _exchange(rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
    return rows if group.size == 1 else RowExchange.apply(rows, send, receive, group)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a later call with gradients saves these indices
def _deal(stripes: Stripes, rank: int, local_length: int, device: torch.device) -> _Deal:
    size = len(stripes.pieces)
    length = local_length * size
    owner = torch.empty(length, dtype=torch.long, device="cpu")  # of each token under zigzag
    for other, ranges in enumerate(placement.zigzag(length, size).owned):
        for start, stop in ranges:
            owner[start:stop] = other
    by_piece = striped_positions(length, stripes.number, size)
    destinations = owner[by_piece[stripes.pieces[rank]]]
    arriving = [by_piece[piece][owner[by_piece[piece]] == rank] for piece in stripes.pieces]
    sent = destinations.argsort(stable=True)
    in_order = torch.cat(arriving).argsort()
    return _Deal(
        Layout.zigzag(length, stripes.group.group),
        destinations.bincount(minlength=size).tolist(),
        [len(positions) for positions in arriving],
        *(rows.to(device) for rows in (sent, sent.argsort(), in_order, in_order.argsort())),
    )
