"""A script written for yunchang. The tests run it as it stands, and with only its imports changed."""

import torch
import torch.distributed as dist
from yunchang import EXTRACT_FUNC_DICT, LongContextAttention, set_seq_parallel_pg
from yunchang.kernels import AttnType


def attend(whole, ulysses_degree, ring_degree, use_ulysses_low, ring_impl_type, kernel, **options):
    """This rank's shards of q, k and v, and of the output."""
    rank, degree = dist.get_rank(), ulysses_degree * ring_degree
    set_seq_parallel_pg(ulysses_degree, ring_degree, rank, dist.get_world_size(), use_ulysses_low)
    extract = EXTRACT_FUNC_DICT[ring_impl_type]
    shards = [extract(x, rank % degree, world_size=degree, rd=ring_degree, ud=ulysses_degree) for x in whole]
    attention = LongContextAttention(ring_impl_type=ring_impl_type, attn_type=AttnType.from_string(kernel))
    with torch.no_grad():
        return shards, attention(*shards, dropout_p=0.0, alibi_slopes=None, **options)
