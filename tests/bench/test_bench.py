"""The benchmark: its workloads, its check against SDPA, its flags, and whole runs over gloo."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.distributed.run import parse_args as parse_torchrun_args

from sp_attn.bench.check import ERROR_LIMITS, SAMPLED_QUERIES, Reference
from sp_attn.bench.cli import build_parser, main
from sp_attn.bench.flags import chosen_workloads
from sp_attn.bench.instruments import MIB, peak_bytes
from sp_attn.bench.variants import list_variants, run_step
from sp_attn.bench.workloads import WORKLOADS, Workload

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
MASKS = [
    {},
    {"causal": True},
    {"window": 7},
    {"causal": True, "window": 7},
    {"cu_seqlens": (0, 1, 1, 20, 45)},
    {"causal": True, "window": 9, "cu_seqlens": (0, 5, 30, 45)},
]


def launch(*arguments):
    """Run Python on the CPU. On a timeout torchrun gets SIGTERM, on which it stops its ranks."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=240)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def dense_mask(workload):
    mask = torch.ones(workload.tokens, workload.tokens, dtype=torch.bool)
    if workload.cu_seqlens:
        mask = torch.block_diag(*(mask[start:end, start:end] for start, end in pairwise(workload.cu_seqlens)))
    if workload.window is not None:
        mask = mask.triu(-workload.window).tril(workload.window)
    return mask.tril() if workload.causal else mask


