"""Choosing a schedule: the strategy and degree under `auto`, and the pipeline's grain always."""

from typing import NamedTuple

from sp_attn.plan.cost import CostModel, Estimate, Sizes
from sp_attn.plan.model import Problem, Schedule

_MOST_WAVES = 8
_GATHER_LIMIT = 2 * 2**30  # bytes of K/V that `auto` lets gather hold; ring needs only two blocks


class Candidate(NamedTuple):
    schedule: Schedule
    estimate: Estimate
    objection: str | None = None


def strategies(size: int) -> list[tuple[str, int]]:
    """Every (strategy, degree) that `size` ranks allow. Ties go to the earlier."""
    hybrids = [("hybrid", degree) for degree in range(size - 1, 1, -1) if size % degree == 0]
    return [("ulysses", size), *hybrids, ("ring", 1), ("gather", 1)]


def rank_schedules(
    problem: Problem, sizes: Sizes, choices: list[tuple[str, int]], split_queries: bool
) -> list[Candidate]:
    """The best schedule for each (strategy, degree) in `choices`, the winner first."""
    models = {degree: CostModel(problem, degree, sizes) for degree in {degree for _, degree in choices}}
    candidates = []
    for strategy, degree in choices:
        schedules = _schedules(problem, strategy, degree, split_queries)
        estimates = {schedule: models[degree].estimate(schedule) for schedule in schedules}
        schedule, estimate = min(estimates.items(), key=lambda entry: entry[1].seconds)
        too_large = strategy == "gather" and len(choices) > 1 and estimate.kv_bytes > _GATHER_LIMIT
        objection = f"would hold {estimate.kv_bytes / 2**30:.1f} GiB of K/V at once" if too_large else None
        candidates.append(Candidate(schedule, estimate, objection))
    return sorted(candidates, key=lambda candidate: (candidate.objection is not None, candidate.estimate.seconds))


def _schedules(problem: Problem, strategy: str, degree: int, split_queries: bool) -> list[Schedule]:
    if degree == 1:
        return [Schedule(strategy, 1, problem.heads)]
    heads = -(-problem.heads // degree)
    grains = sorted({-(-heads // waves) for waves in range(1, _MOST_WAVES + 1)}, reverse=True)
    splits = (False, True) if split_queries and problem.heads % degree else (False,)
    return [Schedule(strategy, degree, grain, split) for split in splits for grain in grains]
