"""Predict which strategy `auto` chooses for a shape, and why. Needs no GPU and no process group."""

import argparse
from collections.abc import Sequence
from itertools import accumulate

from sp_attn.errors import UnsupportedError
from sp_attn.links import Links
from sp_attn.plan.choose import Candidate, Conditions, rank_strategies, strategies
from sp_attn.plan.cost import GPU, Machine
from sp_attn.plan.flag_types import FORMATS_METAVAR, formats, link_profile, positive_int
from sp_attn.plan.geometry import balance, placement
from sp_attn.plan.geometry.band_mask import fitted_mask
from sp_attn.plan.heads import deal_heads
from sp_attn.plan.model import Details, Problem, strategy_label
from sp_attn.plan.rounding import Rounding
from sp_attn.support.limits import Limit

_ITEM_SIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
_HEADINGS = ("strategy", "ms", "efficiency", "waves", "K/V held MiB", "verdict")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sp_attn.plan", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--ranks", type=positive_int, required=True, help=f"size of the group, up to {Limit.RANKS.most}"
    )
    sequence = parser.add_mutually_exclusive_group(required=True)
    sequence.add_argument("--tokens", type=positive_int, help="length of the whole sequence")
    sequence.add_argument(
        "--documents", type=positive_int, nargs="+", metavar="LENGTH", help="lengths of packed documents"
    )
    parser.add_argument("--heads", type=positive_int, required=True, help="query heads")
    parser.add_argument("--kv-heads", type=positive_int, help="key and value heads (default: --heads)")
    parser.add_argument("--head-dim", type=positive_int, default=128, help="default: 128")
    parser.add_argument("--batch", type=positive_int, default=1, help="default: 1")
    parser.add_argument("--dtype", choices=_ITEM_SIZES, default="bf16", help="default: bf16")
    parser.add_argument("--causal", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--window", type=positive_int, help="keys seen before a query's own; unless causal, after too")
    parser.add_argument("--backward", action=argparse.BooleanOptionalAction, default=False, help="forward and backward")
    parser.add_argument(
        "--layout", choices=("contiguous", "zigzag", "balanced"), help="default: the one that suits the mask"
    )
    parser.add_argument(
        "--links", type=link_profile, default=Links(), metavar="FILE", help="a profile from the benchmark"
    )
    parser.add_argument("--quantization", type=formats, metavar=FORMATS_METAVAR, help="in 8 bits, such as fp8-int8")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    args.kv_heads = args.kv_heads or args.heads
    args.tokens = args.tokens or sum(args.documents)
    args.layout = args.layout or _suitable_layout(args)
    sizes = {Limit.RANKS: args.ranks, Limit.TOKENS: args.tokens, Limit.HEADS: args.heads}
    try:
        for limit, number in sizes.items():
            limit.check(number)
    except UnsupportedError as refusal:
        parser.error(str(refusal))
    if args.heads % args.kv_heads:
        parser.error(f"--heads ({args.heads}) must be a multiple of --kv-heads ({args.kv_heads})")
    if args.quantization and args.backward:
        parser.error("--quantization has no backward; drop one of the two")

    candidates = _predict(args, args.ranks)
    one_device_seconds = _predict(args, 1)[0].estimate.seconds
    rows = [_row(candidate, candidates[0], args, one_device_seconds) for candidate in candidates]
    print(*_preamble(args), "", *_table(rows), "", sep="\n")
    print(f"One device would take {one_device_seconds * 1e3:,.3f} ms; efficiency is that over ranks x ms.")
    print("K/V held counts what ring and gather stages bring in, not what a Ulysses exchange does.")
    return 0


def _suitable_layout(args: argparse.Namespace) -> str:
    if args.documents:
        return "balanced"
    return "zigzag" if args.causal and args.window is None else "contiguous"


def _predict(args: argparse.Namespace, ranks: int) -> list[Candidate]:
    boundaries = tuple(accumulate(args.documents or [args.tokens], initial=0))
    if args.layout == "balanced":
        placed = balance.balanced(boundaries, ranks)
    else:
        placed = getattr(placement, args.layout)(args.tokens, ranks)
    reach = args.window or -1
    mask = fitted_mask(args.tokens, args.tokens, (reach, 0 if args.causal else reach), boundaries)
    itemsize = _ITEM_SIZES[args.dtype]
    details = Details(args.batch, args.head_dim, args.head_dim, itemsize, args.backward, has_streams=True)
    if args.quantization:
        kernel, exchange = args.quantization[0], args.quantization[1] if ranks > 1 else None
        rounding = Rounding(kernel, exchange, args.head_dim, args.head_dim, kernel == "fp8" and not args.documents)
        details = details._replace(rounding=rounding if kernel or exchange else None)
    choices = strategies(ranks) if ranks > 1 else [("ulysses", 1)]  # on one rank all are the same call
    problem = Problem(placed, placed, mask, args.heads, args.kv_heads)
    return rank_strategies(problem, Conditions(details, Machine(GPU, args.links)), choices)


def _preamble(args: argparse.Namespace) -> list[str]:
    shape = [
        f"{args.batch} x {args.tokens:,} tokens",
        f"{args.heads}/{args.kv_heads} heads of {args.head_dim}",
        args.dtype,
        "causal" if args.causal else "not causal",
        *([f"window {args.window:,}"] if args.window else []),
        *([f"{len(args.documents)} document(s)"] if args.documents else []),
        "forward and backward" if args.backward else "forward",
        *(
            ["kernel in {}, exchange in {}".format(*(x or args.dtype for x in args.quantization))]
            if args.quantization
            else []
        ),
    ]
    links = args.links
    return [
        ", ".join(shape),
        f"{args.ranks} rank(s), {args.layout} layout, {links.ranks_per_node} rank(s) per node",
        f"Links: {links.intra} inside a node, {links.inter} between nodes",
        "Predicted by a model of an H100, not measured.",
        *(["The model has 16-bit kernels' speed: fp32 changes only the bytes."] if args.dtype == "fp32" else []),
    ]


def _row(candidate: Candidate, winner: Candidate, args: argparse.Namespace, one_device_seconds: float) -> list[str]:
    tactic, estimate = candidate.tactic, candidate.estimate
    return [
        strategy_label(tactic.strategy, tactic.degree),
        f"{estimate.seconds * 1e3:,.3f}",
        f"{one_device_seconds / args.ranks / estimate.seconds:.0%}",
        str(len(deal_heads(args.heads, args.kv_heads, tactic)[0])),
        f"{estimate.kv_bytes / 2**20:,.1f}",
        "chosen" if candidate is winner else candidate.objection or _why_slower(candidate, winner),
    ]


def _why_slower(loser: Candidate, winner: Candidate) -> str:
    lost = loser.estimate.seconds - winner.estimate.seconds
    if lost < 0:
        return "faster by these figures; `auto` searches more roughly"
    if lost == 0:
        return "no faster"
    in_attention = loser.estimate.attention_seconds - winner.estimate.attention_seconds
    cause = "attention on its busiest rank" if in_attention > lost / 2 else "transfers, copies and launches"
    return f"{lost * 1e3:,.3f} ms slower, mostly in {cause}"


def _table(rows: list[list[str]]) -> list[str]:
    cells = [list(_HEADINGS), *rows]
    first, *widths, _ = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, figures, widths), verdict]) for name, *figures, verdict in cells
    ]
