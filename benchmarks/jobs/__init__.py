"""Whole models on a replayed rank, beside one GPU."""
