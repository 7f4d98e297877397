"""Choosing a schedule: the strategy and degree under `auto`, and the pipeline's grain always."""

from typing import NamedTuple

from sp_attn.plan.cost import CostModel, Estimate, Sizes
from sp_attn.plan.model import Problem, Schedule

_WAVE_COUNTS = (1, 2, 3, 4, 6, 8)
_CLOSE_ENOUGH = 1.015  # among schedules this near the fastest, the finest wins: it needs the least memory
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
        good_enough = min(estimate.seconds for estimate in estimates.values()) * _CLOSE_ENOUGH
        close = [schedule for schedule in schedules if estimates[schedule].seconds <= good_enough]
        schedule = min(close, key=lambda schedule: (schedule.heads_per_wave, estimates[schedule].seconds))
        estimate = estimates[schedule]
        too_large = strategy == "gather" and len(choices) > 1 and estimate.kv_bytes > _GATHER_LIMIT
        objection = f"would hold {estimate.kv_bytes / 2**30:.1f} GiB of K/V at once" if too_large else None
        candidates.append(Candidate(schedule, estimate, objection))
    return sorted(candidates, key=lambda candidate: (candidate.objection is not None, candidate.estimate.seconds))


def _schedules(problem: Problem, strategy: str, degree: int, split_queries: bool) -> list[Schedule]:
    if problem.queries.size == 1:
        return [Schedule(strategy, 1, problem.heads)]
    if degree == 1:  # whole K/V heads, so that none travels twice
        group = problem.heads // problem.kv_heads
        counts = (1, 2, 4) if strategy == "gather" else (1, 2)  # a ring's waves only save memory
        return [Schedule(strategy, 1, grain * group) for grain in _grains(problem.kv_heads, counts)]
    heads = -(-problem.heads // degree)
    shapes = [(grain, False) for grain in _grains(heads, _WAVE_COUNTS)]
    shapes += [(grain, True) for grain in _grains(heads - 2, (1, 2)) if grain > 1]
    splits = (False, True) if split_queries and problem.heads % degree else (False,)
    return [Schedule(strategy, degree, grain, split, taper) for split in splits for grain, taper in shapes]


def _grains(heads: int, wave_counts: tuple[int, ...]) -> list[int]:
    return list(dict.fromkeys(-(-heads // waves) for waves in wave_counts))
