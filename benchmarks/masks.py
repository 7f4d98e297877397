"""Time five kinds of `Mask`: on one GPU beside compiled FlexAttention, and on replayed ranks of 8 over modelled nvlink.

Run `python -m benchmarks.masks`; docs/benchmark.md has the method. Without a GPU it runs tiny shapes beside SDPA, which
only exercises the harness.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import flex
from benchmarks.jobs.contest import OURS, Contender, costliest_kernels, group_of_one, run_contest
from benchmarks.mask_cases import CASES
from benchmarks.replay.links import NODE_SIZE
from benchmarks.replay.meetings import measure_meeting
from benchmarks.replay.report import markdown_table
from benchmarks.replay.wire import make_wire
from benchmarks.replay.world import ReplayWorld, first_middle_last, replay_world
from sp_attn import Layout, Mask, SPAttention
from sp_attn.backends.select import BACKEND_NAMES
from sp_attn.bench.check import ERROR_LIMITS
from sp_attn.bench.flags import positive_int
from sp_attn.bench.instruments import describe_machine, spread
from sp_attn.bench.workloads import BACKWARD_COST

FORWARD, WITH_BACKWARD = PASSES = "forward", "with backward"
FLEX = "Flex"
LAYOUTS = ("balanced", "contiguous")

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    scale: float  # of the masks' lengths
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    error_limit: float


ON_GPU = Shape(1, 32, 8, 128, torch.bfloat16, ERROR_LIMITS["bf16"])
ON_CPU = Shape(1 / 64, 8, 2, 16, torch.float32, ERROR_LIMITS["fp32"])


def attend(attention: Attention, inputs: Sequence[Tensor], with_backward: bool) -> list[Tensor]:
    """`inputs` are q, k, v and dout. Gives the output and, with a backward, dq, dk and dv."""
    *qkv, dout = inputs
    leaves = [x.detach().requires_grad_() for x in qkv] if with_backward else qkv
    out = attention(*leaves)
    return [out.detach(), *(torch.autograd.grad(out, leaves, dout) if with_backward else ())]


def difference(got: Tensor, expected: Tensor) -> float:
    """The worst token's, over its norm or the mean norm, whichever is larger. Both are [1, tokens, heads, dim]."""
    norms = expected.float().norm(dim=(2, 3))
    return ((got.float() - expected).norm(dim=(2, 3)) / norms.clamp(min=norms.mean())).max().item()


