"""What a contender is, and sp_attn's own: on all ranks, and on the whole sequence beside bare kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.replay import kernels
from benchmarks.replay.checkouts import OURS, Checkout
from sp_attn import Links, Quantization
from sp_attn.bench.variants import ONE_DEVICE, BoundVariant, Step, Variant, list_variants
from sp_attn.bench.workloads import Workload


@dataclass(frozen=True)
class Seat:
    """A contender set up on one rank."""

    step: Step
    positions: Tensor  # the tokens that this rank holds
    heads_first: bool = False  # it wants its inputs stored as [batch, heads, tokens, head_dim]
    plan: Callable[[Tensor, Tensor, Tensor], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Contender:
    name: str
    # Sets up the default group's current rank. Raises UnsupportedError for what the contender does not offer.
    seat: Callable[[Links], Seat]
    checkout: Checkout | None = None  # None for another library, or a bare kernel
    sends_bare_fp8: bool = False  # its q, k and v travel without scales


def own_contenders(
    workload: Workload, world_size: int, layout: str | None = None, checkout: Checkout = OURS
) -> list[Contender]:
    return [
        Contender(
            name=f"{checkout.name}/{variant.label}/{variant.layout}",
            seat=partial(_own_seat, checkout, workload, variant),
            checkout=checkout,
        )
        for variant in list_variants(workload, world_size, layout=layout)
    ]


def quantized_contenders(
    workload: Workload, world_size: int, layout: str | None, quantization: Quantization
) -> list[Contender]:
    name = f"{OURS.name}-{quantization.kernel or 'none'}-{quantization.exchange or 'none'}"
    return [
        Contender(
            name=f"{name}/{variant.label}/{variant.layout}",
            seat=partial(_own_seat, OURS, workload, variant, quantization=quantization),
            checkout=OURS,
            sends_bare_fp8=quantization.kernel == "fp8" and workload.cu_seqlens is None,
        )
        for variant in list_variants(workload, world_size, layout=layout)
    ]


def _own_seat(
    checkout: Checkout, workload: Workload, variant: Variant, links: Links, alone: bool = False, **options: Any
) -> Seat:
    # A group per seat: what a library remembers about a group must not pass from one rank to another.
    group = dist.new_group([dist.get_rank()] if alone else None)
    bound = BoundVariant(variant, workload, group, checkout.package, **checkout.options(links), **options)
    return Seat(bound.step, bound.layout.positions(), plan=bound.plan)


def single_device_contenders(workload: Workload, device: torch.device) -> list[Contender]:
    """Every way at hand to run the whole sequence; efficiency is measured against the fastest."""
    steps: dict[str, Step] = {}
    if workload.has_dense_mask:
        steps["fa3+cudnn" if workload.backward else "fa3"] = partial(_fa3_step, workload.causal)
        steps["cudnn"] = partial(_cudnn_step, workload.causal)
    elif workload.cu_seqlens and workload.window is None and not workload.backward and device.type == "cuda":
        lengths = [end - start for start, end in pairwise(workload.cu_seqlens)]
        cu_seqlens = torch.tensor([0, *lengths * workload.batch], device=device).cumsum(0, dtype=torch.int32)
        steps["fa3"] = partial(_fa3_packed_step, cu_seqlens, max(lengths), workload.causal)
    bare = [Contender(name, partial(_bare_seat, step, workload.tokens)) for name, step in steps.items()]
    return [*bare, Contender(OURS.name, partial(_own_seat, OURS, workload, ONE_DEVICE, alone=True))]


def _bare_seat(step: Step, tokens: int, _links: Links) -> Seat:
    return Seat(step, torch.arange(tokens))


def _fa3_step(causal: bool, q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None = None) -> tuple[Tensor, ...]:
    out, lse = kernels.fa3_forward(q, k, v, causal)
    if dout is None:
        return (out,)
    return (out, *kernels.cudnn_backward_tokens_first(dout, q, k, v, out, lse, causal))


def _cudnn_step(causal: bool, q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None = None) -> tuple[Tensor, ...]:
    out, lse = kernels.cudnn_forward_tokens_first(q, k, v, causal)
    if dout is None:
        return (out,)
    return (out, *kernels.cudnn_backward_tokens_first(dout, q, k, v, out, lse, causal))


def _fa3_packed_step(
    cu_seqlens: Tensor, longest: int, causal: bool, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, ...]:
    out = kernels.fa3_packed_forward(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens, longest, causal)
    return (out.view_as(q),)
