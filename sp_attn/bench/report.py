"""The benchmark's table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from sp_attn.bench.variants import plan_summary
from sp_attn.bench.workloads import Workload

_FIGURES = {
    "ms": "{ms:.3f}",
    "spread": "{spread:.0%}",
    "TFLOP/s\nper device": "{tflops_per_device:.3g}",
    "efficiency": "{efficiency:.0%}",
    "peak\nMiB": "{peak_mib:,.1f}",
}


def print_result(console: Console, workload: Workload, result: dict[str, Any], error_limit: float) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("strategy", "layout", "ran as"):
        table.add_column(heading, overflow="fold")
    for heading in (*_FIGURES, "error"):
        table.add_column(heading, justify="right", no_wrap=True)

    notes = []
    for row in result["rows"]:
        name = f"{row['strategy']} on {row['layout']}"
        if row["status"] == "refused":
            table.add_row(row["strategy"], row["layout"], "refused", style="dim")
            notes.append(f"{name} was refused: {row['reason']}")
            continue
        error = "not finite" if row["error"] is None else f"{row['error']:.1e}"
        figures = [template.format(**row) for template in _FIGURES.values()]
        style = "bold red" if row["status"] == "wrong" else None
        table.add_row(row["strategy"], row["layout"], plan_summary(row["plan"]), *figures, error, style=style)
        if row["status"] == "wrong":
            notes.append(f"WRONG: {name} has error {error}; the limit is {error_limit:.0e}")
    if one_device := result["one_device"]:
        notes.append(f"One device takes {one_device['ms']:.3f} ms ({one_device['kernel']}).")

    console.print(f"\n{workload}", style="bold")
    console.print(table)
    for note in notes:
        console.print(note)
