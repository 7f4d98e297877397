"""Taking tensors to 8 bits and back. `plan/rounding.py` describes the rows, the moments and the statistics.

`plain` has the four kernels in PyTorch, and `fused` has the same four in Triton.
"""
