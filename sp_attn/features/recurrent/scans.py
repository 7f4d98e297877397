"""A recurrence over a sharded sequence, by passing states or by trading tokens for heads."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sp_attn.comm.heads import even_shares, to_heads, to_tokens
from sp_attn.comm.tie import tie
from sp_attn.features.recurrent.batches import Batches, of_equal_length, of_like_length
from sp_attn.features.recurrent.pieces import SplitSequence
from sp_attn.features.recurrent.recurrences import Recurrence, state_dtype


def scan(
    recurrence: Recurrence,
    tensors: Sequence[Tensor],
    sequence: SplitSequence,
    state: Tensor | None = None,
    keeps_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """This rank's tokens of the outputs, and if it is kept the last state. Collective and differentiable.

    Every document starts from zero. Only a lone one may start from `state` or keep its own, and a rank holds a
    state's `even_shares` of the heads.
    """
    method = by_passing_states if _states_are_cheaper(recurrence, tensors, sequence) else by_heads
    return method(recurrence, tensors, sequence, state, keeps_state)


def _states_are_cheaper(recurrence: Recurrence, tensors: Sequence[Tensor], sequence: SplitSequence) -> bool:
    """By the bytes of the busiest rank, so that all ranks choose alike."""
    if sequence.is_whole_here or sequence.placement.replicated:
        return False
    keys, values = tensors[1:3]
    key_dim, (heads, value_dim) = keys.shape[3], values.shape[2:]
    state_elements = heads * key_dim * (2 * value_dim + recurrence.transition_width(key_dim))  # there and back
    piece_bytes = state_elements * state_dtype(values).itemsize
    shares = even_shares(heads, sequence.group)
    token_bytes = sum(
        _repeats(x, shares) * math.prod(x.shape[2:]) * x.element_size() for x in (*tensors, values)
    )  # the outputs are as large as the values
    pieces, tokens = max(sequence.chain.placement.local_lengths), max(sequence.placement.local_lengths)
    return pieces * piece_bytes < tokens * token_bytes


def by_passing_states(
    recurrence: Recurrence, tensors: Sequence[Tensor], sequence: SplitSequence, state: Tensor | None, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """All ranks scan their pieces at once. Only then are the pieces' first states worked out, and added in."""
    keys, values = tensors[1:3]
    batches, chained_batches = sequence.table(_batches_of_pieces)
    inputs = batches.cut(tensors)
    scans = [recurrence.run_open(batch) for batch in inputs[:chained_batches]]
    outputs = [recurrence.run(batch, slice(None), None, False)[0] for batch in inputs[chained_batches:]]
    used = [*tensors, *(weight[:0] for weight in recurrence.weights())]

    if sequence.chain.pieces:
        batch, _, heads, value_dim = values.shape
        shape = (batch, 0, heads, keys.shape[3], value_dim + recurrence.transition_width(keys.shape[3]))
        none = values.new_empty(shape, dtype=state_dtype(values))
        summaries = torch.cat([none, *(each.summary.unflatten(0, (batch, -1)).to(none) for each in scans)], 1)
        first_states, state = _first_states(recurrence, tie(summaries, *used), value_dim, sequence, state)
        by_batch = first_states.split(batches.counts[:chained_batches], 1) if scans else ()
        outputs[:0] = [each.finish(first.flatten(0, 1)) for each, first in zip(scans, by_batch, strict=True)]
        used.append(first_states)

    out = batches.join([x.to(values.dtype) for x in outputs]) if outputs else torch.empty_like(values)
    return tie(out, *used), state if keeps_state else None


def _batches_of_pieces(sequence: SplitSequence) -> tuple[Batches, int]:
    """With the number of batches, at the start, that hold chained pieces. The others hold whole documents."""
    pieces = list(sequence.pieces_of(sequence.group.rank))
    chained = of_equal_length(piece.rows for piece in pieces if sequence.is_chained(piece))
    documents = of_like_length(piece.rows for piece in pieces if not sequence.is_chained(piece))
    return Batches([*chained, *documents], sequence.device), len(chained)


def _first_states(
    recurrence: Recurrence, summaries: Tensor, value_dim: int, sequence: SplitSequence, before: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Those of this rank's chained pieces, and its heads of the state after the last of all.

    Each rank follows some heads along the whole chain, so that its traffic does not grow with the number of ranks.
    """
    chain, group = sequence.chain, sequence.group
    shares = even_shares(summaries.shape[2], group)
    along_chain = to_heads(summaries, chain.placement, shares, group)
    from_zero, transitions = along_chain.tensor_split([value_dim], 4)
    state = start = torch.zeros_like(from_zero[:, 0]) if before is None else before
    first_states = []
    with torch.autocast(summaries.device.type, enabled=False):
        for piece, added, transition in zip(chain.pieces, from_zero.unbind(1), transitions.unbind(1), strict=True):
            first_states.append(start if piece.starts_document else state)
            state = added + recurrence.carry(transition, first_states[-1])
    return to_tokens(tie(torch.stack(first_states, 1), along_chain), chain.placement, shares, group), state


def by_heads(
    recurrence: Recurrence, tensors: Sequence[Tensor], sequence: SplitSequence, state: Tensor | None, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Each rank scans the whole sequence for its heads. If it holds all tokens, as in decoding, only outputs travel."""
    group = sequence.group
    shares = even_shares(tensors[2].shape[2], group)
    heads = slice(sum(shares[: group.rank]), sum(shares[: group.rank + 1]))
    wholes = [_own_heads(x, shares, sequence) for x in tensors]
    keys, values = wholes[1:3]

    if not values.numel():
        out = torch.empty_like(values)
        if state is None:
            state = values.new_zeros(len(values), values.shape[2], keys.shape[3], values.shape[3])
    elif len(sequence.documents) == 1:
        out, state = recurrence.run(wholes, heads, state, keeps_state)
    else:
        batches = sequence.table(_batches_of_documents)
        out = batches.join([recurrence.run(batch, heads, None, False)[0] for batch in batches.cut(wholes)])

    out = out.to(values.dtype)
    if group.size > 1:
        used = [*wholes, *(weight[:0] for weight in recurrence.weights())]
        out = tie(to_tokens(tie(out, *used), sequence.placement, shares, group))
    return out, state.to(state_dtype(values)) if keeps_state and state is not None else None


def _batches_of_documents(sequence: SplitSequence) -> Batches:
    return Batches(of_like_length(sequence.documents), sequence.device)


def _own_heads(x: Tensor, shares: list[int], sequence: SplitSequence) -> Tensor:
    if (repeats := _repeats(x, shares)) > 1:
        x = x.repeat_interleave(repeats, 2)
    counts = [share * x.shape[2] // sum(shares) for share in shares]
    if sequence.is_whole_here:
        return x.split(counts, 2)[sequence.group.rank]
    return to_heads(x, sequence.placement, counts, sequence.group)


def _repeats(x: Tensor, shares: list[int]) -> int:
    """How often each head of `x` is needed, so that none serves the values of two ranks."""
    served = sum(shares) // x.shape[2]
    return served // math.gcd(served, *shares)
