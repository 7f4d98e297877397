"""Measure the wire itself, so that every result carries evidence of how well the model was kept."""

import statistics
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.replay import kernels
from benchmarks.replay.links import LINKS, NODE_SIZE
from benchmarks.replay.timing import graph_capturer, stall, time_calls
from benchmarks.replay.wire import Wire
from benchmarks.replay.world import ReplayWorld, Traffic, replay_world
from sp_attn.bench.instruments import MIB, Call

_KERNEL_SHAPE = (1, 8_192, 16, 128)  # fills every SM for longer than the large message lasts
_MESSAGES = {"small": ("nvlink", 1 * MIB), "large": ("nvlink", 128 * MIB), "large_ib": ("ib", 16 * MIB)}


def check_wire(wire: Wire, device: torch.device, graphs: bool) -> dict[str, float | str]:
    """Microseconds, modelled and measured, of lone all-to-alls, and of a kernel alone and beside one."""
    kernel_name, kernel = _attention_kernel(device)
    result: dict[str, float | str] = {"kernel": kernel_name}
    with replay_world(NODE_SIZE, wire) as world:
        calls: dict[str, Call] = {"kernel": kernel}
        for name, (link, size) in _MESSAGES.items():
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
            calls[name] = partial(_exchange, world, link, buffer)
            world.traffic = Traffic()
            calls[name]()
            result[f"{name}_modelled_us"] = world.traffic.link_seconds * 1e6
        calls["kernel_beside_large"] = partial(calls["large"], meanwhile=kernel)  # type: ignore[call-arg]
        if graphs:
            capture = graph_capturer()
            calls = {name: capture(call) for name, call in calls.items()}
        lead_in = partial(stall, 3e-3)
        rounds = [{name: time_calls(call, 8, device, lead_in) for name, call in calls.items()} for _ in range(3)]

    for name in calls:
        result[f"{name}_us"] = statistics.median(samples[name].seconds for samples in rounds) * 1e6
    result["message_host_us"] = statistics.median(samples["large"].host_seconds for samples in rounds) * 1e6
    return result


def _exchange(world: ReplayWorld, link: str, buffer: Tensor, meanwhile: Call | None = None) -> None:
    world.links = LINKS[link]
    work = dist.all_to_all_single(buffer, buffer, async_op=True)
    if meanwhile is not None:
        meanwhile()
    work.wait()


def _attention_kernel(device: torch.device) -> tuple[str, Call]:
    """FA3 where it runs, and its name for the report."""
    q = torch.randn(_KERNEL_SHAPE, dtype=torch.bfloat16, device=device)
    fa3 = partial(kernels.fa3_forward, q, q, q, False)
    try:
        fa3()
    except (ImportError, RuntimeError):  # no FA3, or no Hopper GPU
        heads_first = q.transpose(1, 2)
        return "sdpa", partial(scaled_dot_product_attention, heads_first, heads_first, heads_first)
    return "fa3", fa3
