"""A store outlives restarts and destroyed groups. What they left in it must not be taken for the new group's."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.comm.ranks import interrupted_after, on_ranks, outcome
from tests.launching import free_ports, python


def after_only_some_called(rank, first):
    for callers in ([0], [0, 1], [2]):
        if rank.number in callers:
            assert "did not arrive" in outcome(rank.attend, timeout=0.2)
        rank.start_again()
    time.sleep(0 if rank.number == first else 0.3)
    results = [outcome(rank.attend, value, timeout=20) for value in (1.0, 2.0)]
    rank.start_again()
    return [*results, outcome(rank.attend, 3.0, timeout=20)]


@pytest.mark.parametrize("first", [0, 1])
def test_a_new_group_starts_afresh_after_only_some_ranks_had_called(first):
    assert on_ranks(3, after_only_some_called, first) == [[1.0, 2.0, 3.0]] * 3


def after_a_rank_left_while_waiting(rank):
    """It leaves no verdict, so it still seems to be waiting when rank 1 comes."""
    if rank.number == 0:
        with interrupted_after(0.3), pytest.raises(KeyboardInterrupt):
            rank.attend()
    rank.start_again()
    time.sleep(0.3 * (rank.number == 0))
    return outcome(rank.attend, timeout=20)


def test_an_arrival_from_before_does_not_count():
    assert on_ranks(2, after_a_rank_left_while_waiting) == [1.0, 1.0]


def after_a_smaller_world(rank):
    """Rank 2 is new, and comes first."""
    for size in (2, 3):
        rank.sync()
        if dist.is_initialized():
            dist.destroy_process_group()
        rank.size = size
        if rank.number < size:
            rank.start_afresh()
            time.sleep(0.3 * (rank.number < 2))
            result = outcome(rank.attend, float(size), timeout=20)
        else:
            rank.sync(), rank.sync()
    return result


def test_a_job_may_come_back_with_more_ranks():
    assert on_ranks(3, after_a_smaller_world) == [3.0] * 3


@pytest.mark.parametrize("shared_store", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_of_two_agents_restarts_and_finishes(tmp_path, shared_store):
    (port,) = free_ports(1)
    env = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(not shared_store))}

    def agent(is_host):
        return python(
            *("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={is_host}"),
            *("--local-addr=127.0.0.1", "-m", "tests.comm.restarted_job", tmp_path),
            timeout=200,
            env=env,
        )

    with ThreadPoolExecutor(2) as pool:
        agents = list(pool.map(agent, (1, 0)))
    assert [agent.returncode for agent in agents] == [0, 0], "\n".join(agent.stdout[-4000:] for agent in agents)
    done = [(tmp_path / f"done.{rank}").read_text() for rank in range(2)]
    assert sorted(done) == [f"[0.5, 1.5, 2.5] after {count} restarts" for count in (0, 1)]
