"""yunchang's layers, signatures and token layouts on `SPAttention`, without yunchang. See docs/yunchang.md."""

import re
from typing import NoReturn

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.yunchang.kernels import AttnType
from sp_attn.integrations.yunchang.layers import LongContextAttention, LongContextAttentionQKVPacked, UlyssesAttention
from sp_attn.integrations.yunchang.ranks import set_seq_parallel_pg
from sp_attn.integrations.yunchang.shards import EXTRACT_FUNC_DICT, basic_extract_local, zigzag_extract_local

__all__ = [
    "EXTRACT_FUNC_DICT",
    "AttnType",
    "LongContextAttention",
    "LongContextAttentionQKVPacked",
    "UlyssesAttention",
    "basic_extract_local",
    "set_seq_parallel_pg",
    "zigzag_extract_local",
]

_INSTEAD = {
    "AsyncLongContextAttention": "LongContextAttention, which overlaps exchanges with compute",
    "PROCESS_GROUP": "a group of your own, from dist.new_group or a DeviceMesh",
    "stripe_.*": "the zigzag layout, which also balances causal work",
    "(zigzag_)?ring_.*_func|RING_IMPL_.*": "sp_attn.SPAttention(strategy='ring'), with cu_seqlens for packed documents",
}


def __getattr__(name: str) -> NoReturn:
    for pattern, replacement in _INSTEAD.items():
        if re.fullmatch(pattern, name):
            raise UnsupportedError(f"yunchang's {name} is not offered; use {replacement}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
