"""Dealing query heads to the members of a team."""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from sp_attn.plan.geometry.ranges import NOTHING, Range, span, split_evenly
from sp_attn.plan.model import Tactic


class Share(NamedTuple):
    """What one member computes in one wave: some heads with one GQA ratio, for all or part of the queries."""

    heads: Range
    kv_heads: Range
    part: Range | None = None  # of the team's query work, in units of 1 / degree; None: all of it
    brings_kv: bool = True  # False: the share before it has the same K/V heads


IDLE = Share(NOTHING, NOTHING, brings_kv=False)


@lru_cache(maxsize=256)
def deal_heads(heads: int, kv_heads: int, tactic: Tactic) -> tuple[tuple[Share, ...], ...]:
    """Each member's shares, in the order of the waves, padded with `IDLE` to one length."""
    degree, group = tactic.degree, heads // kv_heads
    if tactic.split_queries:  # lay the heads end to end, `degree` units each, and cut evenly
        runs = [(member * heads, (member + 1) * heads) for member in range(degree)]
    else:
        runs = [(start * degree, stop * degree) for start, stop in split_evenly(heads, degree)]
    dealt = [_in_wave_order(_shares(run, group, tactic)) for run in runs]
    waves = max(map(len, dealt))
    return tuple((*shares, *[IDLE] * (waves - len(shares))) for shares in dealt)


def _shares(units: Range, group: int, tactic: Tactic) -> list[Share]:
    shares, degree = [], tactic.degree
    start, stop = units
    while start < stop:
        head, offset = divmod(start, degree)
        whole = 0 if offset else (stop - start) // degree
        if tactic.taper and whole > 1:
            whole = 1 if start - units[0] < degree else whole - 1
        whole = min(whole, tactic.heads_per_wave)
        if whole:  # whole K/V groups, or else heads of a single one
            taken = whole - whole % group if head % group == 0 and whole >= group else min(whole, group - head % group)
            shares.append(Share((head, head + taken), (head // group, (head + taken - 1) // group + 1)))
            start += taken * degree
        else:
            part = (offset, min(degree, offset + stop - start))
            shares.append(Share((head, head + 1), (head // group, head // group + 1), part))
            start += span(part)
    return shares


def _in_wave_order(shares: list[Share]) -> list[Share]:
    """Whole heads first, so that members' waves are alike; shares of the same K/V stay together."""

    def is_partial(share: Share) -> bool:
        return share.part is not None

    runs = [sorted(run, key=is_partial) for _, run in groupby(shares, key=lambda share: share.kv_heads)]
    runs.sort(key=lambda run: is_partial(run[0]))
    return [share._replace(brings_kv=index == 0) for run in runs for index, share in enumerate(run)]
