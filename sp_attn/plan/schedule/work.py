"""What runs on a wave, between the head exchange that brings its tensors and the one that takes its results home."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from sp_attn.plan.model import Wave
from sp_attn.plan.schedule.rounder import Rounder
from sp_attn.plan.schedule.steps import Buffer, Operands
from sp_attn.plan.schedule.sums import GradientSum
from sp_attn.plan.schedule.writer import Writer


class Extras(NamedTuple):
    """What all waves of a pass share."""

    key_mask: Buffer | None = None  # [batch, 1 or heads, all keys]
    sinks: Buffer | None = None
    dsinks: Buffer | None = None
    rounder: Rounder | None = None  # in a call in 8 bits


class WaveResult(NamedTuple):
    out: Buffer
    lse: Buffer
    saved: Operands  # what its backward needs beside the operands


class WaveWork(ABC):
    """Writes the steps of one wave in one pass. `operands` are its q, k, v and gate, for all of its team's tokens."""

    def __init__(self, writer: Writer, wave: Wave, label: str, operands: Operands, extras: Extras) -> None:
        self.writer = writer
        self.wave = wave
        self.label = label  # for the names of its buffers
        self.operands = operands
        self.extras = extras

    def prefetch(self) -> None:  # noqa: B027
        """Start the transfers that need only k and v. This may come while the wave before still computes."""

    @abstractmethod
    def forward(self) -> WaveResult: ...

    @abstractmethod
    def backward(self, dout: Buffer, saved: Operands, gradients: dict[str, GradientSum]) -> None:
        """Add to each operand's gradient."""

    def settle(self) -> None:  # noqa: B027
        """Add the gradients that are still on their way. This may come after the next wave's `backward`."""
