"""What the sweeps share: forked ranks, the command line, and the manual's table."""

import argparse
import re
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

RANKS = 3
TIMEOUT = timedelta(seconds=60)
WRONG = "Wrong"
_DOCS = Path(__file__).parents[2] / "docs"


class Result(NamedTuple):
    verdict: str
    detail: str


class Sweep(NamedTuple):
    names: Sequence[str]
    examine: Callable[[str], Result]  # collective
    verdicts: Sequence[str]  # in the table's order
    page: str  # of the manual
    short_name: Callable[[str], str] = str

    def table(self, results: dict[str, Result]) -> str:
        rows = ["| Result | Models | Names |", "|---|---|---|"]
        for verdict in (*self.verdicts, WRONG):
            names = [self.short_name(name) for name, result in results.items() if result.verdict == verdict]
            if names or verdict == WRONG:
                rows.append(f"| {verdict} | {len(names)} | {', '.join(names)} |")
        return "\n".join(rows) + "\n"

    def main(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("names", nargs="*", metavar="MODEL", help="default: all")
        parser.add_argument("--write", action="store_true", help=f"put the table into docs/{self.page}")
        arguments = parser.parse_args()
        if unknown := set(arguments.names) - set(self.names):
            parser.error(f"the library has no model called {', '.join(sorted(unknown))}")
        if arguments.write and arguments.names:
            parser.error("--write needs all models; name none")
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory() as folder:  # forked ranks need not import the library again
            job = folder, arguments.names or self.names, arguments.write
            torch.multiprocessing.start_processes(self._run_rank, job, RANKS, start_method="fork")

    def _run_rank(self, rank: int, folder: str, names: Sequence[str], write: bool) -> None:
        warnings.simplefilter("ignore")
        dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, RANKS, rank)
        results = {}
        for name in names:
            results[name] = result = self.examine(name)
            if rank == 0:
                print(f"{name}: {result.verdict}: {textwrap.shorten(result.detail, 300)}", flush=True)
        dist.destroy_process_group()
        if rank == 0:
            table, page = self.table(results), _DOCS / self.page
            print(f"\n{table}", end="")
            if write:
                page.write_text(re.sub(r"^\| Result .*\n(\|.*\n)+", table, page.read_text(), flags=re.MULTILINE))
            if any(result.verdict == WRONG for result in results.values()):
                raise SystemExit(1)
