"""Replay on the CPU: each contender's wiring, and whole runs.

Run as a script under torchrun, this file checks the contenders' results over gloo.
"""

import importlib.util
import itertools
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import sp_attn
from benchmarks import planning
from benchmarks.replay import kernels, meetings, race, timing
from benchmarks.replay.call_count import count_calls
from benchmarks.replay.cli import main
from benchmarks.replay.contenders import own_contenders, single_device_contenders
from benchmarks.replay.links import LINKS
from benchmarks.replay.peers import peer_contenders
from benchmarks.replay.race import Race
from benchmarks.replay.wire import HostWire
from benchmarks.replay.world import replay_world
from sp_attn.bench.workloads import Workload
from sp_attn.bench.world import init_world
from tests.bench.test_bench import CPU, TORCHRUN, launch, plain_attention

HAS_YUNCHANG = importlib.util.find_spec("yunchang") is not None
needs_yunchang = pytest.mark.skipif(not HAS_YUNCHANG, reason="yunchang is not installed")
TINY = Workload("tiny", 128, 8, 8, head_dim=16, dtype="fp16")
SHARD_BYTES = 16 * 8 * 16 * 2  # of q, k or v on one of 8 ranks
REFUSE_RINGS = """
class SPAttention(SPAttention):
    def __init__(self, group=None, **options):
        if options["strategy"] == "ring":
            from sp_attn.errors import UnsupportedError
            raise UnsupportedError("no rings")
        super().__init__(group, **options)
"""


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("name", "messages", "shards"),
    [
        ("sp_attn/ulysses/contiguous", None, 4 * 7 / 8),
        ("sp_attn/ring/contiguous", None, 2 * 7),
        ("torch/allgather", 1, 2 * 7),
        ("torch/alltoall", 7, 2 * 7),
        pytest.param("yunchang/u8r1", 4, 4 * 7 / 8, marks=needs_yunchang),
        pytest.param("yunchang/u4r2", 5, 4 * 3 / 4 + 2, marks=needs_yunchang),
        pytest.param("yunchang/u1r8", 7, 2 * 7, marks=needs_yunchang),
    ],
)
def test_contenders_move_the_bytes_that_their_method_needs(name, messages, shards):
    contenders = [each for each in own_contenders(TINY, 8) + peer_contenders(TINY, 8) if each.name == name]
    with replay_world(8, HostWire()) as world:
        (entry,) = Race(world, TINY, CPU).enter(contenders, ["ib"], [0, 3, 7])
    assert [run.rank for run in entry.runs] == [0, 3, 7], entry.reason
    for run in entry.runs:
        assert run.traffic.bytes_sent == run.traffic.bytes_received == shards * SHARD_BYTES
        assert messages in (None, run.traffic.messages)


def test_each_replayed_rank_runs_its_own_plan():
    causal = TINY.changed(causal=True)
    ring = [each for each in own_contenders(causal, 8, "contiguous") if "ring" in each.name]
    with replay_world(8, HostWire()) as world:
        (entry,) = Race(world, causal, CPU).enter(ring, ["ib"], [0, 3, 7])
    assert [run.traffic.bytes_received / (2 * SHARD_BYTES) for run in entry.runs] == [0, 3, 7]


def test_contenders_compute_attention_over_real_ranks(tmp_path):
    run = launch(*TORCHRUN, "--nproc-per-node", 4, __file__, tmp_path)
    assert run.returncode == 0, run.stderr
    expected = {"fa3+cudnn", "cudnn", "torch/alltoall"}
    if HAS_YUNCHANG:
        expected |= {"yunchang/u4r1", "yunchang/u2r2", "yunchang/u1r4"}
    for rank in range(4):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {name for name, _, _ in errors} >= expected
        assert [case for case in errors if not case[-1] < 5e-3] == []


def batch_with_self_sends(operations, batch=dist.batch_isend_irecv):
    """In a ring of one, yunchang sends its gradients to itself, which NCCL can do and gloo cannot."""
    if operations[0].group.size() > 1:
        return batch(operations)
    for send, receive in zip(operations[::2], operations[1::2], strict=True):
        receive.tensor.copy_(send.tensor)
    return []


def write_errors_over_gloo(folder):
    init_world(120)
    dist.batch_isend_irecv = batch_with_self_sends
    errors = []
    for causal in (False, True):
        workload = TINY.changed(kv_heads=4, causal=causal, backward=True)
        inputs = workload.random_inputs(workload.tokens, CPU)
        expected = plain_attention(workload, inputs)
        for contender in peer_contenders(workload, 4) + single_device_contenders(workload, CPU):
            if contender.name == "sp_attn" or (contender.name.startswith("yunchang") and not HAS_YUNCHANG):
                continue
            seat = contender.seat(LINKS["nvlink"])
            results = seat.step(*(x[:, seat.positions] for x in inputs))
            for result, whole in zip(results, expected, strict=True):
                exact = whole[:, seat.positions]
                errors.append((contender.name, causal, ((result - exact).norm() / exact.norm()).item()))
    with open(f"{folder}/{dist.get_rank()}.json", "w") as file:
        json.dump(errors, file)
    dist.barrier()
    dist.destroy_process_group()


