"""Recurrent layers on a sharded sequence, around kernels that were written for a whole one."""

from sp_attn.features.recurrent.convolution import convolve
from sp_attn.features.recurrent.pieces import SplitSequence
from sp_attn.features.recurrent.recurrences import DeltaRule, Mamba2, Recurrence
from sp_attn.features.recurrent.scans import scan

__all__ = ["DeltaRule", "Mamba2", "Recurrence", "SplitSequence", "convolve", "scan"]
