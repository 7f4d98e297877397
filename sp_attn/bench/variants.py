"""The ways sp_attn is run on a workload: a strategy, its degree and a layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import sp_attn
from sp_attn.bench.workloads import Workload
from sp_attn.call.options import STRATEGIES
from sp_attn.plan.model import strategy_label

LAYOUTS = ("contiguous", "zigzag", "balanced")

# (q, k, v) -> (out,), or (q, k, v, dout) -> (out, dq, dk, dv); all [batch, tokens, heads, head_dim]
Step = Callable[..., tuple[Tensor, ...]]


def run_step(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None = None
) -> tuple[Tensor, ...]:
    """A `Step` of any differentiable attention function."""
    if dout is None:
        return (attend(q, k, v),)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return (out.detach(), *torch.autograd.grad(out, leaves, dout))


@dataclass(frozen=True)
class Variant:
    strategy: str
    layout: str
    ulysses_degree: int | None = None

    @property
    def label(self) -> str:
        return strategy_label(self.strategy, self.ulysses_degree)


ONE_DEVICE = Variant("auto", "contiguous")


class BoundVariant:
    """A variant's module and layout for one workload and group.

    `package` may be another copy of sp_attn. `options` go to its `SPAttention`.
    """

    def __init__(
        self,
        variant: Variant,
        workload: Workload,
        group: ProcessGroup | None = None,
        package: ModuleType = sp_attn,
        **options: Any,
    ) -> None:
        if variant.layout == "balanced":
            self.layout = package.Layout.balanced(workload.cu_seqlens or (0, workload.tokens), group)
        else:
            self.layout = getattr(package.Layout, variant.layout)(workload.tokens, group)
        attention = package.SPAttention(
            group,
            strategy=variant.strategy,
            ulysses_degree=variant.ulysses_degree,
            causal=workload.causal,
            window_size=workload.window_size,
            **options,
        )
        arguments: dict[str, Any] = {"layout": self.layout, "cu_seqlens": workload.cu_seqlens}
        self.step: Step = partial(run_step, partial(attention, **arguments))
        self._explain = partial(attention.explain, **arguments)
        self._backward = workload.backward

    def plan(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        """What the library chose for these shards. Collective, like a call."""
        plan = self._explain(*(x.detach().requires_grad_(self._backward) for x in (q, k, v)))
        return {
            "strategy": plan.strategy,
            "ulysses_degree": plan.ulysses_degree,
            "backend": plan.backend,
            "backward_backend": plan.backward_backend if self._backward else None,
            "predicted_ms": plan.predicted_seconds * 1e3,
        }


def plan_summary(plan: dict[str, Any]) -> str:
    kernels = dict.fromkeys(filter(None, (plan["backend"], plan["backward_backend"])))
    return f"{strategy_label(plan['strategy'], plan['ulysses_degree'])} on {'+'.join(kernels)}"


def list_variants(
    workload: Workload, world_size: int, strategies: Sequence[str] = STRATEGIES, layout: str | None = None
) -> list[Variant]:
    """Each strategy on the layouts that suit it, or on `layout`; hybrid at each degree that is a true mix."""
    hybrid_degrees = [degree for degree in range(2, world_size) if world_size % degree == 0]
    variants = []
    for strategy in dict.fromkeys(strategies):
        degrees: Sequence[int | None] = hybrid_degrees if strategy == "hybrid" else (None,)
        layouts = [layout] if layout else _suitable_layouts(workload, strategy)
        variants += [Variant(strategy, name, degree) for degree in degrees for name in layouts]
    return variants


def _suitable_layouts(workload: Workload, strategy: str) -> list[str]:
    if strategy == "ulysses":
        return ["contiguous"]
    if workload.cu_seqlens is not None:
        even_work = "balanced"
    elif workload.causal and workload.window is None:
        even_work = "zigzag"
    else:
        return ["contiguous"]
    return ["contiguous", even_work] if strategy == "auto" else [even_work]
