"""Run the parts of the GPU job, each with a log and a time limit. Exits with 1 unless all pass.

settings, from the environment:
  PYTHON    the interpreter to use as it is (default: make sets up .venv-gpu)
  JOBS      parts at a time (default: 1; with more, the benchmark's timings mean nothing)
  TIMEOUT   seconds for each part (default: 1200)
  RESULTS   folder for logs, summary.txt and the benchmark's JSON (default: build/gpu)
  BACKENDS  those that must run on the GPU (default: fa3,hopper,cudnn,triton,torch)
  PARTS     the table of parts (default: .ci/gpu_parts.toml)
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
TORCHRUN_REPORT = re.compile(r"^E\d{4} .*elastic/multiprocessing/api\.py", re.MULTILINE)  # long, and without the cause
GRACE = 35  # seconds: torchrun gives its ranks 30 before it kills them, and nothing else can
STOPPING = threading.Event()


class Part(NamedTuple):
    family: str
    name: str
    command: list[str]
    alone: bool


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.name:<24}{self.seconds:6.0f} s  {self.verdict}"


def read_parts(path: Path, results: Path, backends: str) -> list[Part]:
    table = tomllib.loads(path.read_text())
    if table.pop("version", None) != 1:
        raise ValueError(f"{path} must have version = 1")
    pytest = ["-m", "pytest", "-q", "--maxfail=10", "-p", "no:cacheprovider", f"--require-gpu={backends}"]
    parts = []
    for family, entry in table.items():
        alone = entry.pop("alone", False)
        if entry.keys() - {"ranks"} not in ({"pytest"}, {"python"}):
            raise ValueError(f"[{family}] takes either pytest or python, and may have ranks; it has {list(entry)}")
        program, text = (pytest, entry["pytest"]) if "pytest" in entry else ([], entry["python"])
        for number in entry.get("ranks") or [None]:
            name = f"{family}-{number}" if number else family
            launcher = [*TORCHRUN, f"--nproc-per-node={number}"] if "ranks" in entry else []
            words = [word.replace("{results}", str(results)).replace("{name}", name) for word in shlex.split(text)]
            parts.append(Part(family, name, [sys.executable, *launcher, *program, *words], alone))
    return parts


def run(part: Part, results: Path, timeout: int) -> Outcome:
    if STOPPING.is_set():
        return Outcome(part.name, "NOT RUN", 0)
    begun = time.monotonic()
    env = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    with open(results / f"{part.name}.log", "w") as log:
        print(shlex.join(part.command), file=log, flush=True)
        process = subprocess.Popen(part.command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
    while process.poll() is None and time.monotonic() - begun < timeout and not STOPPING.is_set():
        time.sleep(0.1)
    if process.returncode is None:
        verdict = "STOPPED" if STOPPING.is_set() else "TIMED OUT"
        stop(process)
    else:
        verdict = f"FAILED (exit {process.returncode})" if process.returncode else "passed"
    outcome = Outcome(part.name, verdict, time.monotonic() - begun)
    print(outcome, flush=True)
    return outcome


def stop(process: subprocess.Popen) -> None:
    os.killpg(process.pid, signal.SIGINT)  # on which pytest reports what it has so far
    try:
        process.wait(GRACE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def report(outcomes: list[Outcome], results: Path) -> bool:
    failed = [outcome for outcome in outcomes if outcome.verdict != "passed"]
    for outcome in failed:
        if outcome.verdict != "NOT RUN":
            log = results / f"{outcome.name}.log"
            own_output = TORCHRUN_REPORT.split(log.read_text(errors="replace"))[0]
            print(f"\n--- from {log}", *own_output.splitlines()[-20:], sep="\n")
    summary = "\n".join([*map(str, outcomes), f"{len(outcomes) - len(failed)} of {len(outcomes)} parts passed"])
    (results / "summary.txt").write_text(summary + "\n")
    print(f"\n{summary}; logs are in {results}")
    return not failed


def count_setting(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{name} must be a whole number, 1 or more; got {text!r}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(".ci/gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="such as bench or bench-2 (default: all)")
    parser.add_argument("--list", action="store_true", help="print each part's command, and stop")
    args = parser.parse_args()
    results = Path(os.environ.get("RESULTS", "build/gpu")).resolve()
    try:
        jobs, timeout = count_setting("JOBS", 1), count_setting("TIMEOUT", 1200)
        table = Path(os.environ.get("PARTS", ROOT / ".ci/gpu_parts.toml"))
        parts = read_parts(table, results, os.environ.get("BACKENDS", "fa3,hopper,cudnn,triton,torch"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if unknown := set(args.parts) - {name for part in parts for name in (part.family, part.name)}:
        parser.error(f"no part is called {', '.join(sorted(unknown))}; there are {', '.join(p.name for p in parts)}")
    parts = [part for part in parts if not args.parts or {part.family, part.name} & set(args.parts)]
    if args.list:
        print(*(f"{part.name}: {shlex.join(part.command)}" for part in parts), sep="\n")
        return 0

    results.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: STOPPING.set())
    with ThreadPoolExecutor(jobs) as pool:
        outcomes = list(pool.map(lambda part: run(part, results, timeout), [p for p in parts if not p.alone]))
    outcomes += [run(part, results, timeout) for part in parts if part.alone]
    return 0 if report(outcomes, results) else 1


if __name__ == "__main__":
    sys.exit(main())
