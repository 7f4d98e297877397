"""How a call's tensors are held in 8 bits: their rows, and the statistics that all ranks round them by.

A rounded tensor is bytes, [batch, tokens, heads, `Row.nbytes`]. So it is packed, sent and sliced like any other.
"""

from dataclasses import dataclass
from typing import NamedTuple

FORMATS = ("int8", "fp8")
WORD = 4  # bytes of a scale or a shift, which are fp32


@dataclass(frozen=True)
class Row:
    """One head of one token: a byte for each value, then its scale if it has its own, then its shift if it has one.

    It stands for value * scale + mean. The means, and scales that a head's tokens share, are in the statistics.
    """

    format: str
    dim: int
    mean_at: int | None = None  # where in the statistics; None: no mean is taken off
    scale_at: int | None = None  # likewise; None: the row has its own
    has_shift: bool = False  # q times K's mean, which its scores lack

    @property
    def tail_at(self) -> int:
        return -(-self.dim // WORD) * WORD

    @property
    def nbytes(self) -> int:
        return self.tail_at + WORD * ((self.scale_at is None) + self.has_shift)


class Rounding(NamedTuple):
    """What a call does in 8 bits.

    Its statistics are [batch, documents, kv_heads, `statistics_width`]: K's mean, V's mean, and a scale for each of
    q, k and v. They are found before anything is rounded, so the numbers are the same under every strategy.
    """

    kernel: str | None
    exchange: str | None
    head_dim: int
    value_dim: int
    scales_by_head: bool = False  # q and k have no scales of their own, as FlashAttention-3 wants
    has_softcap: bool = False
    rehearses_exchange: bool = False  # one rank rounds what several would send

    @property
    def statistics_width(self) -> int:
        return self.head_dim + self.value_dim + 4  # one is spare, which keeps records aligned

    def scale_at(self, operand: str) -> int:
        return self.head_dim + self.value_dim + "qkv".index(operand)

    @property
    def measured(self) -> tuple[str, ...]:
        """The operands that the statistics come from."""
        if self.kernel is None:
            return ("k",)
        return ("k", "v", "q") if self.scales_by_head else ("k", "v")

    def moments_at(self, operand: str) -> int:
        """In the moments of some tokens, for one K/V head.

        k and v each have their channels' sums, their sums of squares, a count and the largest magnitude. Then each
        of the head's query heads has its largest magnitude.
        """
        return {"k": 0, "v": 2 * self.head_dim + 2, "q": 2 * (self.head_dim + self.value_dim) + 4}[operand]

    def moments_width(self, heads_per_kv_head: int) -> int:
        if self.kernel is None:
            return self.moments_at("v")
        return self.moments_at("q") + heads_per_kv_head * self.scales_by_head

    def row(self, operand: str) -> Row:
        """What an 8-bit kernel reads also travels in that kernel's format, and so is rounded only once."""
        if operand == "v" and self.kernel:  # both kernels multiply the weights by V in FP8
            return Row("fp8", self.value_dim, mean_at=self.head_dim, scale_at=self.scale_at("v"))
        if operand in ("v", "out"):
            assert self.exchange is not None
            return Row(self.exchange, self.value_dim)
        format = self.kernel or self.exchange
        assert format is not None
        return Row(
            format,
            self.head_dim,
            mean_at=0 if operand == "k" else None,
            scale_at=self.scale_at(operand) if self.scales_by_head else None,
            has_shift=operand == "q" and self.kernel is not None and self.has_softcap,
        )
