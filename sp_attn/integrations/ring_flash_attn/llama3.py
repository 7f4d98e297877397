"""The llama3 functions: packed documents in one run per rank, which each rank describes only as far as it sees them."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.attention import SPAttention
from sp_attn.comm.group import GroupRef
from sp_attn.integrations.ring_flash_attn.calls import errors_shared
from sp_attn.integrations.ring_flash_attn.families import Result, checked_boundaries
from sp_attn.integrations.step_check import StepCheck
from sp_attn.layout import Layout
from sp_attn.support.checks import document_boundaries, flag, integer


class _View(NamedTuple):
    """One rank's documents: their boundaries among its queries, and among the keys that those see."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    key_slice: slice  # of the whole sequence

    def without_empty_documents(self) -> "_View":
        return _View(tuple(dict.fromkeys(self.queries)), tuple(dict.fromkeys(self.keys)), self.key_slice)


def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor, causal: bool, rank: int, world_size: int
) -> tuple[Tensor, Tensor, int, int, slice]:
    """cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k and local_k_slice, from the whole sequence's documents."""
    if not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"cu_seqlens must be a tensor of integers; got {type(cu_seqlens)}")
    boundaries = document_boundaries(cu_seqlens)
    if integer("rank", rank, 0) >= integer("world_size", world_size, 1):
        raise ValueError(f"rank={rank} must be below world_size={world_size}; count only the ranks of one sequence")
    if not boundaries[-1] or boundaries[-1] % world_size:
        raise ValueError(
            f"the llama3 functions need equal shards that are not empty, but got {boundaries[-1]} tokens for "
            f"{world_size} ranks. sp_attn.SPAttention with Layout.balanced takes any length."
        )
    view = _view(boundaries, flag("causal", causal), rank, world_size)
    longest_q, longest_k = (max(stop - start for start, stop in pairwise(side)) for side in (view.queries, view.keys))
    return cu_seqlens.new_tensor(view.queries), cu_seqlens.new_tensor(view.keys), longest_q, longest_k, view.key_slice


def in_one_run(
    attention: SPAttention,
    group: GroupRef,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    heads_k_stride: int,
    local_k_slice: slice,
    *,
    causal: bool,
) -> Result:
    ranks, local_length = group.resolve(), q.shape[1]
    with StepCheck(group.group, {}).step() as agreed:  # the boundaries move before the attention's own check
        agreed["tokens on a rank"] = local_length
        given = _View(
            checked_boundaries("cu_seqlens_q", cu_seqlens_q, "max_seqlen_q", max_seqlen_q),
            checked_boundaries("cu_seqlens_k", cu_seqlens_k, "max_seqlen_k", max_seqlen_k),
            local_k_slice,
        )
        if not isinstance(local_k_slice, slice) or not 0 < local_length == given.queries[-1]:
            raise _not_prepared(causal)
        if k.shape[2] % integer("heads_k_stride", heads_k_stride, 1):
            raise ValueError(f"heads_k_stride={heads_k_stride} must divide the {k.shape[2]} heads of k; 1 always does")

    layout = Layout.contiguous(local_length * ranks.size, group.group)
    starts = torch.zeros(local_length + 1, dtype=torch.bool, device="cpu")
    starts[list(given.queries)] = True
    starts[0] = local_k_slice.start == ranks.rank * local_length  # or the first document began on an earlier rank
    all_starts = layout.gather(starts[:-1].to(q.device), dim=0)
    boundaries = tuple(sorted({0, *all_starts.nonzero().flatten().tolist(), layout.seq_len}))
    with errors_shared(group):
        if given.without_empty_documents() != _view(boundaries, causal, ranks.rank, ranks.size):
            raise _not_prepared(causal)
    return attention(q, k, v, layout, cu_seqlens=boundaries, return_lse=True)


def _view(boundaries: tuple[int, ...], causal: bool, rank: int, size: int) -> _View:
    local_length = boundaries[-1] // size
    start, stop = rank * local_length, (rank + 1) * local_length
    first_key = boundaries[bisect_right(boundaries, start) - 1]
    end_of_keys = stop if causal else boundaries[bisect_left(boundaries, stop)]
    inside = boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, stop)]
    return _View(
        tuple(position - start for position in (start, *inside, stop)),
        tuple(position - first_key for position in (first_key, *inside, end_of_keys)),
        slice(first_key, end_of_keys),
    )


def _not_prepared(causal: bool) -> ValueError:
    return ValueError(
        "cu_seqlens_q, cu_seqlens_k and local_k_slice do not describe this rank's part of the ranks' documents. Take "
        f"them from llama3_flash_attn_prepare_cu_seqlens, with the same cu_seqlens on all ranks, causal={causal}, and "
        "the rank and size of this group."
    )