def replay(flags, tmp_path, check=("--check-us", "0")):
    path = tmp_path / "results.json"
    status = main([*flags.split(), *check, "--json", str(path)])
    return status, json.loads(path.read_text())


def test_a_run_reports_the_slowest_rank_and_writes_a_trace(tmp_path, capsys):
    flags = f"--tokens 128 --backward --rounds 3 --contenders sp_attn/auto torch --trace {tmp_path}"
    status, document = replay(flags, tmp_path)
    assert (status, document["version"], list(document["links"])) == (0, 1, ["nvlink", "ib"])
    (result,) = document["results"]
    assert result["ideal_ms"] == min(result["one_device_ms"].values()) / 8
    assert len(result["rows"]) == 8
    output, trace = capsys.readouterr().out, (tmp_path / "small-custom.json").read_text()
    assert "Modelled" in output
    for row in result["rows"]:
        assert [rank["rank"] for rank in row["ranks"]] == [0, 3, 7]
        assert row["ms"] == max(sorted(rank["samples_ms"])[1] for rank in row["ranks"])
        assert row["efficiency"] == result["ideal_ms"] / row["ms"]
        assert f"| {row['contender']} |" in output
        assert f"{row['contender']} {row['link']}" in trace


def test_each_rank_is_sampled_first_in_turn(tmp_path, monkeypatch):
    counter = itertools.count(1)
    monkeypatch.setattr(race, "steady_sample", lambda *_: timing.Sample(next(counter), 0))
    _, document = replay("--tokens 128 --rounds 3 --links ib --contenders sp_attn/ulysses", tmp_path)
    (row,) = document["results"][0]["rows"]
    assert [min(row["ranks"], key=lambda rank: rank["samples_ms"][n])["rank"] for n in range(3)] == [0, 3, 7]


def test_calls_are_repeated_to_fill_a_sample():
    calls = []
    timing.steady_sample(lambda: calls.append(1), rough_seconds=0.03, sample_ms=100, device=CPU)
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("host_times", "device_seconds", "own_seconds"),
    [([1, 1, 1, 10, 10, 10, 10, 10], 10, 1), ([9, 9, 9, 3, 3, 3, 3, 3], 5.25, 3), ([4], 100, 4)],
    ids=["a full queue", "a slow host", "one call"],
)
def test_host_time_leaves_out_calls_behind_a_long_queue(host_times, device_seconds, own_seconds):
    assert timing.unblocked_host_seconds(host_times, device_seconds) == own_seconds


