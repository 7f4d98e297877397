"""Replay: one rank of a many-rank job on one device, with modelled links. See docs/benchmark.md."""
