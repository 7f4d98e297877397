"""Replay's messages: what they are charged, and what they deliver."""

import pytest
import torch
import torch.distributed as dist

from benchmarks.replay.links import LINKS, Charge, PeerBytes, charge
from benchmarks.replay.noise import Noise
from benchmarks.replay.wire import HOLDS, HostWire, make_wire
from benchmarks.replay.world import Traffic, replay_world
from sp_attn.comm.group import GroupRef
from sp_attn.comm.subgroups import node_of

CPU = torch.device("cpu")
KIB, MIB = 2**10, 2**20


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
    parts = [PeerBytes(*part) for part in traffic]
    assert charge(LINKS[link], 3, range(16), parts).seconds == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("link", "group_size", "peers", "size", "channels"),
    [
        ("nvlink", 8, range(8), 4 * MIB, 32),
        ("nvlink", 8, range(8), 128 * KIB, 16),
        ("nvlink", 8, range(8), 100, 8),
        ("nvlink", 8, [1], 100, 1),
        ("nvlink", 8, [1], 16 * MIB, 12),  # NCCL's four could not carry 300 GB/s
        ("nvlink", 8, [1], 200 * MIB, 16),
        ("nvlink", 2, range(2), 64 * MIB, 32),
        ("nvlink", 8, [], 0, 1),
        ("ib", 8, range(8), 4 * MIB, 16),
        ("ib", 8, [1], 200 * MIB, 2),
        ("nvlink+ib", 16, range(16), 4 * MIB, 32),
        ("nvlink+ib", 16, [8], 4 * MIB, 2),
    ],
)
def test_a_small_message_or_a_slow_link_takes_fewer_sms(link, group_size, peers, size, channels):
    traffic = [PeerBytes(peer, size, size) for peer in peers]
    assert charge(LINKS[link], 0, range(group_size), traffic).channels == channels


def test_a_channel_moves_its_share_at_25_gb_a_second():
    traffic = [PeerBytes(peer, 8_000_000, 0) for peer in range(8)]
    assert charge(LINKS["nvlink"], 0, range(8), traffic).channel_seconds == pytest.approx(56e6 / 32 / 25e9)


@pytest.mark.parametrize(
    ("link", "group_size", "apart"), [("nvlink+ib", 16, True), ("nvlink+ib", 8, False), ("ib", 16, False)]
)
def test_only_a_group_that_spans_two_kinds_of_link_runs_beside_the_others(link, group_size, apart):
    assert charge(LINKS[link], 0, range(group_size), [PeerBytes(1, 8, 8)]).between_nodes == apart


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
    first, second = wire.transfer(Charge(2.0), []), wire.transfer(Charge(3.0), [])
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


def test_an_all_reduce_is_a_message_that_keeps_this_ranks_values():
    with replay_world(4, HostWire()) as world:
        values = torch.arange(8.0)
        dist.all_reduce(values)
        assert values.tolist() == list(range(8))
        # Three of four shares, to reduce and again to gather.
        assert world.traffic == Traffic(1, 48, 48, pytest.approx(15e-6 + 48 / 300e9))


def test_a_nodes_own_group_uses_the_nodes_link():
    with replay_world(16, HostWire()) as world:
        world.rank, world.links = 11, LINKS["nvlink+ib"]
        node = node_of(GroupRef(dist.new_group()).resolve(), 8).handle
        assert (node.rank(), dist.get_process_group_ranks(node)) == (3, list(range(8, 16)))
        dist.all_to_all_single(torch.empty(800), torch.zeros(800), group=node)
        assert world.traffic == Traffic(1, 2800, 2800, pytest.approx(15e-6 + 2800 / 300e9))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("hold", HOLDS)
def test_a_gpus_wire_fills_its_buffers_alone_with_ordinary_values(hold):
    device = torch.device("cuda", 0)
    wire = make_wire(device, hold)
    sizes = [0, 1, 7, 8, 1001, 4_200_001] * 4  # more buffers than one launch takes
    memories = [torch.full((size + 4,), torch.nan, dtype=torch.bfloat16, device=device) for size in sizes]
    buffers = [memory[index // 6 :][:size] for index, (memory, size) in enumerate(zip(memories, sizes, strict=True))]
    wire.transfer(charge(LINKS["nvlink"], 0, range(8), [PeerBytes(1, MIB, MIB)]), buffers)()
    for memory, buffer in zip(memories, buffers, strict=True):
        assert memory.isnan().sum() == 4
        assert (buffer.abs() < 10).all()
        assert len(buffer) < 1000 or 0.8 < buffer.float().std() < 1.2
