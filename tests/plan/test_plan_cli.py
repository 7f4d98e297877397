"""`python -m sp_attn.plan`, and the benchmark of planning time."""

import json
import re
from collections import namedtuple

import pytest

from sp_attn.bench.cli import build_parser as benchmark_parser
from sp_attn.plan.cli import build_parser, main
from sp_attn.plan.cost import GPU
from tests.launching import python

LLAMA = "--ranks 8 --tokens 131072 --heads 32 --kv-heads 8 --causal"
Row = namedtuple("Row", "ms efficiency waves kv_mib verdict")


def table(output):
    rows = re.findall(r"^(\S+) +([\d,.]+) +(\d+)% +(\d+) +([\d,.]+) +(.+)$", output, re.MULTILINE)
    return {name: Row(*(float(x.replace(",", "")) for x in figures), verdict) for name, *figures, verdict in rows}


@pytest.fixture
def predict(capsys):
    def run(flags, *more):
        assert main([*flags.split(), *map(str, more)]) == 0
        return table(capsys.readouterr().out)

    return run


def test_every_strategy_is_listed_and_the_fastest_chosen(predict):
    rows = predict(LLAMA)
    assert set(rows) == {"ulysses", "hybrid-u4", "hybrid-u2", "ring", "gather"}
    winner, *losers = rows.values()
    assert winner.verdict == "chosen"
    ideal_ms = 4 * 32 * 128 * 131072**2 / 2 / GPU.flops / 8 * 1e3
    for row in rows.values():
        assert ideal_ms < winner.ms <= row.ms
        assert row.efficiency == pytest.approx(100 * ideal_ms / row.ms, abs=2)
        assert 1 <= row.waves <= 32
    assert all(re.search("slower|no faster", row.verdict) for row in losers)


def test_a_ring_saves_memory_by_waves_only_where_joining_them_costs_little(predict):
    assert predict(LLAMA)["ring"].waves == 2
    assert predict(f"{LLAMA} --window 4096")["ring"].waves == 1


def test_one_rank_is_one_call(predict):
    (row,) = predict("--ranks 1 --tokens 4096 --heads 8").values()
    assert (row.efficiency, row.waves, row.kv_mib, row.verdict) == (100, 1, 0, "chosen")


@pytest.mark.parametrize(
    ("flag", "low", "high"),
    [
        ("--ranks 4", 1.8, 2.2),
        ("--tokens 262144", 3.6, 4.4),
        ("--heads 64", 1.8, 2.2),
        ("--head-dim 256", 1.8, 2.2),
        ("--batch 2", 1.8, 2.2),
        ("--no-causal", 1.8, 2.2),
        ("--layout contiguous", 1.6, 2.1),
        ("--backward", 3, 5),
        ("--window 4096", 0.04, 0.15),
    ],
)
def test_flags_scale_the_time_as_they_scale_the_work(predict, flag, low, high):
    assert low < predict(f"{LLAMA} {flag}")["ring"].ms / predict(LLAMA)["ring"].ms < high


def test_held_kv_follows_the_dtype_and_the_kv_heads(predict):
    def all_waves(flags):
        row = predict(f"{LLAMA} {flags}")["gather"]
        return row.kv_mib * row.waves

    others = 131072 * 7 / 8 * 2 * 128 * 2 / 2**20  # the other ranks' K and V, per head
    assert all_waves("--kv-heads 1") == others
    assert all_waves("--kv-heads 1 --dtype fp32") == 2 * others
    assert all_waves("") >= 8 * others


def test_an_uneven_layout_is_blamed_on_attention(predict):
    assert "attention on its busiest rank" in predict(f"{LLAMA} --layout contiguous")["ring"].verdict


def test_whole_documents_need_no_traffic(predict):
    rows = predict("--ranks 8 --heads 32 --causal --documents", *[8192] * 16)
    assert rows["ring"].kv_mib == 0
    assert rows["ring"].ms < rows["ulysses"].ms


def test_a_profile_sets_the_links(predict, tmp_path):
    link = {"latency": 0, "bandwidth": 1e8}
    path = tmp_path / "links.json"
    path.write_text(json.dumps({"version": 1, "ranks_per_node": 8, "intra": link, "inter": link}))
    received = 131072 * 7 / 8 * 8 * 2 * 128 * 2
    assert predict(LLAMA, "--links", path)["gather"].ms == pytest.approx(received / 1e8 * 1e3, rel=0.05)


def test_flags_are_named_as_the_benchmarks():
    own, benchmarks = (set(parser._option_string_actions) for parser in (build_parser(), benchmark_parser()))
    assert own - benchmarks == {"--ranks", "--documents"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens 64 --heads 8", "required: --ranks"),
        ("--ranks 8 --heads 8", "--tokens --documents is required"),
        (f"{LLAMA} --documents 5 6", "not allowed with argument --tokens"),
        (f"{LLAMA} --ranks 0", "above 0"),
        (f"{LLAMA} --ranks 8192", "over the limit of 4,096"),
        (f"{LLAMA} --tokens 16M", "whole number"),
        (f"{LLAMA} --kv-heads 5", "multiple of --kv-heads"),
        (f"{LLAMA} --layout striped", "zigzag"),
        (f"{LLAMA} --links nvlink", "nvlink: cannot read a link profile"),
    ],
)
def test_bad_flags_name_the_fix(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(flags.split())
    assert stop.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_largest_job_runs_as_a_module():
    flags = ["--ranks", 1024, "--tokens", 2**24, "--heads", 64, "--kv-heads", 8, "--causal", "--backward"]
    run = python("-m", "sp_attn.plan", *flags, timeout=120)
    assert run.returncode == 0, run.stdout
    assert "Predicted by a model of an H100" in run.stdout
    rows = table(run.stdout)
    assert len(rows) == 3 + 9
    assert "GiB of K/V" in rows["gather"].verdict
