"""Host time of a warm call: against the bare kernel on one rank, and with and without `check` under torchrun.

    python -m benchmarks.host_time
    torchrun --nproc-per-node 8 -m benchmarks.host_time

Tensors are tiny, so the device is never the limit. On several ranks each holds a document of its own, so the check
is all that they exchange. "The check alone" is one meeting of ranks that arrive together.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.replay import kernels
from sp_attn import Layout, SPAttention
from sp_attn.bench.instruments import describe_machine
from sp_attn.bench.world import init_world
from sp_attn.comm import agreement
from sp_attn.comm.group import GroupRef

TOKENS, ROUNDS, CALLS = 16, 15, 40


def median_microseconds(calls: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            torch.get_device_module(device).synchronize()
            call()  # a checked call also brings the ranks into step
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def exchange(message: torch.Tensor, reply: torch.Tensor) -> None:
    """What a message costs the host, to set against replay's stand-in."""
    dist.all_to_all_single(reply, message, [1], [1], async_op=True).wait()


def meetings() -> dict[str, Callable[[], object]]:
    """The check as a warm call makes it, with a claim that is remembered."""
    group, claim = GroupRef(None).resolve(), agreement.Claim({"heads": "2"})
    steps = itertools.count()

    def meet(claim: agreement.Claim, shared: tuple[int, ...] | None = None) -> None:
        with agreement.one_at_a_time(group):
            agreement.agree(group, claim, shared, None)

    return {
        "the check alone": partial(meet, claim),
        "  with a tag": lambda: meet(claim.extended({"tag": agreement.printed(next(steps))})),
        "  with unequal lengths": partial(meet, claim, (group.rank, group.rank)),
    }


def main() -> None:
    device = init_world(timeout_s=120)
    size = dist.get_world_size()
    q, k, v = torch.randn(3, 1, TOKENS, 2, 128, dtype=torch.bfloat16, device=device)
    layout, documents = Layout.contiguous(size * TOKENS), list(range(0, size * TOKENS + 1, TOKENS))
    calls: dict[str, Callable[[], object]]
    if size > 1:
        modules = {f"check={check}": SPAttention(strategy="ring", check=check) for check in (False, True)}
        calls = {name: partial(module, q, k, v, layout, cu_seqlens=documents) for name, module in modules.items()}
        calls |= meetings()
    else:
        fused = "cudnn" if device.type == "cuda" else "CPU SDPA"
        calls = {"bare fa3": partial(kernels.fa3_forward, q, k, v, False)} if device.type == "cuda" else {}
        calls |= {
            f"bare {fused}": partial(
                kernels.cudnn_forward, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), False
            ),
            f"{fused} with transposes": partial(kernels.cudnn_forward_tokens_first, q, k, v, False),
            "one all-to-all": partial(exchange, q, torch.empty_like(q)),
        }
        for backend in ("fa3", "cudnn") if device.type == "cuda" else ("auto",):
            calls[f"SPAttention on {backend}"] = partial(SPAttention(backend=backend), q, k, v, layout)
    results = median_microseconds(calls, device)
    if dist.get_rank() == 0:
        print(f"Host time per call on {size} rank(s), {describe_machine(device)['device']}")
        if size > 1:
            print(f"The check sees {agreement.node_count(GroupRef(None).resolve())} node(s)")
        for name, microseconds in results.items():
            print(f"{name:26}{microseconds:8.1f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
