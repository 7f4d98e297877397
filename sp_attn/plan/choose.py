"""Choosing a tactic: the strategy and degree under `auto`, and the pipeline's grain always."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from sp_attn.plan.cost import Machine
from sp_attn.plan.estimate import Estimate, least_seconds
from sp_attn.plan.model import Details, Problem, Tactic
from sp_attn.plan.outline import Load, Outline, load_of

_WAVE_COUNTS = (1, 2, 3, 4, 8)
_CLOSE_ENOUGH = 1.015  # tactics this near the fastest count as equally fast
_SMALL_HOST_SHARE = 0.35
_NEAR_THE_IDEAL = 1.6
_GATHER_LIMIT = 2 * 2**30  # bytes of K/V that `auto` lets gather hold; ring needs only two blocks

Strategy = tuple[str, int]  # its name, and the degree


class Conditions(NamedTuple):
    """All that a choice depends on beside the problem."""

    details: Details
    machine: Machine
    split_queries: bool = True  # a head's queries may be shared out


class Candidate(NamedTuple):
    estimate: Estimate
    objection: str | None = None

    @property
    def tactic(self) -> Tactic:
        return self.estimate.tactic


def strategies(size: int) -> list[Strategy]:
    """Every strategy that `size` ranks allow. Ties go to the earlier."""
    hybrids = [("hybrid", degree) for degree in range(size - 1, 1, -1) if size % degree == 0]
    return [("ulysses", size), *hybrids, ("ring", 1), ("gather", 1)]


def choose(problem: Problem, conditions: Conditions, choices: Sequence[Strategy]) -> Tactic:
    """A search takes milliseconds. So it goes by rounded loads, and is remembered for all problems much like this."""
    if problem.mask.is_fragmented and len(choices) > 1:
        # These are planned anew at every step, so first see whether a likely strategy will do.
        node = conditions.machine.links.ranks_per_node
        likely = [choice for choice in choices if choice[0] in ("ulysses", "gather") or choice == ("hybrid", node)]
        found = _search(problem, conditions, likely, has_rivals=True)
        best = min(found, key=found.__getitem__)
        if found[best] < _NEAR_THE_IDEAL * _ideal_seconds(problem, conditions):
            return best
    found = _search(problem, conditions, choices, has_rivals=len(choices) > 1)
    return min(found, key=found.__getitem__)


def _ideal_seconds(problem: Problem, conditions: Conditions) -> float:
    """With the work spread evenly, and links that take no time."""
    size = problem.queries.size
    load = load_of(problem, size, rounded=True)
    return least_seconds(load, Tactic("ulysses", size, load.heads), conditions.details, conditions.machine.hardware)


def _search(
    problem: Problem, conditions: Conditions, choices: Sequence[Strategy], has_rivals: bool
) -> dict[Tactic, float]:
    """The best tactic of each strategy that may win, with its seconds; infinite if there is an objection to it."""
    loads = {degree: load_of(problem, degree, rounded=True) for degree in {degree for _, degree in choices}}
    found: dict[Tactic, float] = {}
    for strategy, degree in choices:
        load = loads[degree].for_gather() if strategy == "gather" else loads[degree]
        coarsest = _tactics(load, strategy, conditions.split_queries)[0]
        to_beat = min(found.values(), default=math.inf)
        if least_seconds(load, coarsest, conditions.details, conditions.machine.hardware) < to_beat:
            seconds, tactic = _remembered_best(strategy, load, conditions, has_rivals)
            found[tactic] = seconds
    return found


def rank_strategies(problem: Problem, conditions: Conditions, choices: Sequence[Strategy]) -> list[Candidate]:
    """The best tactic of each strategy, for people to read. What `choose` picks comes first."""
    chosen = choose(problem, conditions, choices)
    others = [choice for choice in choices if choice != (chosen.strategy, chosen.degree)]
    losers = [_best(strategy, load_of(problem, degree), conditions, has_rivals=True) for strategy, degree in others]
    losers.sort(key=lambda loser: (loser.objection is not None, loser.estimate.seconds))
    return [Candidate(estimate(problem, conditions, chosen)), *losers]


def estimate(problem: Problem, conditions: Conditions, tactic: Tactic) -> Estimate:
    outline = Outline(load_of(problem, tactic.degree), conditions.machine.links.ranks_per_node)
    return Estimate(outline, tactic, conditions.details, conditions.machine)


@lru_cache(maxsize=1024)
def _remembered_best(strategy: str, load: Load, conditions: Conditions, has_rivals: bool) -> tuple[float, Tactic]:
    tactics = _tactics(load, strategy, conditions.split_queries)
    if not has_rivals and len(tactics) == 1:
        return 0.0, tactics[0]
    best = _best(strategy, load, conditions, has_rivals)
    return math.inf if best.objection else best.estimate.seconds, best.tactic


def _best(strategy: str, load: Load, conditions: Conditions, has_rivals: bool) -> Candidate:
    details, machine = conditions.details, conditions.machine
    outline = Outline(load, machine.links.ranks_per_node)
    estimates: list[Estimate] = []
    good_enough = math.inf
    for tactic in _tactics(load, strategy, conditions.split_queries):
        if least_seconds(load, tactic, details, machine.hardware) <= good_enough:
            estimates.append(Estimate(outline, tactic, details, machine))
            good_enough = min(good_enough, estimates[-1].seconds * _CLOSE_ENOUGH)
    close = [estimate for estimate in estimates if estimate.seconds <= good_enough]
    best = min(close, key=_preference)
    if strategy == "gather" and has_rivals and best.kv_bytes > _GATHER_LIMIT:
        return Candidate(best, f"would hold {best.kv_bytes / 2**30:.1f} GiB of K/V at once")
    return Candidate(best)


def _preference(estimate: Estimate) -> tuple[float, int, float]:
    """Among tactics of about one speed the finest wins, as it needs the least memory.

    Around a head exchange it saves little, so there the host must first have time left for the rest of the model.
    """
    tactic = estimate.tactic
    host_share = estimate.host_seconds / estimate.seconds if tactic.degree > 1 else 0.0
    return max(host_share, _SMALL_HOST_SHARE), tactic.heads_per_wave, estimate.seconds


def _tactics(load: Load, strategy: str, split_queries: bool) -> list[Tactic]:
    """The coarsest comes first."""
    degree = load.degree
    if load.ranks == 1:
        return [Tactic(strategy, 1, load.heads)]
    if degree == 1:  # whole K/V heads, so that none travels twice
        group = load.heads // load.kv_heads
        counts = (1, 2, 4, 8) if strategy == "gather" else (1, 2)  # a ring's waves only save memory
        return [Tactic(strategy, 1, grain * group) for grain in _grains(load.kv_heads, counts)]
    heads = -(-load.heads // degree)
    tactics = []
    for split in (False, True) if split_queries and load.heads % degree else (False,):
        tactics += [Tactic(strategy, degree, grain, split) for grain in _grains(heads, _WAVE_COUNTS)]
        if load.shifts <= 1:  # in a longer ring, the first and last head exchanges count for little
            inner_grains = [grain for grain in _grains(heads - 2, (1, 2)) if grain > 1]
            tactics += [Tactic(strategy, degree, grain, split, taper=True) for grain in inner_grains]
    return tactics


def _grains(heads: int, wave_counts: tuple[int, ...]) -> list[int]:
    return list(dict.fromkeys(-(-heads // waves) for waves in wave_counts))
