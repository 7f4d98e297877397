"""Check and time one workload. Every rank runs all of this and gets the same results."""

import math
import statistics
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

from sp_attn import Links, Quantization, UnsupportedError
from sp_attn.bench.check import Reference, error_limit
from sp_attn.bench.instruments import MIB, Call, peak_bytes, spread, write_trace
from sp_attn.bench.timing import largest, sample_in_turns
from sp_attn.bench.variants import ONE_DEVICE, BoundVariant, Variant, run_step
from sp_attn.bench.workloads import Workload

_FUSED_SDPA = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@dataclass(frozen=True)
class Benchmark:
    device: torch.device
    rank_zero_alone: dist.ProcessGroup
    backend: str
    links: Links
    rank_check: bool
    rounds: int
    trace_folder: Path | None
    progress: Callable[[str], None]
    quantization: Quantization | None = None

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
            bound = self._bound(variant, workload, self.rank_check)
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
        samples = sample_in_turns(workload.name, calls | one_device_calls, self.rounds, self.device, self.progress)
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
                "peak_mib": largest(peak_bytes(call, self.device), self.device) / MIB,
            }
        if self.trace_folder is not None:
            path = self.trace_folder / f"{workload.name}-rank{dist.get_rank()}.json"
            write_trace(path, calls.items(), self.device)
        return result

    def _bound(self, variant: Variant, workload: Workload, check: bool) -> BoundVariant:
        return BoundVariant(
            variant, workload, backend=self.backend, links=self.links, quantization=self.quantization, check=check
        )

    def _check(self, workload: Workload, variant: Variant, reference: Reference) -> dict[str, Any]:
        bound = self._bound(variant, workload, check=True)
        shards = [bound.layout.shard(x) for x in reference.inputs]
        error = largest(reference.error(bound.step(*shards), bound.layout.positions()), self.device)
        return {
            "status": "ok" if error <= error_limit(workload, self.quantization) else "wrong",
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
        if not largest(sdpa_runs, self.device):
            del calls["sdpa"]
        return calls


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
