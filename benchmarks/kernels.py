"""Kernel speed on one GPU: our own two kernels beside FA3, cuDNN and PyTorch's flash kernels.

Run `python -m benchmarks.kernels`. Inputs are bf16, only visible (query, key) pairs count as work, and a
backward counts as 2.5 forwards. Contenders take turns, since the GPU's clock drifts under load.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from sp_attn.backends import cudnn, fa3, hopper, torch_flash, triton
from sp_attn.backends.base import Backend, Capabilities, Feature, KernelParams
from sp_attn.backends.select import Choice, Needs, installed, objections
from sp_attn.bench.workloads import BACKWARD_COST
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block
from sp_attn.support.devices import arch_of

TOKENS = 16384
HEADS, KV_HEADS = 32, 8
CALLS_PER_TURN = 3


class Workload(NamedTuple):
    blocks: tuple[Block, ...]
    needs: Feature = Feature.NONE
    dims: tuple[int, int] = (128, 128)  # of q and of v


def documents(lengths: list[int]) -> tuple[Block, ...]:
    shuffled = random.Random(0).sample(lengths, len(lengths))
    return tuple(Block(a, b, a, b, *CAUSAL) for a, b in pairwise(accumulate(shuffled, initial=0)))


def square(band: tuple[int, int]) -> tuple[Block, ...]:
    return (Block(0, TOKENS, 0, TOKENS, *band),)


_PACKED_128K = {32768: 1, 16384: 2, 8192: 3, 4096: 4, 2048: 6, 1024: 8, 512: 8}
WORKLOADS = {
    "full": Workload(square(FULL)),
    "causal": Workload(square(CAUSAL)),
    "window-4k": Workload(square((4095, 0)), Feature.WINDOW),
    "packed-16k": Workload(documents([4096, 2048, 2048, 1500, 700, 539, 333, *[1024] * 3, *[512] * 4])),
    "packed-128k": Workload(documents([size for size, count in _PACKED_128K.items() for _ in range(count)])),
    "causal-key-mask": Workload(square(CAUSAL), Feature.BANDED_KEY_MASK),
    "causal-softcap": Workload(square(CAUSAL), Feature.SOFTCAP),
    "causal-dim-64": Workload(square(CAUSAL), dims=(64, 64)),
    "causal-dim-192": Workload(square(CAUSAL), dims=(192, 128)),
    "causal-dim-256": Workload(square(CAUSAL), dims=(256, 256)),
}


def installed_backends() -> list[Choice]:
    found = []
    for backend in (*hopper.BACKENDS, *triton.BACKENDS, *fa3.BACKENDS, *cudnn.BACKENDS, *torch_flash.BACKENDS):
        if "cuda" in backend.capabilities.devices:
            if isinstance(build := installed(backend), str):
                print(f"Left out: {backend.label} {build}")
            else:
                found.append(Choice(backend, build))
    return found


def can_run(capabilities: Capabilities, workload: Workload, device: torch.device, also: Feature) -> bool:
    needs = Needs("cuda", arch_of(device), torch.bfloat16, *workload.dims, workload.needs | also, grouped_heads=True)
    takes_blocks = len(workload.blocks) == 1 or capabilities.rules.batching != "single"
    return takes_blocks and not objections(capabilities, needs)


def parameters(dims: tuple[int, int], softcap: float = 0.0) -> KernelParams:
    device = torch.device("cuda", torch.cuda.current_device())
    return KernelParams(device, torch.bfloat16, 1, HEADS, KV_HEADS, *dims, dims[0] ** -0.5, softcap)


def random_inputs(tokens: int, params: KernelParams) -> list[torch.Tensor]:
    """q, k, v and dout."""
    dim, value_dim = params.head_dim, params.value_dim
    shapes = (HEADS, dim), (KV_HEADS, dim), (KV_HEADS, value_dim), (HEADS, value_dim)
    return [torch.randn(1, tokens, *shape, device=params.device, dtype=params.dtype) for shape in shapes]


def median_seconds(calls: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in calls}
    for turn in range(turns):
        # A kernel runs at higher clocks just after one that draws little power, so the order varies.
        for name, call in random.Random(turn).sample(list(calls.items()), len(calls)):
            start, stop = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            call()  # warms up, and keeps the GPU busy while the timed calls are queued
            start.record()
            for _ in range(CALLS_PER_TURN):
                call()
            stop.record()
            events[name].append(pair)
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(stop) for start, stop in pairs) / CALLS_PER_TURN / 1e3
        for name, pairs in events.items()
    }


def measure(workload: Workload, backends: list[Choice], turns: int) -> dict[str, dict[str, float]]:
    """TFLOP/s by direction and backend."""
    params = parameters(workload.dims, 50.0 if Feature.SOFTCAP in workload.needs else 0.0)
    tokens = workload.blocks[-1].q_stop
    q, k, v, dout = random_inputs(tokens, params)
    attended = torch.ones(tokens, dtype=torch.bool)
    key_mask = None
    if Feature.BANDED_KEY_MASK in workload.needs:
        attended[5::10] = False
        key_mask = attended.to(params.device)[None, None]
    before = [0, *attended.cumsum(0).tolist()]
    spans = (block.visible(row) for block in workload.blocks for row in range(block.q_start, block.q_stop))
    teraflop = 2 * HEADS * sum(workload.dims) * sum(before[stop] - before[first] for first, stop in spans) / 1e12

    forwards: dict[str, Callable[[], object]] = {}
    backwards: dict[str, Callable[[], object]] = {}
    for backend, capabilities in backends:
        name = backend.name
        if name not in forwards and can_run(capabilities, workload, params.device, Feature.NONE):
            kernel = backend.kernel(workload.blocks, params)
            out, lse = kernel.forward(q, k, v, key_mask)
            forwards[name] = partial(kernel.forward, q, k, v, key_mask)
            if can_run(capabilities, workload, params.device, Feature.BACKWARD):
                backwards[name] = partial(kernel.backward, dout, q, k, v, out, lse, key_mask)
    return {
        direction: {name: work / seconds for name, seconds in median_seconds(calls, turns).items()}
        for direction, calls, work in (
            ("forward", forwards, teraflop),
            ("backward", backwards, BACKWARD_COST * teraflop),
        )
    }


def host_microseconds(call: Callable[[], object]) -> float:
    samples = []
    for _ in range(51):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def print_host_times(backend: Backend) -> None:
    params = parameters((128, 128))
    q, k, v, dout = random_inputs(256, params)
    kernel = backend.kernel(documents([256]), params)
    out, lse = kernel.forward(q, k, v, None)
    calls: dict[str, Callable[[], object]] = {
        "forward launch": partial(kernel.forward, q, k, v, None),
        "backward launch": partial(kernel.backward, dout, q, k, v, out, lse, None),
    }
    for label, call in calls.items():
        print(f"{backend.name} host time, {label}: {host_microseconds(call):.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=11, help="timings per contender, of which the median counts")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")

    backends, device = installed_backends(), torch.device("cuda", torch.cuda.current_device())
    names = list(dict.fromkeys(choice.backend.name for choice in backends))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {HEADS}/{KV_HEADS} heads, TFLOP/s")
    print(f"{'':26}" + "".join(f"{name:>8}" for name in names))
    for label in arguments.workloads:
        for direction, rates in measure(WORKLOADS[label], backends, arguments.turns).items():
            cells = (f"{rates[name]:8.0f}" if name in rates else f"{'-':>8}" for name in names)
            print(f"{label:17}{direction:9}" + "".join(cells))
    for backend, capabilities in backends:
        if backend.name in ("hopper", "triton") and can_run(
            capabilities, WORKLOADS["causal"], device, Feature.BACKWARD
        ):
            print_host_times(backend)


if __name__ == "__main__":
    main()
