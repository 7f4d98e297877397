"""Replay on the CPU: what messages are charged, each contender's wiring, and whole runs.

Run as a script under torchrun, this file checks the contenders' results over gloo.
"""

import importlib.util
import itertools
import json
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.replay import kernels, race, timing
from benchmarks.replay.cli import main
from benchmarks.replay.contenders import own_contenders, single_device_contenders
from benchmarks.replay.links import LINKS, charge
from benchmarks.replay.peers import peer_contenders
from benchmarks.replay.race import Race
from benchmarks.replay.wire import HostWire, Noise
from benchmarks.replay.world import Traffic, replay_world
from sp_attn.bench.workloads import Workload
from sp_attn.bench.world import init_world
from tests.bench.test_bench import CPU, TORCHRUN, launch, plain_attention

HAS_YUNCHANG = importlib.util.find_spec("yunchang") is not None
needs_yunchang = pytest.mark.skipif(not HAS_YUNCHANG, reason="yunchang is not installed")
TINY = Workload("tiny", 128, 8, 8, head_dim=16, dtype="fp16")
SHARD_BYTES = 16 * 8 * 16 * 2  # of q, k or v on one of 8 ranks


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("link", "traffic", "seconds"),
    [
        ("nvlink", [(1, 3_000_000, 600_000)], 15e-6 + 10e-6),
        ("nvlink", [(1, 0, 3_000_000), (2, 600_000, 3_000_000)], 15e-6 + 20e-6),
        ("nvlink", [(3, 10**9, 10**9), (4, 0, 0)], 15e-6),
        ("ib", [(1, 450_000, 0), (9, 450_000, 0)], 25e-6 + 20e-6),
        ("nvlink+ib", [(7, 3_000_000, 0), (8, 0, 0)], 15e-6 + 10e-6),
        ("nvlink+ib", [(7, 3_000_000, 0), (8, 0, 450_000)], 25e-6 + 10e-6),
        ("nvlink+ib", [(7, 30_000_000, 0), (8, 450_000, 0)], 15e-6 + 100e-6),
    ],
)
def test_rank_3_is_charged_for_its_busier_direction_and_slower_link(link, traffic, seconds):
    assert charge(LINKS[link], 3, traffic).seconds == pytest.approx(seconds)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("start", "size"), [(0, 1001), (0, 4_200_001), (1, 4_200_001)])
def test_noise_fills_the_buffer_alone_with_ordinary_values(dtype, start, size):
    memory = torch.full((start + size + 1,), torch.nan, dtype=dtype)
    buffer = memory[start:-1]
    Noise(CPU).fill(buffer)
    assert 0.5 < buffer.float().std() < 2
    assert buffer.abs().max() < 10
    assert memory.isnan().sum() == start + 1


def test_host_wire_delivers_messages_one_after_another(monkeypatch):
    slept = []
    monkeypatch.setattr("time.perf_counter", lambda: 100.0)
    monkeypatch.setattr("time.sleep", slept.append)
    wire = HostWire()
    first, second = wire.transfer(2.0, []), wire.transfer(3.0, [])
    second()
    first()
    assert slept == [5.0, 2.0]


def test_all_to_all_takes_uneven_and_zero_splits_on_a_subgroup():
    with replay_world(16, HostWire()) as world:
        world.rank, world.links = 5, LINKS["nvlink+ib"]
        group = dist.new_group([1, 5, 9, 13])
        assert (dist.get_rank(), dist.get_rank(group), dist.get_world_size(group)) == (5, 1, 4)
        assert dist.get_process_group_ranks(group) == [1, 5, 9, 13]

        output = torch.full((70,), torch.nan)
        group.alltoall_base(output, torch.zeros(1045), [20, 50, 0, 0], [0, 1000, 45, 0]).wait()
        assert output.isfinite().all()
        assert world.traffic == Traffic(1, 180, 80, pytest.approx(25e-6 + 180 / 45e9))

        dist.all_to_all_single(torch.empty(8, 3), torch.zeros(8, 3), group=group)
        assert (world.traffic.bytes_sent, world.traffic.bytes_received) == (180 + 72, 80 + 72)
        with pytest.raises(ValueError, match="do not deal 70 rows"):
            group.alltoall_base(output, torch.empty(0), [1, 1, 1, 1], [0, 0, 0, 0])
    assert not dist.is_initialized()


def test_a_batch_of_sends_and_receives_is_one_full_duplex_message():
    with replay_world(4, HostWire()) as world:
        operations = [dist.P2POp(dist.isend, torch.zeros(100), 1) for _ in range(2)]
        operations += [dist.P2POp(dist.irecv, torch.full((150,), torch.nan), 3)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        assert world.traffic == Traffic(1, 800, 600, pytest.approx(15e-6 + 800 / 300e9))
        assert operations[-1].tensor.isfinite().all()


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


def replay(flags, tmp_path):
    path = tmp_path / "results.json"
    status = main([*flags.split(), "--json", str(path)])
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
    status, document = replay("memory --tokens 512 --no-causal --world-sizes 4 16", tmp_path)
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
