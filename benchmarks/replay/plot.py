"""Draw efficiency against the peers from a replay's JSON."""

from pathlib import Path
from typing import Any

from benchmarks.replay.report import FAMILIES, best_efficiency, heading

_COLOURS = {"sp_attn auto": "#0b6fb8", "yunchang, best": "#e69f00", "PyTorch ring, best": "#8c8c8c"}


def plot(document: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    results, links = document["results"], list(document["links"])
    figure = Figure(figsize=(max(7.0, 1.25 * len(results)), 1.0 + 2.4 * len(links)), layout="constrained")
    panels = figure.subplots(len(links), squeeze=False, sharex=True, sharey=True)[:, 0]
    names = [result["workload"]["name"].replace("-custom", "\n(custom)") for result in results]
    width = 0.8 / len(_COLOURS)
    for panel, link in zip(panels, links, strict=True):
        for index, (family, colour) in enumerate(_COLOURS.items()):
            values = [best_efficiency(result, FAMILIES[family], link) for result in results]
            offset = (index - (len(_COLOURS) - 1) / 2) * width
            places = [place + offset for place in range(len(results))]
            bars = panel.bar(places, [100 * (value or 0) for value in values], width, color=colour, label=family)
            panel.bar_label(bars, ["n/a" if x is None else f"{100 * x:.0f}" for x in values], fontsize=8)
        panel.axhline(100, color="black", linewidth=0.5, linestyle=":")
        panel.set_title(link, loc="left", fontweight="bold")
        panel.set_ylabel("% of linear scaling")
        panel.set_xticks(range(len(results)), names, fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(y=0.1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(heading(document), fontsize=9)
    figure.savefig(path, dpi=150)
