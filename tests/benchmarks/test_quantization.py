"""The benchmark of 8 bits, and the flag that the other commands have for them."""

import json
import re

import pytest
import torch

from benchmarks import quantization
from benchmarks.replay import cli as replay
from benchmarks.replay.noise import Noise
from sp_attn.plan import cli as planner
from tests import oracle
from tests.bench.test_bench import CPU, TORCHRUN, launch
from tests.plan.test_plan_cli import LLAMA, table
from tests.rounded_inputs import draw


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_the_table_has_each_modes_error_on_each_input(tmp_path, capsys):
    layer = [x.bfloat16() for x in draw(20, 300)]
    torch.save({"version": 1, "layers": {"layer 7": layer}}, tmp_path / "saved.pt")
    flags = f"--tokens 300 --heads 1 --rounds 1 --modes none-int8 fp8-fp8 --activations {tmp_path}/saved.pt"
    quantization.main(flags.split())
    rows = re.findall(r"^\| (.+?) \|.* ([\d.]+)% \|$", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, _ in rows[::3]] == [*quantization.PATTERNS, "layer 7"]
    for without, exchange, both in (rows[:3], rows[-3:]):
        assert float(without[1]) < 0.5 < float(exchange[1]) < 2 < float(both[1]) < 8

    exact, _ = oracle.plain_attention(*(x.double() for x in layer), oracle.visibility(20, 300, causal=True))
    rows = torch.tensor([0, 7, 19])
    torch.testing.assert_close(quantization.in_float64(quantization.Inputs("", *layer, True), rows), exact[:, rows])


def test_the_benchmark_checks_and_times_it(tmp_path):
    flags = ["--strategies", "ulysses", "ring", "--tokens", 256, "--rounds", 1, "--json", tmp_path / "results.json"]
    run = launch(*TORCHRUN, "--nproc-per-node", 2, "-m", "sp_attn.bench", "--quantization", "fp8-fp8", *flags)
    assert run.returncode == 0, run.stderr
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["quantization"] == {"kernel": "fp8", "exchange": "fp8"}
    assert [row["status"] for row in document["results"][0]["rows"] if row["error"] > 0.03] == ["ok", "ok"]


def test_replay_runs_it_beside_16_bits(tmp_path):
    flags = (
        "--tokens 1024 --dtype bf16 --no-causal --rounds 1 --ranks 3 --links ib --check-us 0 --quantization fp8-int8"
    )
    contenders = ["--contenders", "sp_attn/ulysses", "sp_attn-fp8-int8/ulysses"]
    assert replay.main([*flags.split(), *contenders, "--json", str(tmp_path / "results.json")]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["results"][0]["rows"]
    in_16_bits, in_8_bits = (row["ranks"][0]["bytes_sent"] for row in rows)
    assert 0.5 < in_8_bits / in_16_bits < 0.6


def test_replays_bytes_are_ordinary_as_values_and_as_scales():
    noise, scaled, bare = Noise(CPU), torch.empty(4096, dtype=torch.uint8), torch.empty(4096, dtype=torch.float8_e4m3fn)
    noise.fill(scaled)
    noise.fill(bare)
    assert 0.005 < scaled.view(torch.float32).min() < scaled.view(torch.float32).max() < 0.02
    assert scaled.view(torch.float8_e4m3fn).float().isfinite().all() and 90 < bare.float().std() < 110


def test_the_planner_prices_it(capsys):
    def chosen_ms(*flags):
        assert planner.main([*LLAMA.split(), *flags]) == 0
        return next(iter(table(capsys.readouterr().out).values())).ms

    assert chosen_ms("--quantization", "fp8-int8") < 0.85 * chosen_ms()


@pytest.mark.parametrize(("flags", "message"), [("fp8", "such as fp8-int8"), ("fp8-none --backward", "no backward")])
def test_bad_flags_name_the_fix(capsys, flags, message):
    with pytest.raises(SystemExit):
        planner.main(f"{LLAMA} --quantization {flags}".split())
    assert message in capsys.readouterr().err
