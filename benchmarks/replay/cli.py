"""Replay ranks of a many-rank job on one device, beside yunchang and PyTorch's ring. Figures are modelled."""

import argparse
import gc
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.replay.checkouts import add_baseline_flag, chosen_checkouts
from benchmarks.replay.contenders import Contender, own_contenders, quantized_contenders
from benchmarks.replay.links import LINKS, NODE_SIZE
from benchmarks.replay.meetings import measure_meeting
from benchmarks.replay.memory import measure_memory, memory_section
from benchmarks.replay.peers import peer_contenders
from benchmarks.replay.plot import plot
from benchmarks.replay.race import Race, Rules
from benchmarks.replay.report import check_note, comparison_table, heading, summary_table, wire_note, workload_section
from benchmarks.replay.self_check import check_wire
from benchmarks.replay.timing import SAMPLE_MS
from benchmarks.replay.wire import HOLDS, make_wire
from benchmarks.replay.world import first_middle_last, replay_world
from sp_attn import Quantization
from sp_attn.bench.flags import add_workload_flags, chosen_workloads, output_file, output_folder, positive_int
from sp_attn.bench.instruments import describe_machine
from sp_attn.bench.workloads import DENSE_WORKLOADS, SMALL, Workload
from sp_attn.plan.flag_types import FORMATS_METAVAR, formats

JSON_VERSION = 1
_COMMANDS = ("time", "memory", "plot")


