"""The orders in which ring-flash-attention's functions deal tokens to ranks.

Each function takes q, k and v as [batch, local tokens, heads, head_dim], and returns the output and the LSE.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any

from torch import Tensor

from sp_attn.attention import SPAttention
from sp_attn.comm.group import GroupRef
from sp_attn.integrations.ring_flash_attn.calls import errors_shared
from sp_attn.integrations.ring_flash_attn.stripes import Stripes, attend_to_stripes
from sp_attn.layout import Layout
from sp_attn.plan.geometry import placement
from sp_attn.plan.geometry.ranges import Range
from sp_attn.support.checks import document_boundaries, integer

Result = tuple[Tensor, Tensor]


def in_chunks(attention: SPAttention, group: GroupRef, q: Tensor, k: Tensor, v: Tensor, *, zigzag: bool) -> Result:
    """Rank r holds chunk r of N, or under zigzag chunks r and 2N-1-r of 2N."""
    with errors_shared(group):
        layout = _layout_of_documents(group, group.resolve().size, (0, q.shape[1]), zigzag)
        kv_layout = _layout_of_documents(group, group.resolve().size, (0, k.shape[1]), zigzag)
    return attention(q, k, v, layout, kv_layout=None if kv_layout == layout else kv_layout, return_lse=True)


def in_stripes(attention: SPAttention, group: GroupRef, q: Tensor, k: Tensor, v: Tensor) -> Result:
    """Rank r holds tokens r, r + N, r + 2N and so on."""
    size = group.resolve().size
    return attend_to_stripes(attention, Stripes(group, size, tuple(range(size))), q, k, v)


def in_chunks_of_documents(
    attention: SPAttention,
    group: GroupRef,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    zigzag: bool,
) -> Result:
    """Each document is cut as `in_chunks` cuts a sequence. `cu_seqlens` marks this rank's parts."""
    size = group.resolve().size
    with errors_shared(group):
        local = checked_boundaries("cu_seqlens", cu_seqlens, "max_seqlen", max_seqlen)
        if local[-1] != q.shape[1]:
            raise ValueError(
                f"cu_seqlens must end at this rank's {q.shape[1]} tokens, but ends at {local[-1]}; divide the whole "
                f"sequence's boundaries by the number of ranks, {size}"
            )
        layout = _layout_of_documents(group, size, local, zigzag)
    return attention(q, k, v, layout, cu_seqlens=[boundary * size for boundary in local], return_lse=True)


def checked_boundaries(name: str, cu_seqlens: Any, bound_name: str, bound: Any) -> tuple[int, ...]:
    """A flash kernel would leave out the rows past `bound`, so one that is too small marks a mistake."""
    boundaries = document_boundaries(cu_seqlens)
    longest = max((stop - start for start, stop in pairwise(boundaries)), default=0)
    if integer(bound_name, bound, 0) < longest:
        raise ValueError(f"{bound_name}={bound} is below the longest document in {name}; pass {longest}")
    return boundaries


@lru_cache(maxsize=32)
def _layout_of_documents(group: GroupRef, size: int, local_boundaries: tuple[int, ...], zigzag: bool) -> Layout:
    """Shards all have one length, so a rank knows the whole layout from its own."""
    held: list[list[Range]] = [[] for _ in range(size)]
    for start, stop in pairwise(local_boundaries):
        if zigzag and size > 1 and (stop - start) % 2:
            raise ValueError(
                f"under zigzag a rank holds two equal chunks of each sequence, so not {stop - start} tokens. "
                "sp_attn.SPAttention with Layout.zigzag or Layout.balanced takes any lengths."
            )
        cut = placement.zigzag if zigzag else placement.contiguous
        for ranges, runs in zip(held, cut((stop - start) * size, size).owned, strict=True):
            ranges.extend((start * size + low, start * size + high) for low, high in runs)
    return Layout.from_ranges(held, group.group)
