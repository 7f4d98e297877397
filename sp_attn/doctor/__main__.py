"""List this machine's attention backends, and check each against float64. Exits with 1 on a wrong result."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from sp_attn.backends.base import Backend
from sp_attn.backends.select import ALL_BACKENDS
from sp_attn.doctor import eight_bits, machine, support_table
from sp_attn.doctor.conformance import Finding, check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sp_attn.doctor", description=__doc__)
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=sorted({backend.name for backend in ALL_BACKENDS}),
        help="only these, and exit with 1 if one of them cannot run here",
    )
    parser.add_argument("--markdown", action="store_true", help="print the support table and run nothing")
    arguments = parser.parse_args(argv)
    backends = [b for b in ALL_BACKENDS if arguments.backend is None or b.name in arguments.backend]
    if arguments.markdown:
        print(support_table.markdown(backends))
        return 0

    console = Console(highlight=False, emoji=False)
    _print_list(console, "Versions", machine.versions())
    _print_list(console, "Devices", {str(device): name for device, name in machine.devices().items()})
    sites = _survey(console, backends)
    console.print("[bold]Results against float64[/] (some kernels compile first, which can take minutes)")
    passed = [_examine(console, backend, site) for backend, site in sites.items()]
    missing = set(arguments.backend or ()) - {backend.name for backend in sites}
    for name in sorted(missing):
        console.print(f"  [red]{name} cannot run here")
    return 0 if all(passed) and not missing else 1


def _title(backend: Backend) -> str:
    return f"{backend.name} ({backend.label})"


def _print_list(console: Console, heading: str, entries: dict[str, str]) -> None:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in entries.items():
        table.add_row(escape(name), escape(value))
    console.print(f"[bold]{heading}", table, "")


def _survey(console: Console, backends: Sequence[Backend]) -> dict[Backend, machine.Site]:
    sites, available, missing = {}, {}, {}
    for backend in backends:
        try:
            sites[backend] = machine.locate(backend)
        except machine.UnavailableError as reason:
            missing[_title(backend)] = f"{reason}\nTo install: {backend.install}"
        else:
            facts = support_table.describe(sites[backend].capabilities)
            available[_title(backend)] = "\n".join(f"{name}: {value}" for name, value in facts.items())
    for heading, entries in (("Available backends", available), ("Missing backends", missing)):
        if entries:
            _print_list(console, heading, entries)
    return sites


def _examine(console: Console, backend: Backend, site: machine.Site) -> bool:
    cases: list[tuple[str, Callable[[], Iterable[Finding]]]] = [
        (case.title, partial(check, backend, site.capabilities, case, site.device)) for case in site.cases
    ]
    for format, case in eight_bits.cases_for(site.capabilities, site.device):
        cases.append((case.title, partial(eight_bits.check, backend.name, format, case, site.device)))
    failures = {}
    for title, findings in cases:
        try:
            faults = [str(finding) for finding in findings() if not finding.passed]
        except Exception as error:  # a broken library is what the doctor is for
            failures[title] = f"{type(error).__name__}: {error}"
            break  # a failed build would be tried again for every case
        if faults:
            failures[title] = "; ".join(faults)
    verdict = "[red]FAILED" if failures else f"[green]passed {len(cases)} cases"
    console.print(f"  {escape(_title(backend))} on {site.device}: {verdict}")
    for title, fault in failures.items():
        console.print(f"    {title}: {fault}", markup=False, soft_wrap=True)
    return not failures


if __name__ == "__main__":
    sys.exit(main())
