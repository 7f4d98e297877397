"""Time whole models, with real sizes and random weights, on one replayed rank of 8. Figures are modelled."""

import argparse
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from benchmarks.jobs import decode_attention, diffusion, language
from benchmarks.jobs.contest import OURS, Contender, Stage, costliest_kernels, run_contest, table
from benchmarks.jobs.training_memory import memory_table
from benchmarks.replay.links import LINKS, NODE_SIZE
from benchmarks.replay.meetings import measure_meeting
from benchmarks.replay.wire import make_wire
from benchmarks.replay.world import replay_world
from sp_attn.bench.flags import positive_int
from sp_attn.bench.instruments import describe_machine

TIMED: dict[str, Callable[[Stage], Iterator[Contender]]] = {
    "flux": partial(diffusion.one_step, diffusion.FLUX),
    "wan-1.3b": partial(diffusion.one_step, diffusion.WAN_SMALL),
    "wan-14b": partial(diffusion.one_step, diffusion.WAN_LARGE),
    "wan-video": diffusion.whole_video,
    "llama-prefill": language.prefill,
    "llama-train": language.training,
    "llama-decode": language.decoding,
    "decode-layer-128k": partial(decode_attention.one_layer, 2**17),
    "decode-layer-1m": partial(decode_attention.one_layer, 2**20),
}
MEMORY = "llama-memory"
_ROUNDS = 5


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__, allow_abbrev=False)
    parser.add_argument("--jobs", nargs="+", choices=[*TIMED, MEMORY], help="default: all")
    parser.add_argument("--link", choices=["nvlink", "ib"], default="nvlink")
    parser.add_argument("--rank", type=int, choices=range(NODE_SIZE), default=0, help="default: 0")
    parser.add_argument("--layers", type=positive_int, help="in place of each job's own number")
    parser.add_argument("--rounds", type=positive_int, help=f"samples of each contender (default: {_ROUNDS})")
    parser.add_argument("--check-us", type=positive_int, help="what a meeting of the check costs (default: measure it)")
    parser.add_argument("--profile", action="store_true", help="list the kernels of our fastest setting")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    # Streams that share one of CUDA's eight default queues wait for each other without need.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    stage = Stage(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"), args.layers)
    if set(args.jobs or ()) == {MEMORY} and (args.rounds or args.profile):
        parser.error(f"{MEMORY} is not timed; drop --rounds and --profile")
    if not stage.on_gpu and (args.profile or MEMORY in (args.jobs or ())):
        parser.error(f"--profile and {MEMORY} need a GPU; drop them to try the harness on the CPU")
    meeting_seconds = args.check_us / 1e6 if args.check_us else measure_meeting(NODE_SIZE)
    machine = describe_machine(stage.device)
    print(
        f"## Rank {args.rank} of {NODE_SIZE} on modelled {args.link}, replayed on one {machine['device']}\n\n"
        f"torch {machine['torch']}; a meeting of the check takes {meeting_seconds * 1e6:.0f} us."
        + ("" if stage.on_gpu else " Without a GPU the models are tiny, and the timings mean nothing.")
    )
    wire = make_wire(stage.device)
    for job in args.jobs or [*TIMED, *[MEMORY] * stage.on_gpu]:
        with replay_world(NODE_SIZE, wire, meeting_seconds) as world:
            world.rank, world.links = args.rank, LINKS[args.link]
            report = memory_table(stage) if job == MEMORY else _timed(job, stage, args.rounds or _ROUNDS, args.profile)
        print(f"\n### {job}\n\n{report}", flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def _timed(job: str, stage: Stage, rounds: int, with_profile: bool) -> str:
    contenders = run_contest(TIMED[job](stage), rounds, stage.device)
    fastest = min((each for each in contenders if each.name == OURS), key=lambda each: each.ms)
    return table(contenders) + (f"\n\n{costliest_kernels(fastest)}" if with_profile else "")