class MaskContest:
    """All contenders on one mask, timed in turns."""

    def __init__(self, name: str, args: argparse.Namespace, world: ReplayWorld, device: torch.device) -> None:
        self.name, self.args, self.world, self.device = name, args, world, device
        self.shape = shape = ON_GPU if device.type == "cuda" else ON_CPU
        self.mask, self.rule = CASES[name](shape.scale * args.scale, device)
        self.tokens = self.mask.q_len
        torch.manual_seed(0)
        heads = shape.heads, shape.kv_heads, shape.kv_heads, shape.heads
        self.inputs = [torch.randn(1, self.tokens, n, shape.head_dim, dtype=shape.dtype, device=device) for n in heads]
        self.alone: dict[tuple[str, str], Contender] = {}  # by library and pass
        self.split: dict[tuple[str, str], list[Contender]] = {}  # by strategy with layout, and pass: one for each rank
        self.ran_as: dict[tuple[str, str], str] = {}  # likewise
        self.differences: list[float] = []  # from Flex, of the output, dq, dk and dv

    def run(self) -> None:
        self._enter_alone()
        if self.args.skip != "replay":
            for strategy, layout, rank in product(self.args.strategies, self.args.layouts, self.args.ranks):
                self._enter_rank(strategy, layout, rank)
        entrants = [*self.alone.values(), *(each for ranks in self.split.values() for each in ranks)]
        run_contest(entrants, self.args.rounds, self.device)

    def _contender(self, name: str, timed: str, attention: Attention, inputs: Sequence[Tensor]) -> Contender:
        rank = self.world.rank

        def call() -> None:
            self.world.rank = rank
            attend(attention, inputs, timed == WITH_BACKWARD)

        return Contender(f"{self.name}, {name}, {timed}", name, call)

    def _enter_alone(self) -> None:
        ours = partial(SPAttention(group_of_one(), backend=self.args.backend), mask=self.mask)
        self.alone |= {(OURS, timed): self._contender(OURS, timed, ours, self.inputs) for timed in PASSES}
        if self.args.skip == "flex":
            return
        theirs = flex.attention_under(self.rule, self.tokens, self.device, self.args.flex_autotune)
        # With gradients in both passes, so that one compilation serves them.
        heads_first = [x.transpose(1, 2).contiguous().requires_grad_() for x in self.inputs[:3]]
        heads_first.append(self.inputs[3].transpose(1, 2).contiguous())
        self.alone |= {(FLEX, timed): self._contender(FLEX, timed, theirs, heads_first) for timed in PASSES}
        results = zip(attend(ours, self.inputs, True), attend(theirs, heads_first, True), strict=True)
        self.differences = [difference(got, expected.transpose(1, 2)) for got, expected in results]

    def _enter_rank(self, strategy: str, layout_name: str, rank: int) -> None:
        self.world.rank = rank
        group = dist.new_group()  # what is remembered about a group must not pass from one rank to another
        layout = _layout(layout_name, self.mask, group)
        module = SPAttention(group, strategy=strategy, backend=self.args.backend, links=self.world.links)
        attention = partial(module, layout=layout, mask=self.mask)
        shards = [layout.shard(x) for x in self.inputs]
        variant = f"{strategy}/{layout_name}"
        for timed in PASSES:
            contender = self._contender(f"{variant}, rank {rank}", timed, attention, shards)
            self.split.setdefault((variant, timed), []).append(contender)
            q, k, v = (x.detach().requires_grad_(timed == WITH_BACKWARD) for x in shards[:3])
            self.ran_as[variant, timed] = module.explain(q, k, v, layout, mask=self.mask).strategy

    def is_wrong(self) -> bool:
        return not all(value <= self.shape.error_limit for value in self.differences)  # NaN is wrong too

    def one_gpu_table(self) -> str:
        pairs = flex.visible_pairs(self.rule, self.tokens, self.device)
        teraflop = 4 * self.shape.head_dim * self.shape.heads * pairs / 1e12
        libraries = list(dict.fromkeys(library for library, _ in self.alone))
        forward = [self.alone[library, FORWARD].ms for library in libraries]
        both = [self.alone[library, WITH_BACKWARD].ms for library in libraries]
        backward = [whole - part for whole, part in zip(both, forward, strict=True)]
        rows = []
        for label, times, work in (("forward", forward, teraflop), ("backward", backward, BACKWARD_COST * teraflop)):
            cells = [f"{ms:.4g} ms, {work / ms * 1e3:.0f} TFLOP/s" for ms in times]
            rows.append([label, *cells, *(f"{ms / times[0]:.2f}" for ms in times[1:])])
        table = markdown_table(["One GPU", *libraries, *["Times as fast"] * (len(libraries) - 1)], rows)
        notes = f"{self.tokens:,} tokens, with {pairs / self.tokens**2:.0%} of the pairs visible."
        notes += f" Spread is at most {max(spread(each.samples) for each in self.alone.values()):.0%}."
        if self.differences:
            values = ", ".join(f"{value:.1e}" for value in self.differences)
            notes += f" Out, dq, dk and dv differ by {values}: {'WRONG' if self.is_wrong() else 'ok'}."
        return f"{notes}\n\n{table}"

    def ranks_table(self) -> str:
        rows = []
        for (variant, timed), ranks in self.split.items():
            ideal = min(each.ms for (_, its_pass), each in self.alone.items() if its_pass == timed) / NODE_SIZE
            slowest = _slowest(ranks)
            by_rank = " ".join(f"{each.ms:.3g}" for each in ranks)
            figures = [f"{ideal:.3g}", by_rank, f"{spread(slowest.samples):.0%}", f"{ideal / slowest.ms:.1%}"]
            rows.append([variant, timed, self.ran_as[variant, timed], *figures])
        titles = ["Pass", "Ran as", "Ideal ms", "ms by rank", "Spread", "Efficiency"]
        return markdown_table([f"{NODE_SIZE} ranks, modelled", *titles], rows)

    def profiles(self) -> list[str]:
        shown = [self.alone[OURS, WITH_BACKWARD]]
        for timed in PASSES if self.split else ():
            slowest = [_slowest(ranks) for (_, its_pass), ranks in self.split.items() if its_pass == timed]
            shown.append(min(slowest, key=lambda each: each.ms))
        return [costliest_kernels(each) for each in shown]


