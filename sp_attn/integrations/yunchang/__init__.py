"""yunchang's layers, functions and token layouts on `SPAttention`, without yunchang. See docs/yunchang.md."""

from sp_attn.integrations.ring_flash_attn.functions import Function
from sp_attn.integrations.yunchang.functions import FUNCTIONS, RING_IMPL_DICT, RING_IMPL_QKVPACKED_DICT
from sp_attn.integrations.yunchang.kernels import AttnType
from sp_attn.integrations.yunchang.layers import (
    AsyncLongContextAttention,
    LongContextAttention,
    LongContextAttentionQKVPacked,
    UlyssesAttention,
)
from sp_attn.integrations.yunchang.ranks import PROCESS_GROUP, set_seq_parallel_pg
from sp_attn.integrations.yunchang.shards import (
    EXTRACT_FUNC_DICT,
    basic_extract_local,
    stripe_extract_local,
    zigzag_extract_local,
)

__all__ = [
    "EXTRACT_FUNC_DICT",
    "PROCESS_GROUP",
    "RING_IMPL_DICT",
    "RING_IMPL_QKVPACKED_DICT",
    "AsyncLongContextAttention",
    "AttnType",
    "LongContextAttention",
    "LongContextAttentionQKVPacked",
    "UlyssesAttention",
    "basic_extract_local",
    "set_seq_parallel_pg",
    "stripe_extract_local",
    "zigzag_extract_local",
    *FUNCTIONS,
]


def __getattr__(name: str) -> Function:
    if name not in FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return FUNCTIONS[name]