class UsageError(Exception):
    """Flags that are each valid but do not fit together, or do not fit this machine."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    commands = parser.add_subparsers(required=True)

    timing = commands.add_parser("time", help="time every contender (the default)", allow_abbrev=False)
    timing.set_defaults(command=_time)
    add_workload_flags(timing)
    timing.add_argument("--links", nargs="+", choices=LINKS, default=["nvlink", "ib"])
    timing.add_argument("--contenders", nargs="+", metavar="PREFIX", help="such as sp_attn/auto yunchang")
    timing.add_argument(
        "--quantization",
        nargs="+",
        type=formats,
        default=[],
        metavar=FORMATS_METAVAR,
        help="add contenders in 8 bits: fp8-int8 adds sp_attn-fp8-int8",
    )
    timing.add_argument("--world-size", type=positive_int, default=8, help="ranks in the job (default: 8)")
    timing.add_argument("--ranks", nargs="+", type=int, help="default: the first, a middle and the last")
    timing.add_argument("--peer-ranks", nargs="+", type=int, help="for yunchang and PyTorch (default: as --ranks)")
    add_baseline_flag(timing)
    timing.add_argument(
        "--check-us", type=_microseconds, metavar="US", help="what a meeting of the check costs (default: measure it)"
    )
    timing.add_argument("--rounds", type=positive_int, default=6, help="samples per rank (default: 6)")
    timing.add_argument(
        "--sample-ms", type=positive_int, default=SAMPLE_MS, help="least length of a sample (default: %(default)s)"
    )
    timing.add_argument("--graphs", action="store_true", help="run every contender in a CUDA graph")
    timing.add_argument("--hold", choices=HOLDS, help="what takes a message's time on a GPU (default: sms)")
    timing.add_argument("--json", type=output_file, metavar="FILE", help="rewritten after each workload")
    timing.add_argument("--trace", type=output_folder, metavar="FOLDER", help="write profiler traces here")

    memory = commands.add_parser("memory", help="peak memory as ranks are added", allow_abbrev=False)
    memory.description = "Each rank holds what it would hold as one of eight; --tokens is the length on eight."
    memory.set_defaults(command=_memory)
    add_workload_flags(memory)
    memory.add_argument("--world-sizes", nargs="+", type=positive_int, default=[2, 4, 8, 16])
    memory.add_argument("--json", type=output_file, metavar="FILE", help="rewritten after each workload")

    picture = commands.add_parser("plot", help="draw the JSON of a timing run")
    picture.set_defaults(command=_plot)
    picture.add_argument("results", type=Path)
    picture.add_argument("picture", type=output_file, help="a .png, .svg or .pdf file")
    return parser


def _microseconds(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a time; give microseconds, 0 or more")
    return value


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or argv[0] not in (*_COMMANDS, "-h", "--help"):
        argv.insert(0, "time")
    parser = build_parser()
    args = parser.parse_args(argv)
    # Streams that share one of CUDA's eight default queues wait for each other without need.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        return args.command(args)
    except UsageError as error:
        parser.error(str(error))


def _time(args: argparse.Namespace) -> int:
    device = _device()
    workloads = _workloads(args, [workload.name for workload in DENSE_WORKLOADS])
    rules = _rules(args)
    if device.type != "cuda" and (args.graphs or args.hold):
        raise UsageError("--graphs and --hold need a GPU; drop them to try the harness on the CPU")
    contenders = _contenders(args, workloads)

    check = _check_cost(args)
    hold = (args.hold or HOLDS[0]) if device.type == "cuda" else None
    wire = make_wire(device, hold)
    document: dict[str, Any] = {
        **_document("time", device),
        "world_size": args.world_size,
        "sample_ms": args.sample_ms,
        "graphs": args.graphs,
        "hold": hold,
        "check": check,
        "baseline": str(args.baseline) if args.baseline else None,
        "links": {name: _describe_links(name) for name in rules.links},
        "results": [],
    }
    print(f"## {heading(document)}\n\n{check_note(document)}\n", flush=True)
    for workload in workloads:
        start = time.perf_counter()
        print(f"replaying {workload.name}", file=sys.stderr, flush=True)
        wire.calibrate()
        with replay_world(args.world_size, wire, check["meeting_us"] / 1e6) as world:
            result = Race(world, workload, device).run(contenders[workload], rules, args.trace)
        result["wire_check"] = None
        document["results"].append(result)
        _write(args.json, document)
        print(workload_section(result, rules.links), flush=True)
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            result["wire_check"] = check_wire(wire, device, args.graphs)
            _write(args.json, document)
            print(wire_note(result["wire_check"]), end="\n\n", flush=True)
        print(f"{workload.name} took {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)
    print(summary_table(document))
    if args.baseline:
        print(f"\n{comparison_table(document)}")
    return _exit_status(document)


def _rules(args: argparse.Namespace) -> Rules:
    ranks = sorted(set(args.ranks or first_middle_last(args.world_size)))
    peer_ranks = sorted(set(args.peer_ranks or ranks))
    for flag, chosen in (("--ranks", ranks), ("--peer-ranks", peer_ranks)):
        if not 0 <= chosen[0] <= chosen[-1] < args.world_size:
            raise UsageError(f"{flag} must lie in 0 to {args.world_size - 1}; raise --world-size for more")
    links = list(dict.fromkeys(args.links))
    if "nvlink+ib" in links and args.world_size <= NODE_SIZE:
        raise UsageError(f"nvlink+ib joins nodes of {NODE_SIZE} ranks; add --world-size {2 * NODE_SIZE}")
    return Rules(links, ranks, peer_ranks, args.rounds, args.sample_ms, args.graphs)


def _check_cost(args: argparse.Namespace) -> dict[str, Any]:
    if args.check_us is not None:
        return {"meeting_us": args.check_us, "measured_on_ranks": None}
    ranks = min(args.world_size, NODE_SIZE)
    print(f"timing the check on {ranks} processes", file=sys.stderr, flush=True)
    return {"meeting_us": measure_meeting(ranks) * 1e6, "measured_on_ranks": ranks}


def _memory(args: argparse.Namespace) -> int:
    device = _device()
    workloads = _workloads(args, ["llama-32k", "llama-32k-train"])
    wire = make_wire(device)
    document: dict[str, Any] = _document("memory", device) | {"results": []}
    print(f"## Replay on one {document['device']}, torch {document['torch']}\n", flush=True)
    for workload in workloads:
        shard = workload.changed(tokens=-(-workload.tokens // NODE_SIZE))
        rows = measure_memory(shard, sorted(set(args.world_sizes)), args.layout, wire, device)
        document["results"].append({"workload": asdict(shard), "rows": rows})
        _write(args.json, document)
        print(memory_section(shard, rows), flush=True)
    return _exit_status(document)


def _plot(args: argparse.Namespace) -> int:
    try:
        document = json.loads(args.results.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {args.results} as JSON: {error}") from error
    if not isinstance(document, dict) or (document.get("kind"), document.get("version")) != (
        "replay-time",
        JSON_VERSION,
    ):
        raise UsageError(f"{args.results} is not version {JSON_VERSION} of what `time --json` writes")
    if args.picture.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"end the picture's name in .png, .svg or .pdf, not {args.picture.name!r}")
    try:
        plot(document, args.picture)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}: pip install matplotlib") from error
    return 0


def _device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    print("No GPU: this tries the harness on CPU kernels, and its timings mean nothing.", file=sys.stderr)
    return torch.device("cpu")


def _workloads(args: argparse.Namespace, gpu_default: Sequence[str]) -> list[Workload]:
    try:
        return chosen_workloads(args, gpu_default if torch.cuda.is_available() else [SMALL.name])
    except ValueError as error:
        raise UsageError(str(error)) from error


def _contenders(args: argparse.Namespace, workloads: Iterable[Workload]) -> dict[Workload, list[Contender]]:
    everyone: dict[Workload, list[Contender]] = {}
    for workload in workloads:
        everyone[workload] = []
        for checkout in chosen_checkouts(args.baseline):
            everyone[workload] += own_contenders(workload, args.world_size, args.layout, checkout)
        for pair in dict.fromkeys(args.quantization):
            everyone[workload] += quantized_contenders(workload, args.world_size, args.layout, Quantization(*pair))
        everyone[workload] += peer_contenders(workload, args.world_size)
    names = dict.fromkeys(contender.name for contenders in everyone.values() for contender in contenders)
    prefixes = tuple(args.contenders or [""])
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise UsageError(f"no contender starts with {prefix!r}; choose from {', '.join(names)}")
    if args.quantization and not any(name.startswith("sp_attn-") and name.startswith(prefixes) for name in names):
        raise UsageError("--contenders leaves out all of --quantization's; add one, such as sp_attn-fp8-int8/auto")
    if args.baseline and not any(name.startswith("baseline/") and name.startswith(prefixes) for name in names):
        raise UsageError("--contenders leaves out all of --baseline's; add one, such as baseline/auto")
    return {
        workload: [contender for contender in contenders if contender.name.startswith(prefixes)]
        for workload, contenders in everyone.items()
    }


def _describe_links(name: str) -> dict[str, Any]:
    links = LINKS[name]
    return {
        "intra": {"latency": links.intra.latency, "bandwidth": links.intra.bandwidth},
        "inter": {"latency": links.inter.latency, "bandwidth": links.inter.bandwidth},
        "ranks_per_node": links.ranks_per_node,
    }


def _document(command: str, device: torch.device) -> dict[str, Any]:
    return {"version": JSON_VERSION, "kind": f"replay-{command}", **describe_machine(device)}


def _write(path: Path | None, document: dict[str, Any]) -> None:
    if path is not None:
        path.write_text(json.dumps(document, indent=1) + "\n")


def _exit_status(document: dict[str, Any]) -> int:
    """A peer's failure is a result; one of sp_attn's is an error."""
    rows = [row for result in document["results"] for row in result["rows"]]
    return int(any(row["status"] == "failed" and row["contender"].startswith("sp_attn") for row in rows))
