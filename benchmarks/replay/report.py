"""Replay results as Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sp_attn.bench.variants import plan_summary
from sp_attn.bench.workloads import Workload

# The columns of the summary and the bars of the picture: each is the best contender with that prefix.
FAMILIES = {
    "sp_attn auto": "sp_attn/auto/",
    "sp_attn, best": "sp_attn/",
    "sp_attn ring": "sp_attn/ring/",
    "yunchang, best": "yunchang/",
    "yunchang ring": "yunchang/u1r",
    "PyTorch ring, best": "torch/",
}
_HEADINGS = ("Efficiency", "ms", "Spread", "Host ms", "Peak MiB", "Functions (files)", "Ran as")
_FORMATS = {"efficiency": ".1%", "ms": ".3f", "spread": ".0%", "host_ms": ".2f", "peak_mib": ",.0f"}


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    padded = [[*row, *[""] * (len(headings) - len(row))] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *padded))


def best_row(result: dict[str, Any], prefix: str, link: str) -> dict[str, Any]:
    """The most efficient contender with this prefix; empty if none ran."""
    rows = [row for row in result["rows"] if row["link"] == link and row["contender"].startswith(prefix)]
    return max((row for row in rows if row.get("efficiency")), key=lambda row: row["efficiency"], default={})


def best_efficiency(result: dict[str, Any], prefix: str, link: str) -> float | None:
    return best_row(result, prefix, link).get("efficiency")


def heading(document: dict[str, Any]) -> str:
    mode = "CUDA graphs" if document["graphs"] else "eager"
    return (
        f"Modelled: replay of {document['world_size']} ranks on one {document['device']}, "
        f"torch {document['torch']}, {mode}"
    )


def check_note(document: dict[str, Any]) -> str:
    check = document["check"]
    ranks = check["measured_on_ranks"]
    source = "as --check-us says" if ranks is None else f"as measured among {ranks} processes on this host"
    note = f"sp_attn runs with its check on. Each meeting takes the host {check['meeting_us']:.1f} us, {source}."
    if document["graphs"]:
        note += " A graph's replay has no meetings."
    if document["baseline"]:
        note += f" The baseline is {document['baseline']}, with its check off."
    return note


def wire_note(wire_check: dict[str, Any]) -> str:
    return (
        "Wire check, measured (modelled) us: small message {small_us:.0f} ({small_modelled_us:.0f}), "
        "large {large_us:.0f} ({large_modelled_us:.0f}), large on ib {large_ib_us:.0f} ({large_ib_modelled_us:.0f}); "
        "{kernel} alone {kernel_us:.0f}, beside the large message {kernel_beside_large_us:.0f}; "
        "host time per message {message_host_us:.0f}."
    ).format(**wire_check)


def workload_section(result: dict[str, Any], links: Sequence[str]) -> str:
    by_contender = defaultdict(list)
    for row in result["rows"]:
        by_contender[row["contender"]].append(row)
    table = markdown_table(
        [f"Contender ({' / '.join(links)})", *_HEADINGS],
        [[name, *_cells(rows)] for name, rows in by_contender.items()],
    )
    one_device = ", ".join(f"{name} {ms:.3f} ms" for name, ms in result["one_device_ms"].items())
    notes = [f"Whole sequence on one device: {one_device or 'nothing ran'}."]
    notes += [f"One device, {name}: {reason}" for name, reason in result["one_device_errors"].items()]
    notes += problem_notes(result["rows"])
    return f"### {Workload(**result['workload'])}\n\n{table}\n\n" + "".join(f"- {note}\n" for note in notes)


def problem_notes(rows: Iterable[dict[str, Any]]) -> list[str]:
    """One line for each reason that contenders were refused or failed."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        if row["status"] != "ok":
            names[f"{row['status']}: {row['reason'].splitlines()[0]}"][row["contender"]] = None
    return [f"{', '.join(contenders)} {problem}" for problem, contenders in names.items()]


def summary_table(document: dict[str, Any]) -> str:
    links = list(document["links"])
    rows = [
        [
            result["workload"]["name"],
            _format(result["ideal_ms"], ".3f"),
            *(
                " / ".join(_format(best_efficiency(result, prefix, link), ".1%") for link in links)
                for prefix in FAMILIES.values()
            ),
        ]
        for result in document["results"]
    ]
    return f"### Efficiency, {' / '.join(links)}\n\n" + markdown_table(["Workload", "Ideal ms", *FAMILIES], rows)


def comparison_table(document: dict[str, Any]) -> str:
    """`auto` in this checkout and in the baseline, each on its better layout."""
    links = list(document["links"])
    rows = []
    for result in document["results"]:
        for checkout in ("sp_attn", "baseline"):
            best = [best_row(result, f"{checkout}/auto/", link) for link in links]
            rows.append([result["workload"]["name"], checkout, *_figures(best)])
    table = markdown_table(["Workload", "Checkout", *_HEADINGS], rows)
    return f"### `auto` beside the baseline's, {' / '.join(links)}\n\n{table}"


def _cells(rows: Sequence[dict[str, Any]]) -> list[str]:
    if all(row["status"] != "ok" for row in rows):
        return [" / ".join(dict.fromkeys(row["status"] for row in rows))]
    return _figures(rows)


def _figures(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The cells under `_HEADINGS`, from one row for each link."""
    figures = [" / ".join(_format(row.get(key), spec) for row in rows) for key, spec in _FORMATS.items()]
    functions = " / ".join(_most_functions(row) for row in rows)
    plans = [row["ranks"][0]["plan"] for row in rows if "ranks" in row]
    return [*figures, functions, " / ".join(dict.fromkeys(plan_summary(plan) for plan in plans if plan))]


def _most_functions(row: dict[str, Any]) -> str:
    counts = [rank["python"] for rank in row.get("ranks", ()) if rank["python"]]
    if not counts:
        return "-"
    return "{functions} ({files})".format(**max(counts, key=lambda count: count["functions"]))


def _format(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
