"""Peak tensor memory of the rings as ranks are added, at a fixed number of tokens per rank."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.replay.contenders import own_contenders
from benchmarks.replay.peers import peer_contenders
from benchmarks.replay.race import Race
from benchmarks.replay.report import markdown_table, problem_notes
from benchmarks.replay.wire import Wire
from benchmarks.replay.world import first_middle_last, replay_world
from sp_attn.bench.instruments import MIB
from sp_attn.bench.workloads import Workload

_CONTENDERS = ("sp_attn/ring/", "sp_attn/gather/", "yunchang/u1r", "torch/")


def measure_memory(
    shard: Workload, world_sizes: Sequence[int], layout: str | None, wire: Wire, device: torch.device
) -> list[dict[str, Any]]:
    """`shard` is a workload whose `tokens` are those of one rank."""
    rows = []
    for size in world_sizes:
        workload = shard.changed(tokens=shard.tokens * size)
        everyone = own_contenders(workload, size, layout) + peer_contenders(workload, size)
        contenders = [contender for contender in everyone if contender.name.startswith(_CONTENDERS)]
        with replay_world(size, wire) as world:
            for entry in Race(world, workload, device).enter(contenders, ["nvlink"], first_middle_last(size)):
                name = entry.contender.name.replace(f"u1r{size}", "ring")
                row: dict[str, Any] = {"contender": name, "world_size": size, "status": entry.status}
                if entry.runs:
                    row["peak_mib"] = max(run.peak_bytes for run in entry.runs) / MIB
                else:
                    row["reason"] = entry.reason
                rows.append(row)
    return rows


def memory_section(shard: Workload, rows: Sequence[dict[str, Any]]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        cell = f"{row['peak_mib']:,.1f}" if row["status"] == "ok" else row["status"]
        cells.setdefault(row["contender"], []).append(cell)
    sizes = dict.fromkeys(f"{row['world_size']} ranks" for row in rows)
    table = markdown_table(["Peak MiB", *sizes], [[name, *values] for name, values in cells.items()])
    return f"### On each rank, {shard}\n\n{table}\n\n" + "".join(f"- {note}\n" for note in problem_notes(rows))
