"""Measure the wire itself, so that every result carries evidence of how well the model was kept."""

import statistics
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.replay import kernels
from benchmarks.replay.links import NVLINK
from benchmarks.replay.timing import graph_capturer, stall, time_calls
from benchmarks.replay.wire import Wire
from sp_attn.bench.instruments import MIB, Call

_KERNEL_SHAPE = (1, 8_192, 16, 128)  # fills every SM for longer than the large message lasts
_MESSAGE_BYTES = {"small": 1 * MIB, "large": 128 * MIB}


def check_wire(wire: Wire, device: torch.device, graphs: bool) -> dict[str, float | str]:
    """Microseconds, modelled and measured, of lone messages, and of a kernel alone and beside one."""

    def send(buffer: torch.Tensor, meanwhile: Call | None = None) -> None:
        wait = wire.transfer(NVLINK.latency + buffer.nbytes / NVLINK.bandwidth, [buffer])
        if meanwhile is not None:
            meanwhile()
        wait()

    q = torch.randn(_KERNEL_SHAPE, dtype=torch.bfloat16, device=device)
    kernel: Call = partial(kernels.fa3_forward, q, q, q, False)
    try:
        kernel()
    except (ImportError, RuntimeError):  # no FA3, or no Hopper GPU; the result names the kernel
        heads_first = q.transpose(1, 2)
        kernel = partial(scaled_dot_product_attention, heads_first, heads_first, heads_first)
        kernel_name = "sdpa"
    else:
        kernel_name = "fa3"

    buffers = {name: q.new_empty(size // q.itemsize) for name, size in _MESSAGE_BYTES.items()}
    calls: dict[str, Call] = {name: partial(send, buffer) for name, buffer in buffers.items()}
    calls |= {"kernel": kernel, "kernel_beside_large": partial(send, buffers["large"], kernel)}
    if graphs:
        capture = graph_capturer()
        calls = {name: capture(call) for name, call in calls.items()}

    lead_in = partial(stall, 3e-3)
    rounds = [{name: time_calls(call, 8, device, lead_in) for name, call in calls.items()} for _ in range(3)]
    result: dict[str, float | str] = {"kernel": kernel_name}
    for name in calls:
        result[f"{name}_us"] = statistics.median(samples[name].seconds for samples in rounds) * 1e6
    for name, size in _MESSAGE_BYTES.items():
        result[f"{name}_modelled_us"] = (NVLINK.latency + size / NVLINK.bandwidth) * 1e6
    result["message_host_us"] = statistics.median(samples["small"].host_seconds for samples in rounds) * 1e6
    return result
