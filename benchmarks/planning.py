"""Time the planning of fresh mixes of packed documents, as a training step needs it, on replayed ranks.

Run it as `python -m benchmarks.planning`. On a GPU it times whole calls, and without one `explain`.
"""

import argparse
import platform
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from benchmarks.replay.checkouts import Checkout, add_baseline_flag, chosen_checkouts
from benchmarks.replay.report import markdown_table
from benchmarks.replay.wire import make_wire
from benchmarks.replay.world import ReplayWorld, replay_world
from sp_attn import Layout
from sp_attn.bench.flags import positive_int
from sp_attn.bench.instruments import Call, describe_machine, synchronize
from sp_attn.bench.variants import Variant, run_step
from sp_attn.bench.workloads import Workload

RANKS = 8
MIX_DOCUMENTS = 200
WARM_UP_MIXES = 3  # they compile the kernels and fill the allocator's cache
VARIANTS = {
    "auto": Variant("auto", "balanced"),
    "ulysses": Variant("ulysses", "balanced"),
    "hybrid": Variant("hybrid", "balanced", ulysses_degree=4),
    "ring": Variant("ring", "balanced"),
    "gather": Variant("gather", "balanced"),
}


class MixTimes(NamedTuple):
    """The host's seconds."""

    layout: float
    first_call: float
    warm_call: float

    @property
    def added(self) -> float:
        return self.layout + self.first_call - self.warm_call


def long_tailed_mix(seed: int, documents: int) -> Workload:
    rng = random.Random(seed)
    boundaries = tuple(accumulate((int(rng.lognormvariate(6, 1.5)) + 1 for _ in range(documents)), initial=0))
    return Workload("mix", boundaries[-1], heads=32, kv_heads=8, causal=True, cu_seqlens=boundaries, backward=True)


@dataclass
class Planner:
    """Times one checkout's strategy on the ranks of a replay world."""

    world: ReplayWorld
    checkout: Checkout
    variant: Variant
    device: torch.device

    def __post_init__(self) -> None:
        self._modules: dict[int, tuple[Any, Any]] = {}

    def time(self, mix: Workload, rank: int, run_kernels: bool) -> MixTimes:
        group, attention = self._module_on(rank)
        start = time.perf_counter()
        layout = self.checkout.package.Layout.balanced(mix.cu_seqlens, group)
        layout_seconds = time.perf_counter() - start

        tokens = len(layout.positions())
        arguments = {"layout": layout, "cu_seqlens": mix.cu_seqlens}
        call: Call
        if run_kernels:
            call = partial(run_step, partial(attention, **arguments), *mix.random_inputs(tokens, self.device))
        else:
            one_value = torch.zeros((), dtype=torch.bfloat16, device=self.device, requires_grad=True)
            q, k, v, _ = (one_value.expand(shape) for shape in mix.input_shapes(tokens))
            call = partial(attention.explain, q, k, v, **arguments)
        first_seconds = self._host_seconds(call)
        return MixTimes(layout_seconds, first_seconds, self._host_seconds(call))

    def _module_on(self, rank: int) -> tuple[Any, Any]:
        """Pose as the rank. Its group and module serve all its mixes, as in a job."""
        self.world.rank = rank
        if rank not in self._modules:
            group = dist.new_group()
            attention = self.checkout.package.SPAttention(
                group,
                strategy=self.variant.strategy,
                ulysses_degree=self.variant.ulysses_degree,
                causal=True,
                **self.checkout.options(self.world.links),
            )
            self._modules[rank] = group, attention
        return self._modules[rank]

    def _host_seconds(self, call: Call) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def fresh_mix_rows(planners: Sequence[Planner], seeds: range) -> list[list[str]]:
    """The checkouts take each mix in turn, and the mixes take the ranks in turn."""
    samples: list[list[MixTimes]] = [[] for _ in planners]
    for seed in seeds:
        mix = long_tailed_mix(seed, MIX_DOCUMENTS)
        for planner, times in zip(planners, samples, strict=True):
            times.append(planner.time(mix, seed % RANKS, run_kernels=planner.device.type == "cuda"))
    rows = []
    for planner, times in zip(planners, samples, strict=True):
        timed = times[WARM_UP_MIXES:]
        columns = [*zip(*timed, strict=True), [mix.added for mix in timed]]
        medians = [f"{statistics.median(column) * 1e3:.2f}" for column in columns]
        rows.append([planner.variant.label, planner.checkout.name, *medians])
    return rows


def busiest_over_mean(world: ReplayWorld, mix: Workload) -> tuple[float, float]:
    """In causal work, and in tokens."""
    assert mix.cu_seqlens is not None
    layout = Layout.balanced(mix.cu_seqlens)
    boundaries = torch.tensor(mix.cu_seqlens)
    work, tokens = [], []
    for rank in range(RANKS):
        world.rank = rank
        positions = layout.positions()
        document_starts = boundaries[torch.bucketize(positions, boundaries, right=True) - 1]
        work.append(int((positions - document_starts + 1).sum()))
        tokens.append(len(positions))
    return max(work) / statistics.mean(work), max(tokens) / statistics.mean(tokens)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.planning", description=__doc__)
    add_baseline_flag(parser)
    parser.add_argument("--strategies", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="default: all")
    parser.add_argument("--mixes", type=positive_int, default=24, help="for each strategy (default: %(default)s)")
    parser.add_argument(
        "--most-documents", type=positive_int, default=100_000, help="in the one large mix (default: %(default)s)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    checkouts = chosen_checkouts(args.baseline)
    timed = "a call with its backward" if device.type == "cuda" else "`explain`, which builds no kernel's tables"
    print(f"## Log-normal documents on {RANKS} replayed ranks, 32/8 heads, causal, with gradients\n")
    print(f"{describe_machine(device)['device']}, Python {platform.python_version()}. The host's time for {timed}.\n")

    with replay_world(RANKS, make_wire(device)) as world:
        rows = []
        seeds = range(0)
        for strategy in dict.fromkeys(args.strategies):
            # No mix is used twice, so that no cache helps.
            seeds = range(seeds.stop, seeds.stop + WARM_UP_MIXES + args.mixes)
            planners = [Planner(world, checkout, VARIANTS[strategy], device) for checkout in checkouts]
            rows += fresh_mix_rows(planners, seeds)
        headings = ["Strategy", "Checkout", "Layout ms", "First call ms", "Warm call ms", "A fresh mix adds, ms"]
        print(f"### Medians of {args.mixes} fresh mixes of {MIX_DOCUMENTS} documents\n")
        print(markdown_table(headings, rows), end="\n\n")

        ratios = [busiest_over_mean(world, long_tailed_mix(seed, MIX_DOCUMENTS)) for seed in range(seeds.stop)]
        print(f"The busiest rank over the mean, in {len(ratios)} mixes:")
        for name, column in zip(("causal work", "tokens"), zip(*ratios, strict=True), strict=True):
            print(f"- {name}: median {statistics.median(column):.3f}, worst {max(column):.3f}")

        mix = long_tailed_mix(seeds.stop, args.most_documents)
        print(f"\n### {args.most_documents:,} documents, {mix.tokens:,} tokens, with `auto`\n", flush=True)
        for checkout in checkouts:
            times = Planner(world, checkout, VARIANTS["auto"], device).time(mix, RANKS // 2, run_kernels=False)
            print(f"- {checkout.name}: layout {times.layout:.2f} s, `explain` {times.first_call:.2f} s", flush=True)


if __name__ == "__main__":
    main()
