"""What a decode step's kernels are given, and what they do."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sp_attn.plan.retention import Retention, Slots

# The entries of a cache's counts. `STEP_START` is where the running step's tokens begin, or -1 if they do not fit.
SEQ_LEN, FREED, STEP_START = range(3)


class CacheBuffers(NamedTuple):
    """All are contiguous, with one more slot than `Slots.total`."""

    k: Tensor  # [batch, slots, kv_heads, head_dim]
    v: Tensor  # [batch, slots, kv_heads, value_dim], 0 where the key is masked
    key_mask: Tensor  # bool [batch, slots, 1]
    counts: Tensor  # int32 [3]


class StepShape(NamedTuple):
    """All that is the same from step to step."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    softcap: float
    left: int  # how many earlier keys a query sees, and
    right: int  # how many later ones. Neither is negative
    retention: Retention
    slots: Slots


class StepKernels(Protocol):
    """A *part* is attention over some keys: [batch, tokens, heads, value_dim + 1] in fp32 or better, the LSE last.

    A step whose tokens exceed the capacity, or would see freed ones, appends nothing and gives parts of NaN.
    """

    def append(self, cache: CacheBuffers, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
        """Write this rank's share of the new tokens, and set `STEP_START`. `key_mask` is [batch, tokens]."""

    def attend(self, cache: CacheBuffers, q: Tensor, used_slots: int) -> Tensor:
        """The parts over this rank's keys, stacked. It also counts the new tokens.

        No slot from `used_slots` on holds a token, which spares work to a kernel that would look at all.
        """

    def for_each_rank(self, parts: Tensor) -> Tensor:
        """The parts merged into one, and that once for each rank."""

    def finish(self, parts: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the fp32 LSE [batch, heads, tokens]."""
