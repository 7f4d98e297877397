"""Attention in chunks and image spans, as a `Mask` for each run of batch rows that have the same one."""

from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn import Mask
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.patterns import Pattern
from sp_attn.plan.geometry.ranges import Range

Slice = tuple[Range, Range, str]  # as `Mask.from_slices` takes them, but with the queries counted like the keys


class RowsMask(NamedTuple):
    """It shows the keys that are causal or in the query's span, in its chunk and its document. Windows come on top."""

    rows: slice
    mask: Mask  # [new tokens, cached and new tokens]


def needs_masks(pattern: Pattern, step: Any) -> bool:
    """A lone new token has no later one in its span."""
    return pattern.chunk is not None or (pattern.spans is not None and step.layout.seq_len > 1)


def masks_for(step: Any, pattern: Pattern) -> list[RowsMask]:
    past, total = step.past, step.past + step.layout.seq_len
    if not pattern.causal:
        raise UnsupportedError("this layer attends in bidirectional chunks; only causal ones are supported")
    if pattern.spans is not None and step.ready_masks is None:
        raise UnsupportedError("this decoder finds its image spans by itself, but it sees only this rank's tokens")
    masks, first_row = [], 0
    for slices, rows in groupby(_slices_of(row, step, pattern) for row in range(len(step.starts))):
        count = len(list(rows))
        of_new_tokens = [((max(q[0], past) - past, q[1] - past), k, kind) for q, k, kind in slices if q[1] > past]
        mask = Mask.from_slices(of_new_tokens, total - past, total)
        masks.append(RowsMask(slice(first_row, first_row + count), mask))
        first_row += count
    return masks


def _slices_of(row: int, step: Any, pattern: Pattern) -> list[Slice]:
    total = step.past + step.layout.seq_len
    documents = [0, *(step.starts[row].nonzero().flatten() + step.past).tolist(), total]
    edges = documents if pattern.chunk is None else _cut_into_chunks(documents, row, step, pattern.chunk)
    slices = [(run, run, "causal") for run in pairwise(edges)]
    if pattern.spans is not None:
        slices += [(run, run, "full") for run in _spans(pattern.spans[row, :total].cpu(), documents, pattern)]
    return slices


def _cut_into_chunks(documents: list[int], row: int, step: Any, chunk: int) -> list[int]:
    """Chunks count from a row's first real token. In packed documents they go by the positions."""
    first = int(step.valid[row].byte().argmax())
    edges = set(documents)
    for start, stop in pairwise(documents):
        start = origin = max(start, first)
        if len(documents) > 2:
            origin -= int(step.text_positions[row, start])
        edges.update(range(start + (origin - start) % chunk, stop, chunk))
    return sorted(edges)


def _spans(numbers: Tensor, documents: list[int], pattern: Pattern) -> list[Range]:
    """The runs of tokens with one number of 0 or more, each inside a document."""
    is_edge = numbers.diff(prepend=numbers[:1]) != 0
    runs = numbers[torch.cat([is_edge.new_ones(1), is_edge[1:]])]
    if len(runs[runs >= 0].unique()) < len(runs[runs >= 0]):
        raise UnsupportedError("tokens that are not neighbours share an image span; only runs of tokens are supported")
    edges = sorted({*documents, *is_edge.nonzero().flatten().tolist()})
    spans = [run for run, number in zip(pairwise(edges), numbers[edges[:-1]].tolist(), strict=True) if number >= 0]
    longest = max((stop - start for start, stop in spans), default=0)
    if pattern.before is not None and pattern.spans_before != pattern.before and longest > pattern.before + 1:
        raise UnsupportedError(
            f"an image span of {longest} tokens reaches past the layer's window of {pattern.before + 1}, which we "
            "apply to spans too. Use smaller images."
        )
    return spans
