"""Timing calls that all ranks make together. Every rank gets the same figures."""

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from sp_attn.bench.instruments import Call, synchronize

SAMPLE_SECONDS = 0.1  # calls are repeated to fill this, so that the first one's launch delay fades


def sample_in_turns(
    subject: str, calls: dict[str, Call], rounds: int, device: torch.device, progress: Callable[[str], None]
) -> dict[str, list[float]]:
    """Milliseconds per call in each round. Taking turns shares the clock's drift among all."""
    progress(f"{subject}: warming up")
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = math.ceil(SAMPLE_SECONDS / _slowest_seconds(call, 1, device))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        progress(f"{subject}: timing, round {index + 1} of {rounds}")
        for name, call in calls.items():
            samples[name].append(_slowest_seconds(call, repeats[name], device) * 1e3)
    return samples


def largest(value: float, device: torch.device) -> float:
    """The largest of the ranks' values."""
    tensor = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def _slowest_seconds(call: Call, repeats: int, device: torch.device) -> float:
    largest(0, device)  # a barrier for hosts and devices
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return largest((time.perf_counter() - start) / repeats, device)
