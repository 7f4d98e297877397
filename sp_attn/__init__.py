"""Sequence-parallel attention for PyTorch."""
