"""The shapes and masks that are measured, and their FLOP counts."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BACKWARD_COST = 2.5  # in forwards: five matrix products against two


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int = 128
    batch: int = 1
    dtype: str = "bf16"
    causal: bool = False
    window: int | None = None  # keys seen before a query's own, and after it too unless causal
    cu_seqlens: tuple[int, ...] | None = None
    backward: bool = False

    @property
    def window_size(self) -> tuple[int, int]:
        if self.window is None:
            return (-1, -1)
        return (self.window, 0 if self.causal else self.window)

    @property
    def has_dense_mask(self) -> bool:
        """Whether the mask is plain full or causal, which every kernel and peer can express."""
        return self.window is None and self.cu_seqlens is None

    @property
    def flops(self) -> float:
        """Of the visible query-key pairs alone, on all devices together."""
        bounds = self.cu_seqlens or (0, self.tokens)
        pairs = sum(self._visible_pairs(end - start) for start, end in pairwise(bounds))
        forward = 4 * self.batch * self.heads * self.head_dim * pairs
        return forward * (1 + BACKWARD_COST * self.backward)

    def _visible_pairs(self, length: int) -> int:
        reach = length if self.window is None else min(self.window, length)
        below_diagonal = reach * length - reach * (reach + 1) // 2
        return length + below_diagonal * (1 if self.causal else 2)

    def changed(self, **changes: Any) -> "Workload":
        """This workload with other fields; documents shrink or stretch with the sequence."""
        if self.cu_seqlens is not None and "tokens" in changes:
            changes["cu_seqlens"] = tuple(end * changes["tokens"] // self.tokens for end in self.cu_seqlens)
        return replace(self, **changes)

    def input_shapes(self, tokens: int) -> list[tuple[int, int, int, int]]:
        """Of q, k, v and, with a backward, the output's gradient, for `tokens` of the sequence."""
        heads = [self.heads, self.kv_heads, self.kv_heads] + [self.heads] * self.backward
        return [(self.batch, tokens, count, self.head_dim) for count in heads]

    def random_inputs(self, tokens: int, device: torch.device) -> list[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        return [
            torch.randn(shape, dtype=DTYPES[self.dtype], device=device, generator=generator)
            for shape in self.input_shapes(tokens)
        ]

    def __str__(self) -> str:
        parts = [
            f"{self.batch} x {self.tokens:,} tokens",
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}",
            self.dtype,
            "causal" if self.causal else "not causal",
        ]
        if self.window is not None:
            parts.append(f"window {self.window:,}")
        if self.cu_seqlens is not None:
            parts.append(f"{len(self.cu_seqlens) - 1} documents")
        parts.append("forward and backward" if self.backward else "forward")
        return f"{self.name}: {', '.join(parts)}"


def _long_tailed_documents() -> tuple[int, ...]:
    counts = {32_768: 1, 16_384: 2, 8_192: 3, 4_096: 4, 2_048: 6, 1_024: 8, 512: 8}
    lengths = [length for length, count in counts.items() for _ in range(count)]
    random.Random(0).shuffle(lengths)
    return (0, *accumulate(lengths))


SMALL = Workload("small", 1_024, 8, 4, head_dim=64, causal=True)
DENSE_WORKLOADS = (
    Workload("flux-1k", 4_608, 24, 24),
    Workload("wan-480p", 32_760, 12, 12),
    Workload("wan-720p", 75_600, 40, 40),
    Workload("llama-32k", 32_768, 32, 8, causal=True),
    Workload("llama-32k-train", 32_768, 32, 8, causal=True, backward=True),
    Workload("llama-128k", 131_072, 32, 8, causal=True),
)
MASKED_WORKLOADS = (
    Workload("packed-128k", 131_072, 32, 8, causal=True, cu_seqlens=_long_tailed_documents()),
    Workload("window-128k", 131_072, 32, 8, causal=True, window=4_096),
)
WORKLOADS = {workload.name: workload for workload in (SMALL, *DENSE_WORKLOADS, *MASKED_WORKLOADS)}
