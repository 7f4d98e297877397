"""A rank that dies, raises or freezes inside a call ends every other rank, over gloo or, with a GPU, over NCCL."""

import json
import os

import pytest

from tests.comm.faulty_jobs import EXIT_ALLOWANCE, JOBS, START_TIMEOUT, TIMEOUT, WRONG_RESULT
from tests.launching import python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    result = python("-m", "tests.comm.faulty_jobs", folder, timeout=START_TIMEOUT + TIMEOUT + 90, env=env)
    assert result.returncode == 0, result.stdout
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_the_other_ranks_end_with_an_error_within_the_timeout(folder, name):
    job, exits = JOBS[name], json.loads((folder / "exits.json").read_text())[name]
    for rank in range(job.ranks):  # pytest shows these on a failure
        print(f"--- rank {rank}: {exits.get(str(rank))}\n{(folder / f'{name}.{rank}.log').read_text()[-3000:]}")
    assert (folder / f"{name}.fault").exists(), "the job never reached its fault"
    for rank in set(range(job.ranks)) - {job.victim}:
        assert str(rank) in exits, f"rank {rank} hangs"
        code, seconds = exits[str(rank)]
        assert code != 0, f"rank {rank} noticed nothing"
        assert code != WRONG_RESULT, f"rank {rank} was given a wrong result"
        assert seconds is not None and seconds < TIMEOUT + EXIT_ALLOWANCE
