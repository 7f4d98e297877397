"""A short causal convolution over a sharded sequence.

The kernel runs on the shard as it is, which is right for all but the first few tokens of each piece. Those are
computed again, from small windows that begin with the piece's halo: the tokens just before it in its document.
"""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from sp_attn.comm.tie import tie
from sp_attn.comm.tokens import RowExchange
from sp_attn.features.recurrent.pieces import SplitSequence
from sp_attn.plan.geometry.ranges import Ranges, count, intersect, union


def convolve(
    kernel: Callable[[Tensor], Tensor], x: Tensor, reach: int, sequence: SplitSequence, before: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """This rank's tokens of the result, and the sequence's last `reach` inputs. Collective and differentiable.

    Tensors are [batch, tokens, channels]. An output of `kernel` depends on its own token and the `reach` before it.
    Every document starts after zeros. Only a lone one may follow the inputs `before`.
    """
    batch, length, channels = x.shape
    if not reach:
        return kernel(x) if length else x, x.new_empty(batch, 0, channels)
    if before is None:
        before = x.new_zeros(batch, reach, channels)
    if sequence.is_whole_here and len(sequence.documents) == 1:
        extended = torch.cat([before, x], 1)
        return kernel(extended)[:, reach:], extended[:, -reach:].clone()

    windows = sequence.table(_Windows, reach)
    sent, own = x.index_select(1, windows.rows).tensor_split([sum(windows.send)], 1)
    received = sent
    if not sequence.is_whole_here:
        received = RowExchange.apply(sent.transpose(0, 1), windows.send, windows.receive, sequence.group)
        received = received.transpose(0, 1)
    known = torch.cat([x.new_zeros(batch, 1, channels), before, received, own], 1)
    out = x
    if length:
        inputs = known.index_select(1, windows.inputs).view(-1, 2 * reach, channels)
        corrected = kernel(inputs).reshape(batch, -1, channels).index_select(1, windows.outputs)
        out = kernel(x).index_copy(1, windows.corrected_rows, corrected)
    return tie(out, received), known.index_select(1, windows.last)


class _Windows:
    """The indices that `convolve` needs. A piece's window is `reach` tokens before its start, and as many from it."""

    def __init__(self, sequence: SplitSequence, reach: int) -> None:
        placement, rank = sequence.placement, sequence.group.rank
        wanted = [_halos(placement.held(peer), placement.length, reach) for peer in range(placement.size)]
        to_each = [intersect(placement.owned[rank], ranges) for ranges in wanted]
        from_each = [intersect(ranges, wanted[rank]) for ranges in placement.owned]
        to_each[rank] = from_each[rank] = ()
        self.send = [count(ranges) for ranges in to_each]
        self.receive = [count(ranges) for ranges in from_each]

        bounds = [(*piece.positions, piece.document[0] or -reach) for piece in sequence.pieces_of(rank)]
        starts, stops, earliest = torch.tensor(bounds, dtype=torch.int64, device="cpu").view(-1, 3).split(1, dim=1)
        windows = starts + torch.arange(-reach, reach, device="cpu")
        zero = -reach - 1  # the position that stands for a token of zeros
        windows = windows.where((windows >= earliest) & (windows < stops), zero)
        last = _positions(((placement.length - reach, placement.length),))
        is_corrected = windows >= starts

        held = _positions(placement.held(rank))
        own = torch.cat([windows.flatten(), last]).unique()
        own = own[torch.isin(own, held)]
        known, order = torch.cat([_positions(((zero, 0), *chain.from_iterable(from_each))), own]).sort()
        picked = torch.cat([_positions(tuple(chain.from_iterable(to_each))), own])

        device = sequence.device
        self.rows = torch.searchsorted(held, picked).to(device)  # of the shard: those to send, then those to keep
        self.inputs = order[torch.searchsorted(known, windows.flatten())].to(device)  # of the known tokens
        self.last = order[torch.searchsorted(known, last)].to(device)
        self.outputs = is_corrected.flatten().nonzero().flatten().to(device)  # of the windows, end to end
        self.corrected_rows = torch.searchsorted(held, windows[is_corrected]).to(device)


def _halos(held: Ranges, length: int, reach: int) -> Ranges:
    """Every rank also gets the sequence's end, which is the halo of a next token."""
    return union((max(start - reach, 0), start) for start in (*(run[0] for run in held), length))


def _positions(runs: Ranges) -> Tensor:
    return torch.cat([torch.arange(start, stop, device="cpu") for start, stop in runs or ((0, 0),)])