def plain_attention(workload, inputs):
    """(out,) or (out, dq, dk, dv) in float64, from the definition."""

    def attend(q, k, v):
        k, v = (x.repeat_interleave(workload.heads // workload.kv_heads, dim=2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(workload.head_dim)
        weights = scores.masked_fill(~dense_mask(workload), -math.inf).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    return run_step(attend, *(x.double() for x in inputs))


@pytest.mark.parametrize("mask", MASKS)
def test_flops_count_the_visible_pairs(mask):
    workload = Workload("test", 45, 6, 2, head_dim=16, batch=3, **mask)
    forward = 2 * 2 * 3 * 6 * 16 * dense_mask(workload).sum().item()
    assert workload.flops == forward
    assert workload.changed(backward=True).flops == 3.5 * forward


def test_packed_workload_has_the_stated_documents_and_scales_with_the_sequence():
    packed = WORKLOADS["packed-128k"]
    lengths = [end - start for start, end in pairwise(packed.cu_seqlens)]
    assert Counter(lengths) == {32768: 1, 16384: 2, 8192: 3, 4096: 4, 2048: 6, 1024: 8, 512: 8}
    assert lengths != sorted(lengths, reverse=True)
    assert packed.changed(tokens=1024).cu_seqlens == tuple(end // 128 for end in packed.cu_seqlens)


@pytest.mark.parametrize("mask", MASKS)
def test_check_accepts_plain_attention(mask):
    workload = Workload("test", 45, 6, 2, head_dim=16, batch=2, dtype="fp32", backward=True, **mask)
    reference = Reference(workload, workload.random_inputs(45, CPU))
    positions = torch.arange(3, 45, 2)
    results = [x[:, positions] for x in plain_attention(workload, reference.inputs)]
    assert reference.error(results, positions) < 1e-12
    assert reference.error([x * 1.05 for x in results], positions) == pytest.approx(0.05)


@pytest.mark.parametrize("index", range(4), ids=["out", "dq", "dk", "dv"])
def test_sampled_check_sees_a_wrong_stretch_and_any_nan(index):
    tokens = 2 * SAMPLED_QUERIES + 77
    workload = Workload("test", tokens, 2, 1, head_dim=16, causal=True, backward=True)
    reference = Reference(workload, workload.random_inputs(tokens, CPU))
    results = [x.bfloat16() for x in plain_attention(workload, reference.inputs)]
    positions = torch.arange(tokens)
    assert reference.error(results, positions) < ERROR_LIMITS["bf16"] / 4

    results[index][:, 700:706] *= 0.7
    assert reference.error(results, positions) > ERROR_LIMITS["bf16"]
    results[index][0, 333, 0, 0] = math.nan
    assert reference.error(results, positions) == math.inf


def test_peak_memory_counts_live_tensors_only():
    existing = torch.empty(8 * MIB, dtype=torch.uint8)

    def call():
        for _ in range(5):
            existing[: 2 * MIB].clone()
        return existing[:MIB].clone(), existing[: 2 * MIB].clone()

    assert peak_bytes(call, CPU) == 3 * MIB


@pytest.mark.parametrize(
    ("workload", "auto", "others"),
    [
        ("wan-720p", ["contiguous"], "contiguous"),
        ("window-128k", ["contiguous"], "contiguous"),
        ("llama-32k", ["contiguous", "zigzag"], "zigzag"),
        ("packed-128k", ["contiguous", "balanced"], "balanced"),
    ],
)
def test_layouts_suit_the_mask(workload, auto, others):
    assert [(variant.label, variant.layout) for variant in list_variants(WORKLOADS[workload], 8)] == [
        *(("auto", layout) for layout in auto),
        ("ulysses", "contiguous"),
        *((label, others) for label in ("ring", "gather", "hybrid-u2", "hybrid-u4")),
    ]
    assert {variant.layout for variant in list_variants(WORKLOADS[workload], 8, layout="zigzag")} == {"zigzag"}


def test_a_changed_workload_loses_its_name():
    flags = ["--workloads", "llama-32k", "llama-32k-train", "--backward"]
    changed, unchanged = chosen_workloads(build_parser().parse_args(flags), [])
    assert (changed.name, changed.backward, changed.tokens) == ("llama-32k-custom", True, 32768)
    assert unchanged.name == "llama-32k-train"


def test_every_flag_gets_through_torchrun():
    flags = [flag for action in build_parser()._actions for flag in action.option_strings]
    assert {"--json", "--links", "--measure-links", "--no-causal", "--nproc"} < set(flags)
    for flag in set(flags) - {"--nproc"}:  # which replaces torchrun
        parsed = parse_torchrun_args(["--nproc-per-node", "8", "-m", "sp_attn.bench", flag, "1"])
        assert parsed.training_script_args == [flag, "1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workloads llama", "llama-32k"),
        ("--tokens 0", "above 0"),
        ("--heads 6 --kv-heads 4", "--kv-heads"),
        ("--backend fa9", "fa9"),
        ("--strategies ring hybrid --nproc 3", "divisor"),
        ("--json no/such/folder/results.json", "does not exist"),
        ("--links no-such-profile.json", "no-such-profile.json: cannot read"),
        ("--measure-links links.json", "2 or more ranks"),
        ("--measure-links links.json --nproc 2 --no-causal", "--causal has no effect"),
    ],
)
def test_bad_flags_name_the_fix(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(flags.split())
    assert stop.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_nproc_launches_ranks_and_reports_every_strategy(tmp_path):
    slow = {"latency": 100.0, "bandwidth": 1e9}
    links = {"ranks_per_node": 2, "intra": slow, "inter": slow}
    (tmp_path / "links.json").write_text(json.dumps({"version": 1} | links))
    run = launch(
        *("-m", "sp_attn.bench", "--nproc", 4, "--tokens", 203, "--backward", "--rounds", 2),
        *("--json", tmp_path / "results.json", "--trace", tmp_path / "traces", "--links", tmp_path / "links.json"),
    )
    assert run.returncode == 0, run.stderr
    assert "not representative" in run.stdout
    assert "round 2 of 2" in run.stderr

    document = json.loads((tmp_path / "results.json").read_text())
    assert (document["version"], document["world_size"], document["representative"]) == (1, 4, False)
    assert document["links"] == links
    (result,) = document["results"]
    assert {row["strategy"] for row in result["rows"]} == {"auto", "ulysses", "ring", "gather", "hybrid-u2"}
    flops = 3.5 * 4 * 8 * 64 * 203 * 204 / 2
    trace = (tmp_path / "traces" / "small-custom-rank3.json").read_text()
    for row in result["rows"]:
        assert row["status"] == "ok"
        assert row["plan"]["predicted_ms"] >= slow["latency"] * 1e3
        assert 0 < row["error"] < ERROR_LIMITS["fp32"]
        assert row["tflops_per_device"] == pytest.approx(flops / 4 / (row["ms"] / 1e3) / 1e12)
        assert row["efficiency"] == pytest.approx(result["one_device"]["ms"] / 4 / row["ms"])
        assert row["peak_mib"] * MIB >= 51 * (8 + 8 + 4 + 4) * 64 * 4  # out, dq, dk and dv
        assert row["strategy"] in run.stdout
        assert f"{row['strategy']}/{row['layout']}" in trace


def test_a_wrong_result_on_one_rank_fails_the_run(tmp_path):
    script = tmp_path / "faulty.py"
    script.write_text(
        "import os\n"
        "from sp_attn import SPAttention\n"
        "from sp_attn.bench.cli import main\n"
        "right = SPAttention.forward\n"
        "if os.environ['RANK'] == '1':\n"
        "    SPAttention.forward = lambda *args, **kwargs: right(*args, **kwargs) * 1.01\n"
        "raise SystemExit(main())\n"
    )
    flags = ["--strategies", "ring", "--tokens", 64, "--rounds", 1, "--json", tmp_path / "results.json"]
    run = launch(*TORCHRUN, "--nproc-per-node", 2, script, *flags)
    assert run.returncode != 0
    assert "WRONG: ring" in run.stdout, run.stderr
    (row,) = json.loads((tmp_path / "results.json").read_text())["results"][0]["rows"]
    assert row["status"] == "wrong"
