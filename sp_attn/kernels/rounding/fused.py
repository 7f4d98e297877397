"""The rounding kernels in Triton. `plain` says what they compute."""

from sp_attn.kernels.rounding.fused_rows import OutputRestorer, RoundingPacker
from sp_attn.kernels.rounding.fused_statistics import Measurer, Summarizer

__all__ = ["Measurer", "OutputRestorer", "RoundingPacker", "Summarizer"]
