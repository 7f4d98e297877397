"""`.ci/gpu` and its guard, which keep a GPU job from passing when its tests did not run."""

import sys

import pytest
import torch

from sp_attn.doctor import machine
from tests.gpu_guard import GpuGuard
from tests.launching import ON_CPU, run

pytest_plugins = ["pytester"]

PARTS = """
version = 1
[last]
alone = true
python = '''-c "assert 'hello' in open('{results}/good.log').read().splitlines()[-1]"'''
[good]
python = '''-c "print('hello from {name}')"'''
[bad]
python = '''-c "raise SystemExit('the cause')"'''
[stuck]
python = '''-c "import time; time.sleep(60)"'''
[waits]
python = '''-c "import os, time
while not os.path.exists('{results}/signals.log'): time.sleep(0.01)"'''
[signals]
python = "-c pass"
"""


def gpu_job(results, *parts, **settings):
    env = ON_CPU | {"PYTHON": sys.executable, "RESULTS": str(results), "JOBS": "1", "TIMEOUT": "120"} | settings
    return run(".ci/gpu", *parts, timeout=180, env=env)


def test_the_job_fails_where_torch_sees_no_gpu(tmp_path):
    result = gpu_job(tmp_path, "triton")
    assert result.returncode == 1
    assert "do not run on a GPU here" in result.stdout and "0 of 1 parts passed" in result.stdout


@pytest.fixture
def made_up_job(tmp_path):
    (tmp_path / "parts.toml").write_text(PARTS)
    return lambda *parts, **settings: gpu_job(tmp_path, *parts, PARTS=str(tmp_path / "parts.toml"), **settings)


def test_a_part_that_fails_or_hangs_fails_the_job_and_the_others_still_run(made_up_job, tmp_path):
    result = made_up_job("good", "bad", "stuck", TIMEOUT="2")
    summary = [line.split() for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert result.returncode == 1 and "\nthe cause\n" in result.stdout
    assert [(row[0], row[3]) for row in summary[:3]] == [("good", "passed"), ("bad", "FAILED"), ("stuck", "TIMED")]
    assert (tmp_path / "good.log").read_text().endswith("\nhello from good\n")


def test_chosen_parts_run_side_by_side(made_up_job):
    result = made_up_job("waits", "signals", JOBS="2", TIMEOUT="20")
    assert result.returncode == 0 and "2 of 2 parts passed" in result.stdout


def test_a_part_that_runs_alone_waits_for_the_others(made_up_job):
    result = made_up_job("last", "good", JOBS="2")
    assert result.returncode == 0 and result.stdout.index("good") < result.stdout.index("last")


def test_an_unknown_part_or_a_bad_setting_is_named(made_up_job):
    for result, message in ((made_up_job("god"), "no part is called god"), (made_up_job(JOBS="0"), "JOBS must be")):
        assert result.returncode == 2 and message in result.stdout


@pytest.fixture
def pretend_h100(monkeypatch):
    monkeypatch.setattr(machine, "devices", lambda: {torch.device("cuda", 0): "H100"})
    monkeypatch.setattr(machine, "arch_of", lambda device: 90)


def test_a_gpu_without_fa3_is_refused(pretend_h100, monkeypatch):
    for module in ("flash_attn_interface", "flash_attn_3", "fa3_fwd_interface"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pytest.UsageError, match=r"here:\n  fa3 \(FlashAttention-3: .*fa3-fwd: .*\)$"):
        GpuGuard(["reference", "fa3"])


@pytest.mark.parametrize(
    ("sources", "complaint"),
    [
        (["def test_a(): pass", "def test_b(): pytest.skip('written for (2,) ranks')"], None),
        (["def test_a(): pass", "@pytest.mark.skip(reason='needs CUDA')\ndef test_b(): pass"], "skipped: needs CUDA"),
        (["def test_a(): pass", "pytest.importorskip('no_such_library')"], "skipped: could not import"),
        (["def test_b(): pytest.skip('written for (2,) ranks')"], "no test passed"),
    ],
)
@pytest.mark.parametrize("processes", ["0", "2"])
def test_only_the_listed_skips_pass(pretend_h100, pytester, sources, complaint, processes):
    pytester.makepyfile(**{f"test_{number}": f"import pytest\n{source}" for number, source in enumerate(sources)})
    result = pytester.runpytest_inprocess("-n", processes, plugins=[GpuGuard(["reference"])])
    assert result.ret == (1 if complaint else 0)
    assert (complaint or "1 passed") in result.stdout.str()
