"""Programs, commands and files of release 0.1.0 (commit de53866) keep working.

These tests pass on that commit too, but for the refusal of its cache. It wrote `objects.pt`, `cache-unversioned.pt`
and the JSON files in `data/` on a CPU, the latter by commands like those below. Their timings mean nothing.
"""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from sp_attn import Link, Links
from tests.launching import ON_CPU, python, torchrun

DATA = Path(__file__).parent / "data"
LINKS = DATA / "links.json"
SHAPE = ["--tokens", 64, "--heads", 4, "--kv-heads", 2, "--head-dim", 16, "--batch", 1, "--dtype", "fp32"]
WORKLOAD = ["--workloads", "small", *SHAPE, "--causal", "--window", 32, "--backward"]


def fields(value, path=""):
    """The path and type of every value in a JSON document. All items of a list share one path."""
    if path.endswith(".one_device_ms"):  # by kernel, and their timings decide which kernels are listed
        return fields(list(value.values()), f"{path}.*")
    if isinstance(value, dict):
        return {field for name, item in value.items() for field in fields(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if value is None:  # a field that may be null has no one type
        return {(path, "any")}
    return {(path, "any"), (path, "number" if type(value) in (int, float) else type(value).__name__)}


def assert_has_all_fields(written, name):
    old, new = json.loads((DATA / name).read_text()), json.loads(written.read_text())
    assert new["version"] == old["version"] == 1
    assert fields(old) - fields(new) == set()


def succeeds(result):
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `python -m` in this process, which saves importing PyTorch. Returns the exit status and the output."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module(module, run_name="__main__")
        return ended.value.code, capsys.readouterr().out

    return run


def test_the_program():
    result = torchrun(2, "-m", "tests.compatibility.released_program", LINKS, timeout=600, env=ON_CPU)
    assert succeeds(result).count("the program has finished") == 2


def test_the_benchmark(tmp_path):
    written = tmp_path / "bench.json"
    choices = ["--strategies", "auto", "ulysses", "ring", "gather", "--layout", "zigzag", "--backend", "torch"]
    settings = ["--links", LINKS, "--rank-check", "--rounds", 1, "--timeout", 300, "--trace", tmp_path / "traces"]
    arguments = "--nproc", 2, *WORKLOAD, *choices, *settings, "--json", written
    succeeds(python("-m", "sp_attn.bench", *arguments, timeout=600, env=ON_CPU))
    assert_has_all_fields(written, "bench.json")
    document = json.loads(written.read_text())
    assert document["links"]["intra"]["latency"] == json.loads(LINKS.read_text())["intra"]["latency"]
    assert [row["status"] for row in document["results"][0]["rows"]] == ["ok"] * 4
    assert len(list((tmp_path / "traces").iterdir())) == 2


def test_link_profiles(tmp_path):
    intra = json.loads(LINKS.read_text())["intra"]
    assert Links.load(LINKS) == Links(Link(intra["latency"], intra["bandwidth"]), Link(25e-6, 45e9), ranks_per_node=2)
    written = tmp_path / "links.json"
    succeeds(torchrun(2, "-m", "sp_attn.bench", "--measure-links", written, "--rounds", 1, timeout=600, env=ON_CPU))
    assert_has_all_fields(written, "links.json")


@pytest.mark.parametrize(
    "flags",
    [
        [*SHAPE, "--causal", "--window", 32, "--backward", "--layout", "contiguous"],
        ["--documents", 40, 24, "--heads", 4, "--no-causal", "--no-backward"],
    ],
    ids=["tokens", "documents"],
)
def test_the_planner(command, flags):
    status, output = command("sp_attn.plan", "--ranks", 4, "--links", LINKS, *flags)
    assert status == 0
    assert all(word in output for word in ("ulysses", "hybrid-u2", "ring", "gather", "chosen", "2 rank(s) per node"))


def test_the_doctor(command):
    status, output = command("sp_attn.doctor", "--markdown")
    assert status == 0 and "| `fa3`" in output
    status, output = command("sp_attn.doctor", "--backend", "ascend")
    assert status == 1 and "ascend cannot run here" in output


@pytest.mark.parametrize("module", ["sp_attn.bench", "sp_attn.plan", "sp_attn.doctor"])
def test_a_bad_flag_exits_with_2(command, module):
    assert command(module, "--no-such-flag")[0] == 2


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (
            "replay-time.json",
            "--world-size 2 --rounds 1 --sample-ms 1 --links nvlink --contenders sp_attn/ring yunchang/u2",
        ),
        pytest.param("replay-memory.json", "memory --world-sizes 2", marks=pytest.mark.slow),
    ],
    ids=["time", "memory"],
)
def test_replay(tmp_path, name, arguments):
    written = tmp_path / name
    succeeds(
        python(
            "-m", "benchmarks.replay", *arguments.split(), "--tokens", 64, "--json", written, timeout=600, env=ON_CPU
        )
    )
    assert_has_all_fields(written, name)


def test_a_stored_replay_is_plotted(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # which the command would set for good
    picture = tmp_path / "replay.svg"
    assert command("benchmarks.replay", "plot", DATA / "replay-time.json", picture)[0] == 0
    assert "sp_attn auto" in picture.read_text()


def test_modules_and_layouts_that_the_release_pickled_still_work():
    saved = torch.load(DATA / "objects.pt", weights_only=False)
    q = torch.zeros(1, 8, 1, 8)
    v = torch.arange(8.0).view(1, 8, 1, 1).expand_as(q)
    windowed = saved["causal"](q, q, v, saved["layout"])
    torch.testing.assert_close(windowed[0, :, 0, 0], torch.tensor([0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]))
    torch.testing.assert_close(saved["skipping"](q, q, v), torch.full_like(q, 3.5))
    torch.testing.assert_close(saved["sparse"](q, q, v), torch.full_like(q, 7.0))  # two branches, each the mean


def test_a_cache_that_the_release_pickled_is_refused_as_it_names_no_rank():
    with pytest.raises(ValueError, match="fill a new cache"):
        torch.load(DATA / "cache-unversioned.pt", weights_only=False)
