"""Timing of calls on the device and on the host, and their capture in CUDA graphs."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

from sp_attn.bench.instruments import Call

SAMPLE_MS = 15  # shorter calls are repeated to fill this
LONG_CALL_SECONDS = 0.1
HEAD_START_SECONDS = 1e-3
_NOMINAL_CLOCK_HZ = 1.8e9


class Sample(NamedTuple):
    """Per call."""

    seconds: float
    host_seconds: float


def stall(seconds: float) -> None:
    """Keep the current stream busy for roughly this long, so that the host can queue work behind it."""
    torch.cuda._sleep(int(seconds * _NOMINAL_CLOCK_HZ))


def time_calls(call: Call, repeats: int, device: torch.device, lead_in: Call | None = None) -> Sample:
    """Time calls made back to back. On a GPU the clock starts when the work of `lead_in` ends."""
    if device.type != "cuda":
        seconds = _host_seconds(call, repeats)
        return Sample(seconds, seconds)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if lead_in is not None:
        lead_in()
    start.record()
    host_seconds = _host_seconds(call, repeats)
    end.record()
    torch.cuda.synchronize()
    return Sample(start.elapsed_time(end) / 1e3 / repeats, host_seconds)


def steady_sample(call: Call, rough_seconds: float, sample_ms: int, device: torch.device) -> Sample:
    """Time a call as it runs in a loop, where the host is ahead of the device unless it cannot keep up."""
    repeats = math.ceil(sample_ms / 1e3 / rough_seconds)
    # One more call is the exact lead-in, and also sets the clock by its own load. A long call does that itself.
    lead_in = call if rough_seconds < LONG_CALL_SECONDS else partial(stall, HEAD_START_SECONDS)
    return time_calls(call, repeats, device, lead_in)


def _host_seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graph_capturer() -> Callable[[Call], Call]:
    """A function that captures a call and returns its replay. The graphs share memory: run one at a time."""
    pool = torch.cuda.graph_pool_handle()
    graphs = []  # failed ones too: a pool whose last graph is gone cannot be captured into again

    def capture(call: Call) -> Call:
        graph = torch.cuda.CUDAGraph()
        graphs.append(graph)
        torch.cuda.synchronize()
        # Not torch.cuda.graph, which stays on the capture stream when a capture fails.
        with torch.cuda.stream(_capture_stream()):
            call()  # libraries set up per-stream state on first use, which a capture forbids
            torch.cuda.synchronize()
            graph.capture_begin(pool=pool)
            try:
                call()
            finally:
                graph.capture_end()
        return graph.replay

    return capture
