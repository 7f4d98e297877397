"""The whole-model benchmark, on the tiny models that it takes without a GPU."""

import pytest

from benchmarks.jobs.cli import main
from benchmarks.jobs.contest import ANY_SETTING, DIFFUSERS, ONE_GPU, OURS, Contender, table
from tests.launching import ON_CPU, python


def test_every_job_runs_in_replay():
    result = python("-m", "benchmarks.jobs", "--check-us", 20, "--rounds", 1, timeout=300, env=ON_CPU)
    assert result.returncode == 0, result.stdout[-4000:]
    assert result.stdout.count("### ") == result.stdout.count("Times one GPU") == 9


@pytest.mark.parametrize("setting_of_one_gpu", ["eager", ANY_SETTING])
def test_the_table_compares_with_the_fastest_one_gpu_run_of_the_setting(setting_of_one_gpu):
    samples = [
        (setting_of_one_gpu, ONE_GPU, [0.008, 0.009, 0.007]),
        ("eager", ONE_GPU, [0.010]),
        ("graphs", ONE_GPU, [0.003]),
        ("eager", OURS, [0.002]),
        ("graphs", OURS, [0.001]),
        ("eager", DIFFUSERS, [0.016]),
    ]
    rows = table([Contender(setting, name, print, samples=seconds) for setting, name, seconds in samples]).splitlines()
    assert rows[2:] == [
        "| eager | 8 (25%) | 2 (0%) | 4.00 | 16 (0%) | 0.50 |",
        "| graphs | 3 (0%) | 1 (0%) | 3.00 | failed |  |",
    ]


@pytest.mark.parametrize("flags", [["--rounds", "2"], ["--profile"]])
def test_flags_of_timing_are_refused_where_nothing_is_timed(flags, capsys):
    with pytest.raises(SystemExit):
        main(["--jobs", "llama-memory", *flags])
    assert "is not timed" in capsys.readouterr().err
