"""Timing of calls on the device and on the host, and their capture in CUDA graphs."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch

from sp_attn.bench.instruments import Call

SAMPLE_MS = 15  # shorter calls are repeated to fill this
LONG_CALL_SECONDS = 0.1
HEAD_START_SECONDS = 1e-3
_NOMINAL_CLOCK_HZ = 1.8e9
_MOST_CALLS_QUEUED = 3  # with more, a launch may have to wait for room in CUDA's queue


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
        seconds = statistics.mean(_host_times(call, repeats))
        return Sample(seconds, seconds)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if lead_in is not None:
        lead_in()
    start.record()
    host_times = _host_times(call, repeats)
    end.record()
    torch.cuda.synchronize()
    seconds = start.elapsed_time(end) / 1e3 / repeats
    return Sample(seconds, unblocked_host_seconds(host_times, seconds))


def unblocked_host_seconds(host_times: Sequence[float], device_seconds: float) -> float:
    """The median host time of the calls that were issued while few others were waiting for the device."""
    unblocked = []
    for earlier_calls, (seconds, ended_at) in enumerate(zip(host_times, accumulate(host_times), strict=True)):
        started_at = ended_at - seconds
        queued = 1 + earlier_calls - started_at / device_seconds  # the lead-in is one
        if queued > _MOST_CALLS_QUEUED:
            break
        unblocked.append(seconds)
    return statistics.median(unblocked)


def seconds_back_to_back(call: Call, repeats: int, device: torch.device) -> float:
    """The device's time for a short call, free of the host's: all launches are queued before the first runs."""
    call()
    lead_in = partial(stall, 2e-3)
    return statistics.median(time_calls(call, repeats, device, lead_in).seconds for _ in range(3))


def steady_sample(call: Call, rough_seconds: float, sample_ms: int, device: torch.device) -> Sample:
    """Time a call as it runs in a loop, where the host is ahead of the device unless it cannot keep up."""
    repeats = math.ceil(sample_ms / 1e3 / rough_seconds)
    # One more call is the exact lead-in, and also sets the clock by its own load. A long call does that itself.
    lead_in = call if rough_seconds < LONG_CALL_SECONDS else partial(stall, HEAD_START_SECONDS)
    return time_calls(call, repeats, device, lead_in)


def _host_times(call: Call, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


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
