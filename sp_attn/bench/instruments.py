"""Peak memory, profiler traces, and a record of the machine."""

import os
import platform
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

MIB = 2**20

Call = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def spread(samples: Sequence[float]) -> float:
    """The samples' range as a share of their median."""
    return (max(samples) - min(samples)) / statistics.median(samples)


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most tensor memory live at once during `call`, its results included, above what was live before."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but tells the profiler of each allocation and release.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or every rank logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def write_trace(path: Path, calls: Iterable[tuple[str, Call]], device: torch.device) -> None:
    """Write a Chrome trace of the calls. Each runs twice under its label: read the second."""
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
    with profile(activities=activities, acc_events=True) as profiler:
        for label, call in calls:
            for _ in range(2):
                with record_function(label):
                    call()
            synchronize(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))


def describe_machine(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    return {"device": name, "torch": str(torch.__version__)}