def test_each_meeting_keeps_the_host_busy_forward_and_backward(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(meetings, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    with replay_world(2, HostWire(), meeting_seconds=10) as world:
        q = torch.randn(1, 4, 2, 16, requires_grad=True)
        out = sp_attn.SPAttention()(q, q, q, sp_attn.Layout.contiguous(8))
        assert world.traffic.meetings == 1
        out.sum().backward()
        assert world.traffic.meetings == 2
    assert next(ticks) == 22  # each read the clock from its start to 10 ticks later


def test_the_checks_cost_is_measured_among_real_processes(tmp_path, capsys):
    flags = "--tokens 128 --world-size 2 --rounds 1 --links ib --contenders sp_attn/ring"
    _, document = replay(flags, tmp_path, check=())
    assert document["check"]["measured_on_ranks"] == 2 and document["check"]["meeting_us"] > 0
    assert f"{document['check']['meeting_us']:.1f} us, as measured among 2 processes" in capsys.readouterr().out


@pytest.fixture(scope="module")
def other_checkout(tmp_path_factory):
    """This package, changed to refuse rings."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(Path(sp_attn.__file__).parent, folder / "sp_attn")
    with open(folder / "sp_attn/__init__.py", "a") as file:
        file.write(REFUSE_RINGS)
    return folder


def test_another_checkout_runs_its_own_code_beside_ours_without_the_check(other_checkout, tmp_path, capsys):
    flags = f"--tokens 128 --backward --rounds 1 --links ib --peer-ranks 3 --baseline {other_checkout} --contenders"
    status, document = replay(f"{flags} sp_attn/ring sp_attn/auto baseline/ring baseline/auto torch/allg", tmp_path)
    rows = {row["contender"]: row for row in document["results"][0]["rows"]}
    assert status == 0
    assert rows["sp_attn/ring/zigzag"]["status"] == "ok"
    assert (rows["baseline/ring/zigzag"]["status"], rows["baseline/ring/zigzag"]["reason"]) == ("refused", "no rings")
    assert [rank["rank"] for rank in rows["torch/allgather"]["ranks"]] == [3]
    ours, theirs = (rows[f"{name}/auto/zigzag"]["ranks"][0] for name in ("sp_attn", "baseline"))
    assert (ours["meetings"], theirs["meetings"]) == (2, 0)
    assert ours["bytes_sent"] == theirs["bytes_sent"] > 0
    assert 0 < theirs["python"]["functions"] <= ours["python"]["functions"]
    assert "| small-custom | baseline |" in capsys.readouterr().out


def test_calls_are_counted_without_replays_stand_ins():
    def leaf():
        pass

    def call():
        leaf()
        leaf()
        timing.time_calls(leaf, 5, CPU)
        json.JSONEncoder()

    assert count_calls(call, Path(__file__).parent) == (2, 1, 3, 4)


def test_planning_reports_every_strategy(capsys):
    planning.main(["--mixes", "1", "--most-documents", "300"])
    output = capsys.readouterr().out
    assert re.findall(r"^\| (\S+) \| sp_attn", output, re.MULTILINE) == [
        "auto",
        "ulysses",
        "hybrid-u4",
        "ring",
        "gather",
    ]
    assert 1 <= float(re.search(r"causal work: .* worst ([\d.]+)", output)[1]) <= 1.05


def test_planning_reports_both_checkouts(other_checkout, capsys):
    planning.main(f"--baseline {other_checkout} --strategies gather --mixes 1 --most-documents 300".split())
    lines = capsys.readouterr().out.splitlines()
    for name in ("sp_attn", "baseline"):
        (row,) = (line for line in lines if line.startswith(f"| gather | {name} |"))
        layout, first, warm, added = map(float, row.split("|")[3:-1])
        assert added == pytest.approx(layout + first - warm, abs=0.021)  # four roundings
        assert any(line.startswith(f"- {name}: layout") for line in lines)


def test_planning_measures_causal_work_by_document():
    with replay_world(planning.RANKS, HostWire()) as world:
        mix = Workload("even", 8 * 64, 1, 1, cu_seqlens=tuple(range(0, 8 * 64 + 1, 64)))
        assert planning.busiest_over_mean(world, mix) == (1, 1)


def test_two_nodes_and_masks_that_peers_do_not_offer(tmp_path):
    flags = "--workloads packed-128k --tokens 512 --head-dim 16 --world-size 16 --links nvlink+ib --rounds 1"
    status, document = replay(f"{flags} --ranks 15", tmp_path)
    statuses = {row["contender"]: row["status"] for row in document["results"][0]["rows"]}
    assert status == 0
    assert statuses["sp_attn/hybrid-u8/balanced"] == statuses["sp_attn/auto/contiguous"] == "ok"
    assert statuses["yunchang/u8r2"] == statuses["torch/allgather"] == "refused"


def test_a_failing_peer_is_reported_and_the_others_go_on(tmp_path, monkeypatch, capsys):
    def broken(*args, **kwargs):
        raise RuntimeError("no engine for this shape")

    monkeypatch.setattr(kernels, "cudnn_backward", broken)
    flags = "--tokens 128 --backward --rounds 1 --links ib --contenders torch/alltoall sp_attn/ring"
    status, document = replay(flags, tmp_path)
    assert status == 0
    assert [row["status"] for row in document["results"][0]["rows"]] == ["ok", "failed"]
    assert "torch/alltoall failed: RuntimeError: no engine for this shape" in capsys.readouterr().out


def test_memory_grows_with_ranks_for_an_all_gather_and_not_for_a_ring(tmp_path):
    status, document = replay("memory --tokens 512 --no-causal --world-sizes 4 16", tmp_path, check=())
    peaks = {(row["contender"], row["world_size"]): row.get("peak_mib") for row in document["results"][0]["rows"]}
    assert status == 0
    assert peaks["torch/allgather", 16] - peaks["torch/allgather", 4] == pytest.approx(12 / 8, rel=0.05)
    assert peaks["sp_attn/ring/contiguous", 16] == pytest.approx(peaks["sp_attn/ring/contiguous", 4], rel=0.02)


def test_plot_draws_the_measured_efficiencies(tmp_path):
    pytest.importorskip("matplotlib")
    _, document = replay("--tokens 128 --rounds 1 --ranks 0 --contenders torch/alltoall", tmp_path)
    document["results"][0]["rows"][0]["efficiency"] = 0.73
    (tmp_path / "results.json").write_text(json.dumps(document))
    assert main(["plot", str(tmp_path / "results.json"), str(tmp_path / "picture.svg")]) == 0
    picture = (tmp_path / "picture.svg").read_text()
    assert all(f"<!-- {text}" in picture for text in ("73 ", "n/a ", "nvlink ", "ib ", "Modelled"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--contenders magi", "yunchang/u8r1"),
        ("--ranks 8", "--world-size"),
        ("--peer-ranks -1", "--peer-ranks must lie in 0 to 7"),
        ("--baseline docs", "has no sp_attn/__init__.py"),
        ("--check-us nan", "0 or more"),
        ("--links nvlink+ib", "--world-size 16"),
        ("--graphs", "need a GPU"),
        ("plot missing.json picture.png", "cannot read"),
    ],
)
def test_bad_flags_name_the_fix(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(flags.split())
    assert stop.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


if __name__ == "__main__":
    write_errors_over_gloo(sys.argv[1])
