"""Each trainer on 4 ranks, with degrees 2 and 4, against the stock trainer with one process per group."""

import re

import pytest
import torch

from tests.launching import ON_CPU, python

# TRL reports its use to the Hub unless it is offline.
OFFLINE = ON_CPU | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
RANKS = 4
CASES = (  # of trainer_cases.py, which takes seconds to import
    *("trainer", "trainer-fsdp", "trainer-lora", "trainer-stream", "trainer-own-loss", "trainer-mean-of-means"),
    *("sft-packing", "sft-padding-free", "sft-completions", "sft-experts", "sft-fsdp", "sft-stream"),
    *("dpo", "dpo-lora", "dpo-fsdp", "grpo", "grpo-lora", "grpo-fsdp", "grpo-stream", "reward", "reward-fsdp"),
)
RESUMED = ("trainer", "trainer-fsdp", "trainer-lora", "trainer-stream", "sft-padding-free", "dpo", "grpo", "reward")
TIMES = ("runtime", "per_second", "_time")
QUICK = ("trainer", "sft-packing", "dpo-fsdp", "grpo", "reward")  # with degree 2; all else is slow


def needing(*jobs, slow=False):
    """A test's argument `jobs`. All jobs of the selected tests run in one launch."""
    return pytest.param(jobs, id=jobs[-1], marks=[pytest.mark.slow] if slow else [])


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    selected = [item for item in request.session.items if item.module is request.module]
    jobs = dict.fromkeys(job for item in selected for job in item.callspec.params["jobs"])
    folder = tmp_path_factory.mktemp("trainers")
    launch = python("-m", "tests.integrations.trainer_jobs", folder, *jobs, timeout=3600, env=OFFLINE)
    (log := folder / "output.txt").write_text(launch.stdout)

    def load(job, rank=0):
        file = folder / f"{job}-rank-{rank}.pt"
        assert file.exists(), f"{job} failed; all output is in {log}, and ends:\n{launch.stdout[-4000:]}"
        return torch.load(file)

    return load


def without(endings, log):
    return [{name: value for name, value in entry.items() if not name.endswith(endings)} for entry in log]


def assert_same_training(got, expected, entries=slice(None), uncompared=()):
    assert expected["moved"] > 1e-3, "the weights must move by far more than the tolerance"
    logs = [without((*TIMES, *uncompared), results["log"][entries]) for results in (got, expected)]
    for entry, expected_entry in zip(*logs, strict=True):
        assert entry == pytest.approx(expected_entry, rel=1e-4, abs=1e-5)
    assert (got["batch"], got["completions"]) == (expected["batch"], expected["completions"])
    torch.testing.assert_close(got["weights"], expected["weights"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "jobs",
    [
        needing(f"{name}.stock.{RANKS // degree}", f"{name}.split.{degree}", slow=name not in QUICK or degree != 2)
        for name in CASES
        for degree in (2, 4)
    ],
)
def test_a_group_trains_as_one_stock_process(results, jobs):
    stock, split = jobs
    for rank in range(RANKS):
        assert_same_training(results(split, rank), results(stock))
    assert results(split)["wrapper"].startswith("FSDP" if "fsdp" in split else "DistributedDataParallel")


@pytest.mark.parametrize(
    "jobs",
    [
        needing(f"{name}.split.{degree}", f"{name}.resumed.{degree}", slow=(name, degree) != ("trainer", 2))
        for name in RESUMED
        for degree in (2, 4)
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(results, jobs):
    unbroken, resumed = jobs
    for rank in range(RANKS):
        # The last entry averages over the run's own steps, and TRL stores its count of tokens in no checkpoint.
        assert_same_training(results(resumed, rank), results(unbroken, rank), slice(-1), ("num_tokens",))


@pytest.mark.parametrize("jobs", [needing("grpo-dropout.split.2", slow=True)])
def test_dropout_leaves_a_group_shuffling_as_one(results, jobs):
    first, *others = (results(*jobs, rank) for rank in range(RANKS))
    assert first["moved"] > 1e-3
    for other in others:
        assert_same_training(other, first)


REFUSALS = {
    "no trainer": "TypeError: .*takes a built Trainer",
    "degree 3": "degree must divide the number of ranks, 4; got 3",
    "degrees differ": "degree",
    "degree 0 on one rank": "degree must be",
    "group": "pass degree, not group",
    "bad option": "spiral",
    "twice": "already parallelized",
    "split model": "give the trainer a stock one",
    "own loss": "UnsupportedError: OwnLoss overrides compute_loss",
    "neftune": "UnsupportedError: .*neftune_noise_alpha",
    "batch size search": "UnsupportedError: .*auto_find_batch_size",
    "unordered": "UnsupportedError: .*dataloader_in_order",
    "rebalance": "UnsupportedError: .*batch_rebalance",
    "cut prompts": r"num_generations \(8\) must divide .*\(2 x 1 x 2\)",
}


@pytest.mark.parametrize("jobs", [needing("trainer.refusals.4")])
def test_misuse_is_named_on_every_rank(results, jobs):
    for rank in range(RANKS):
        errors = results(*jobs, rank)
        assert errors.pop("own log") is None
        assert {name: error for name, error in errors.items() if not re.search(REFUSALS[name], error or "")} == {}
