"""A job's contenders, timed in turns."""

import copy
import random
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.replay.report import markdown_table
from benchmarks.replay.timing import SAMPLE_MS, steady_sample, time_calls
from sp_attn.bench.instruments import Call, spread

ONE_GPU, OURS, DIFFUSERS = "one GPU", "sp_attn", "diffusers' own"
ANY_SETTING = ""  # of a contender that all settings are compared with
_KERNELS_SHOWN = 20


class Stage(NamedTuple):
    """What all jobs of a run share."""

    device: torch.device
    layers: int | None  # in place of each job's own number

    @property
    def on_gpu(self) -> bool:
        """Without one, models are tiny and nothing is compiled or captured, to try the harness."""
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    @property
    def graph_choices(self) -> tuple[bool, ...]:
        return (False, True) if self.on_gpu else (False,)

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


@dataclass
class Contender:
    """Several may share a setting and a name. The fastest of them stands for it."""

    setting: str
    name: str
    call: Call
    steps: int = 1  # that one call makes
    seconds_of_last_call: Callable[[], float] | None = None  # where only a part of a call counts
    samples: list[float] = field(default_factory=list)  # seconds a step

    @property
    def ms(self) -> float:
        return statistics.median(self.samples) * 1e3


def twin_of(model: nn.Module) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def group_of_one() -> Any:
    return dist.new_group([dist.get_rank()])


def run_contest(entrants: Iterable[Contender], rounds: int, device: torch.device) -> list[Contender]:
    contenders, rough_seconds = [], {}
    for contender in entrants:
        print(f"warming {contender.setting}: {contender.name}", file=sys.stderr, flush=True)
        contender.call()
        rough_seconds[id(contender)] = time_calls(contender.call, 1, device).seconds
        contenders.append(contender)
    # A call's clock depends on the load before it, so they come in a new order each round.
    order = random.Random(0)
    for _ in range(rounds):
        for contender in order.sample(contenders, len(contenders)):
            seconds = steady_sample(contender.call, rough_seconds[id(contender)], SAMPLE_MS, device).seconds
            if contender.seconds_of_last_call:
                seconds = contender.seconds_of_last_call()
            contender.samples.append(seconds / contender.steps)
    return contenders


def table(contenders: list[Contender]) -> str:
    def fastest(setting: str, name: str) -> Contender | None:
        entered = [each for each in contenders if each.name == name and each.setting in (setting, ANY_SETTING)]
        return min(entered, key=lambda each: each.ms, default=None)

    others = list(dict.fromkeys(each.name for each in contenders if each.name != ONE_GPU))
    rows = []
    for setting in dict.fromkeys(each.setting for each in contenders if each.name == OURS):
        alone = fastest(setting, ONE_GPU)
        assert alone is not None
        row = [setting, _time_cell(alone)]
        for name in others:
            other = fastest(setting, name)
            row += [_time_cell(other), f"{alone.ms / other.ms:.2f}"] if other else ["failed", ""]
        rows.append(row)
    columns = [title for name in others for title in (f"{name}, ms", "Times one GPU")]
    return markdown_table(["Setting", "One GPU, ms (spread)", *columns], rows)


def _time_cell(contender: Contender) -> str:
    return f"{contender.ms:.4g} ({spread(contender.samples):.0%})"


def costliest_kernels(contender: Contender) -> str:
    """Of one call. Messages run beside the other kernels, so the sum may exceed the call's time."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        contender.call()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.key_averages() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda event: -event.device_time_total)

    def row(name: str, events: list[Any]) -> list[str]:
        launches, micros = sum(event.count for event in events), sum(event.device_time_total for event in events)
        return [name, f"{launches / contender.steps:.4g}", f"{micros / 1e3 / contender.steps:.4g}"]

    rows = [row(event.key[:100], [event]) for event in kernels[:_KERNELS_SHOWN]]
    return markdown_table([f"Kernels, {contender.setting}", "Launches", "ms"], [*rows, row("all", kernels)])
