"""Check and time one workload. Every rank runs all of this and gets the same results."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sp_attn import UnsupportedError
from sp_attn.bench.check import ERROR_LIMITS, Reference
from sp_attn.bench.instruments import MIB, Call, peak_bytes, spread, synchronize, write_trace
from sp_attn.bench.variants import ONE_DEVICE, BoundVariant, Variant, run_step
from sp_attn.bench.workloads import Workload

SAMPLE_SECONDS = 0.1  # calls are repeated to fill this, so that the first one's launch delay fades
_FUSED_SDPA = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@dataclass(frozen=True)
class Benchmark:
    device: torch.device
    rank_zero_alone: dist.ProcessGroup
    backend: str
    rank_check: bool
    rounds: int
    trace_folder: Path | None
    progress: Callable[[str], None]

    def run(self, workload: Workload, variants: Sequence[Variant]) -> dict[str, Any]:
        inputs = workload.random_inputs(workload.tokens, self.device)
        for tensor in inputs:
            dist.broadcast(tensor, src=0)  # one seed gives other numbers on another model of GPU
        self.progress(f"{workload.name}: computing the reference")
        reference = Reference(workload, inputs)

        rows: dict[str, dict[str, Any]] = {}
        calls: dict[str, Call] = {}
        for variant in variants:
            name = f"{variant.label}/{variant.layout}"
            self.progress(f"{workload.name}: checking {name}")
            rows[name] = {"strategy": variant.label, "layout": variant.layout}
            try:
                rows[name] |= self._check(workload, variant, reference)
            except UnsupportedError as refusal:
                rows[name] |= {"status": "refused", "reason": str(refusal)}
                continue
            bound = BoundVariant(variant, workload, backend=self.backend, check=self.rank_check)
            calls[name] = partial(bound.step, *(bound.layout.shard(x) for x in inputs))
        del reference

        result: dict[str, Any] = {
            "workload": asdict(workload),
            "one_device": None,
            "rows": list(rows.values()),
        }
        if not calls:
            return result
        one_device_calls = self._one_device_calls(workload, inputs)
        samples = self._sample_in_turns(workload, calls | one_device_calls)
        one_device_ms, kernel = min((statistics.median(samples[name]), name) for name in one_device_calls)
        result["one_device"] = {"kernel": kernel, "ms": one_device_ms}
        ranks = dist.get_world_size()
        for name, call in calls.items():
            ms = statistics.median(samples[name])
            rows[name] |= {
                "ms": ms,
                "spread": spread(samples[name]),
                "tflops_per_device": workload.flops / ranks / ms / 1e9,
                "efficiency": one_device_ms / ranks / ms,
                "peak_mib": self._largest(peak_bytes(call, self.device)) / MIB,
            }
        if self.trace_folder is not None:
            path = self.trace_folder / f"{workload.name}-rank{dist.get_rank()}.json"
            write_trace(path, calls.items(), self.device)
        return result

    def _check(self, workload: Workload, variant: Variant, reference: Reference) -> dict[str, Any]:
        bound = BoundVariant(variant, workload, backend=self.backend)
        shards = [bound.layout.shard(x) for x in reference.inputs]
        error = self._largest(reference.error(bound.step(*shards), bound.layout.positions()))
        return {
            "status": "ok" if error <= ERROR_LIMITS[workload.dtype] else "wrong",
            "error": error if math.isfinite(error) else None,
            "plan": bound.plan(*shards[:3]),
        }

    def _one_device_calls(self, workload: Workload, inputs: Sequence[Tensor]) -> dict[str, Call]:
        """The whole sequence on rank 0, while the other ranks idle."""
        calls: dict[str, Call] = {"sp_attn": _idle, "sdpa": _idle}
        sdpa_runs = False
        if dist.get_rank() == 0:
            alone = BoundVariant(ONE_DEVICE, workload, self.rank_zero_alone, check=False)
            calls["sp_attn"] = partial(alone.step, *inputs)
            calls["sdpa"] = partial(run_step, partial(_fused_sdpa, causal=workload.causal), *inputs)
            sdpa_runs = workload.has_dense_mask and _has_fused_kernel(calls["sdpa"])
        if not self._largest(sdpa_runs):
            del calls["sdpa"]
        return calls

    def _sample_in_turns(self, workload: Workload, calls: dict[str, Call]) -> dict[str, list[float]]:
        """Milliseconds per call in each round. Taking turns shares the clock's drift among all."""
        self.progress(f"{workload.name}: warming up")
        repeats = {}
        for name, call in calls.items():
            call()
            repeats[name] = math.ceil(SAMPLE_SECONDS / self._slowest_seconds(call, 1))
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for index in range(self.rounds):
            self.progress(f"{workload.name}: timing, round {index + 1} of {self.rounds}")
            for name, call in calls.items():
                samples[name].append(self._slowest_seconds(call, repeats[name]) * 1e3)
        return samples

    def _slowest_seconds(self, call: Call, repeats: int) -> float:
        self._largest(0)  # a barrier for hosts and devices
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize(self.device)
        return self._largest((time.perf_counter() - start) / repeats)

    def _largest(self, value: float) -> float:
        """The largest of the ranks' values."""
        tensor = torch.tensor([value], dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()


def _idle() -> None:
    pass


def _fused_sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(_FUSED_SDPA, set_priority=True):
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2)


def _has_fused_kernel(sdpa_call: Call) -> bool:
    try:
        sdpa_call()
    except RuntimeError:  # SDPA's only way to say so; its unfused path would build tokens x tokens
        return False
    return True
