"""What is decided for each (query, key) pair by its global positions: a mask's pattern, and dropout.

Dropout is a keyed hash of (batch row, head, query, key), so any rank and any kernel can compute any part of it, in
any order. `kernels/attention/pairs.py` computes the same in Triton.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.plan.geometry.striped_mask import PATTERN_WORD

MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # of MurmurHash3's finalizer, a bijection of 32-bit words


class Pairs(NamedTuple):
    """Where a kernel call lies in the whole attention, and what applies to its pairs."""

    rows: Tensor  # int32 [rows]: global positions
    keys: Tensor
    pattern: Tensor | None = None  # int32 [all queries, words]
    seed: Tensor | None = None  # int32 [2]; None: no dropout
    dropout_p: float = 0.0
    first_head: int = 0

    @property
    def threshold(self) -> int:
        """A weight is kept if its hash, as a signed word, is at least this."""
        return int(self.dropout_p * 2**32) - 2**31

    @property
    def gain(self) -> float:
        """Of the weights that are kept."""
        return 1 / (1 - self.dropout_p)

    def cut(self, rows: slice, keys: slice) -> "Pairs":
        return self._replace(rows=self.rows[rows], keys=self.keys[keys])

    def shown(self) -> Tensor:
        """Bool [rows, keys]."""
        assert self.pattern is not None
        words = self.pattern[self.rows.unsqueeze(1), self.keys // PATTERN_WORD]
        return (words >> self.keys % PATTERN_WORD & 1).bool()

    def kept(self, batch: int, heads: int) -> Tensor:
        """Bool [batch, heads, rows, keys]."""
        assert self.seed is not None
        batch_rows = torch.arange(batch, dtype=torch.int32, device=self.seed.device)
        head_numbers = torch.arange(heads, dtype=torch.int32, device=self.seed.device) + self.first_head
        of_head = _mix(_mix(self.seed[:, None, None] + batch_rows[:, None]) + head_numbers)  # [2, batch, heads]
        of_row = _mix(of_head[0, :, :, None] + self.rows)
        of_key = _mix(of_head[1, :, :, None] + self.keys)
        return _mix(of_row.unsqueeze(3) ^ of_key.unsqueeze(2)) >= self.threshold


def draw_seed(device: torch.device) -> Tensor:
    """From the device's default generator. It stays there, so nothing waits and a CUDA graph draws anew each time."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def _mix(x: Tensor) -> Tensor:
    """PyTorch has few operators for uint32, so the words are int32, which wrap alike."""
    x = (x ^ _shifted(x, 16)) * (MULTIPLIERS[0] - 2**32)
    x = (x ^ _shifted(x, 13)) * (MULTIPLIERS[1] - 2**32)
    return x ^ _shifted(x, 16)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, with zeros coming in."""
    return x >> bits & (1 << 32 - bits) - 1
