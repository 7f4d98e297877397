"""Check sp_attn against single-device SDPA, then time each strategy.

Run it as `torchrun --nproc-per-node 8 -m sp_attn.bench` or as `python -m sp_attn.bench --nproc 8`.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

from sp_attn import Links, Quantization, SPAttention
from sp_attn.bench.check import error_limit
from sp_attn.bench.flags import add_workload_flags, chosen_workloads, output_file, output_folder
from sp_attn.bench.instruments import describe_machine, synchronize
from sp_attn.bench.link_profile import CannotMeasure, measure_links, profile_lines
from sp_attn.bench.measure import Benchmark
from sp_attn.bench.report import print_result
from sp_attn.bench.variants import list_variants
from sp_attn.bench.workloads import SMALL, Workload
from sp_attn.bench.world import init_world, shares_gpus
from sp_attn.call.options import STRATEGIES
from sp_attn.plan.flag_types import FORMATS_METAVAR, formats, link_profile, positive_int

JSON_VERSION = 1
GPU_WORKLOADS = ("llama-32k", "wan-480p")
_MEASURE_LINKS_FLAGS = ("measure_links", "nproc", "rounds", "timeout")
_LOG_WIDTH = 120  # of tables that go to a file or a pipe


def _launch_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc", type=positive_int, help="start this many ranks here, in place of torchrun")
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m sp_attn.bench", description=__doc__, parents=[_launch_parser()], allow_abbrev=False
    )
    add_workload_flags(parser)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--backend", default="auto", help="kernel library, as SPAttention names it")
    parser.add_argument("--quantization", type=formats, metavar=FORMATS_METAVAR, help="in 8 bits, such as fp8-int8")
    parser.add_argument("--links", type=link_profile, metavar="FILE", help="the link profile to plan for")
    parser.add_argument(
        "--measure-links", type=output_file, metavar="FILE", help="write this cluster's link profile, and stop"
    )
    parser.add_argument("--rank-check", action="store_true", help="time with check=True")
    parser.add_argument("--rounds", type=positive_int, default=5, help="samples per strategy (default: 5)")
    parser.add_argument(
        "--timeout", type=positive_int, default=600, help="seconds to wait for other ranks (default: 600)"
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the results here")
    parser.add_argument("--trace", type=output_folder, metavar="FOLDER", help="write profiler traces here")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.nproc is not None and "RANK" in os.environ:
        parser.error("--nproc starts the ranks itself; drop it when launching with torchrun")
    world_size = args.nproc or int(os.environ.get("WORLD_SIZE", "1"))
    if args.measure_links is not None:
        _check_measure_links(parser, args, world_size)
    try:
        workloads = chosen_workloads(args, [SMALL.name] if _caveat() else GPU_WORKLOADS)
        SPAttention(backend=args.backend)
    except ValueError as error:
        parser.error(str(error))
    names_hybrid = args.strategies is not STRATEGIES and "hybrid" in args.strategies
    if names_hybrid and not list_variants(workloads[0], world_size, ["hybrid"]):
        parser.error(f"hybrid needs a number of ranks with a divisor, such as 4, 6 or 8, not {world_size}")
    if args.nproc is not None:
        return _launch(args.nproc, _launch_parser().parse_known_args(argv)[1])

    device = init_world(args.timeout)
    passed = _write_link_profile(args, device) if args.measure_links else _run(args, workloads, device)
    # Wait for rank 0's report: torchrun stops every rank when one exits with an error.
    dist.all_reduce(torch.zeros(1, device=device))
    synchronize(device)
    dist.destroy_process_group()
    return 0 if passed else 1


def _check_measure_links(parser: argparse.ArgumentParser, args: argparse.Namespace, world_size: int) -> None:
    for name, value in vars(args).items():
        if name not in _MEASURE_LINKS_FLAGS and value != parser.get_default(name):
            parser.error(f"--measure-links runs no attention, so --{name.replace('_', '-')} has no effect; drop it")
    if world_size < 2:
        parser.error("--measure-links needs 2 or more ranks; launch it with torchrun, or add --nproc N")


def _launch(ranks: int, argv: Sequence[str]) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun's own choice, without its warning
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    try:
        torchrun([*options, "-m", "sp_attn.bench", *argv])
    except ChildFailedError:  # the ranks have printed the cause
        return 1
    return 0


def _caveat() -> str | None:
    """Why the timings of this run say nothing about a real cluster, if so."""
    if not torch.cuda.is_available():
        return "No GPU: running on the CPU over gloo."
    if shares_gpus():
        ranks, gpus = os.environ["LOCAL_WORLD_SIZE"], torch.cuda.device_count()
        return f"{ranks} ranks share {gpus} GPU(s), over NCCL's sockets."
    return None


def _start_report(machine: dict[str, str]) -> tuple[Console, Console]:
    """Consoles for results and for progress, which print on rank 0 only."""
    leader, ranks = dist.get_rank() == 0, dist.get_world_size()
    width = None if sys.stdout.isatty() else _LOG_WIDTH
    console = Console(quiet=not leader, markup=False, highlight=False, width=width)
    log = Console(quiet=not leader, markup=False, highlight=False, stderr=True, style="dim")
    console.print(f"{ranks} rank(s) on {machine['device']}, {dist.get_backend()}, torch {machine['torch']}")
    return console, log


def _write_link_profile(args: argparse.Namespace, device: torch.device) -> bool:
    console, log = _start_report(describe_machine(device))
    try:
        profile = measure_links(device, args.rounds, _caveat(), log.print)
    except CannotMeasure as error:
        log.print(f"error: {error}", style="red", soft_wrap=True)
        return False
    if dist.get_rank() == 0:
        args.measure_links.write_text(json.dumps(profile, indent=1) + "\n")
    console.print(*profile_lines(profile), f"Wrote {args.measure_links}", sep="\n", soft_wrap=True)
    return True


def _run(args: argparse.Namespace, workloads: Sequence[Workload], device: torch.device) -> bool:
    leader, ranks = dist.get_rank() == 0, dist.get_world_size()
    machine, links = describe_machine(device), args.links or Links()
    console, log = _start_report(machine)
    if caveat := _caveat():
        console.print(f"{caveat} Results are checked, but timings are not representative.", style="yellow")
    quantization = args.quantization and Quantization(*args.quantization)
    if quantization:
        console.print(f"{quantization}. Efficiency is against one device without it.")

    benchmark = Benchmark(
        device,
        dist.new_group([0]),
        args.backend,
        links,
        args.rank_check,
        args.rounds,
        args.trace,
        log.print,
        quantization,
    )
    document: dict[str, Any] = {
        "version": JSON_VERSION,
        **machine,
        "world_size": ranks,
        "representative": caveat is None,
        "rank_check": args.rank_check,
        "quantization": quantization and asdict(quantization),
        "links": asdict(links),
        "results": [],
    }
    passed = True
    for workload in workloads:
        result = benchmark.run(workload, list_variants(workload, ranks, args.strategies, args.layout))
        print_result(console, workload, result, error_limit(workload, quantization))
        document["results"].append(result)
        if leader and args.json is not None:
            args.json.write_text(json.dumps(document, indent=1) + "\n")
        statuses = {row["status"] for row in result["rows"]}
        passed &= "ok" in statuses and "wrong" not in statuses
    return passed
