"""Dealing packed documents to ranks so that both tokens and causal work come out even."""

import heapq
from itertools import pairwise

from sp_attn.placement import Placement, placed, zigzag_cuts
from sp_attn.ranges import Range, span

_SLACK = 0.03  # how far above the mean a rank's tokens or work may go


def balanced(boundaries: tuple[int, ...], size: int) -> Placement:
    """Cut the longest documents in zigzag over all ranks, until the rest can be dealt whole."""
    documents = sorted((run for run in pairwise(boundaries) if span(run)), key=span, reverse=True)
    lengths = [span(document) for document in documents]
    works = [length * (length + 1) // 2 for length in lengths]
    spare_tokens, spare_work = _SLACK * sum(lengths) / size + 1, _SLACK * sum(works) / size + 1
    cut = 0
    while True:
        token_limit, work_limit = (
            sum(lengths[cut:]) / size + spare_tokens,
            sum(works[cut:]) / size + spare_work,
        )
        if cut < len(documents) and (lengths[cut] > token_limit or works[cut] > work_limit):
            cut += 1
            continue
        owners, left_over = _deal(lengths[cut:], works[cut:], size, token_limit, work_limit)
        if not left_over:
            break
        at_least = cut + cut // 4  # keeps the number of rounds logarithmic
        while cut < len(documents) and (left_over > 0 or cut < at_least):
            left_over -= lengths[cut]
            cut += 1

    held: list[list[Range]] = [[] for _ in range(size)]
    for turn, document in enumerate(documents[:cut]):
        for rank, chunks in enumerate(zigzag_cuts(*document, size)):
            held[(rank + turn) % size] += chunks  # rotating spreads the odd tokens
    for owner, document in zip(owners, documents[cut:], strict=True):
        held[owner].append(document)
    return placed(held)


def _deal(
    lengths: list[int], works: list[int], size: int, token_limit: float, work_limit: float
) -> tuple[list[int], int]:
    """Give each document to the least loaded rank. Returns the owners, and the tokens that did not fit."""
    loads = [(0.0, rank, 0, 0) for rank in range(size)]  # (load, rank, tokens, work)
    owners, left_over = [], 0
    for length, cost in zip(lengths, works, strict=True):
        _, rank, tokens, work = loads[0]
        tokens, work = tokens + length, work + cost
        if tokens > token_limit or work > work_limit:
            left_over += length
            continue
        owners.append(rank)
        heapq.heapreplace(loads, (max(tokens / token_limit, work / work_limit), rank, tokens, work))
    return owners, left_over
