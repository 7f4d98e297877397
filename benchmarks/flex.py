"""Attention under a rule by PyTorch alone: compiled FlexAttention on a GPU. Tensors are [batch, heads, tokens, dim]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.mask_cases import Rule

_ROWS_AT_ONCE = 2048  # a rule for all rows at once would take tens of GiB
_TABLES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def attention_under(rule: Rule, tokens: int, device: torch.device, autotune: bool) -> Callable[..., Tensor]:
    if device.type != "cuda":  # where FlexAttention has no backward
        visible = create_mask(rule, 1, 1, tokens, tokens, device)
        return partial(scaled_dot_product_attention, attn_mask=visible, enable_gqa=True)
    mode = "max-autotune-no-cudagraphs" if autotune else None
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=mode)
    return partial(compiled, block_mask=block_mask_of(rule, tokens, device), enable_gqa=True)


def block_mask_of(rule: Rule, tokens: int, device: torch.device) -> BlockMask:
    parts = [create_block_mask(part, None, None, rows, tokens, device) for part, rows in _by_rows(rule, tokens)]
    tables: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts], dim=2) for name in _TABLES}
    return BlockMask.from_kv_blocks(**tables, BLOCK_SIZE=128, mask_mod=rule, seq_lengths=(tokens, tokens))


def visible_pairs(rule: Rule, tokens: int, device: torch.device) -> int:
    return sum(int(create_mask(part, 1, 1, rows, tokens, device).sum()) for part, rows in _by_rows(rule, tokens))


def _by_rows(rule: Rule, tokens: int) -> list[tuple[Rule, int]]:
    """A rule for each run of rows, with their number."""

    def starting_at(start: int) -> Rule:
        return lambda b, h, q, k: rule(b, h, q + start, k)

    return [(starting_at(start), min(_ROWS_AT_ONCE, tokens - start)) for start in range(0, tokens, _ROWS_AT_ONCE)]
