"""A decode step on a reserved cache, with no value read on the host: in plain PyTorch, and in Triton."""

from sp_attn.kernels.decode.interface import FREED, SEQ_LEN, CacheBuffers, StepKernels, StepShape

__all__ = ["FREED", "SEQ_LEN", "CacheBuffers", "StepKernels", "StepShape"]