def _slowest(ranks: list[Contender]) -> Contender:
    return max(ranks, key=lambda each: each.ms)


def _layout(name: str, mask: Mask, group: dist.ProcessGroup) -> Layout:
    return Layout.balanced(mask, group) if name == "balanced" else Layout.contiguous(mask.q_len, group)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.masks", description=__doc__, allow_abbrev=False)
    parser.add_argument("--masks", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--scale", type=int, choices=(1, 2, 3, 4), default=1, help="multiplies the masks' lengths")
    parser.add_argument("--backend", choices=("auto", *BACKEND_NAMES), default="auto")
    parser.add_argument("--rounds", type=positive_int, default=5, help="samples of each contender (default: 5)")
    parser.add_argument("--skip", choices=("flex", "replay"), help="leave this part out")
    parser.add_argument("--flex-autotune", action="store_true", help="compile FlexAttention with max-autotune")
    parser.add_argument("--profile", action="store_true", help="list our kernels, alone and on the slowest rank")
    replay = parser.add_argument_group("replay")
    strategies = ("auto", "ulysses", "ring", "gather")
    replay.add_argument("--strategies", nargs="+", choices=strategies, default=["auto"], help="default: auto")
    replay.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS), help="default: both")
    ranks = first_middle_last(NODE_SIZE)
    replay.add_argument(
        "--ranks", nargs="+", type=int, choices=range(NODE_SIZE), default=ranks, help=f"default: {ranks}"
    )
    replay.add_argument("--check-us", type=positive_int, help="what a meeting of the check costs (default: measure it)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # so that the wire's stream has a queue of its own
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type != "cuda" and (args.profile or args.flex_autotune):
        parser.error("--profile and --flex-autotune need a GPU; drop them to try the harness on the CPU")
    flags_of_part = {"flex": ["flex_autotune"], "replay": ["strategies", "layouts", "ranks", "check_us"]}
    for flag in flags_of_part.get(args.skip, []):
        if getattr(args, flag) != parser.get_default(flag):
            parser.error(f"--{flag.replace('_', '-')} has no effect with --skip {args.skip}; drop one of them")

    machine = describe_machine(device)
    print(f"## Masks on one {machine['device']}, with torch {machine['torch']}")
    if device.type != "cuda":
        print("\nWithout a GPU the shapes are tiny, SDPA stands in for Flex, and the timings mean nothing.")
    meeting_seconds = 0.0
    if args.skip != "replay":
        meeting_seconds = args.check_us / 1e6 if args.check_us else measure_meeting(NODE_SIZE)
        print(f"\nRanks are replayed on modelled nvlink; a meeting of the check takes {meeting_seconds * 1e6:.0f} us.")
    any_wrong = False
    with replay_world(NODE_SIZE, make_wire(device), meeting_seconds) as world:
        for name in args.masks:
            contest = MaskContest(name, args, world, device)
            contest.run()
            any_wrong |= contest.is_wrong()
            tables = [contest.one_gpu_table(), *([contest.ranks_table()] if contest.split else [])]
            print(f"\n### {name}", *tables, sep="\n\n", flush=True)
            for table in contest.profiles() if args.profile else ():
                print(f"\n{table}", flush=True)
    return int(any_wrong)


if __name__ == "__main__":
    sys.exit(main())
