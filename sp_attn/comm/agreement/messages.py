"""The texts of `RankMismatchError`."""

from collections import defaultdict

from sp_attn.comm.agreement.ballot import Report, Verdict
from sp_attn.comm.group import Group

OUT_OF_STEP = "The ranks are now out of step, so this group refuses further calls."
_THREADS_ADVICE = (
    "so the calls of different threads could be paired up. Give each thread a process group of its own, or make "
    "the calls in one order on all ranks and give each a `tag`."
)
HELD_BY_ANOTHER_THREAD = (
    "another thread has held this group for the group's whole timeout. It is stuck in a call, or was interrupted "
    "in a parallelized model's forward; that thread's next forward frees the group."
)
UNCHECKED_OVERLAP = f"several threads made unchecked attention calls on one group at once, {_THREADS_ADVICE}"


def disagreement(records: list[Report], group: Group) -> str | None:
    """`records` are in rank order. Each has a "rank", and either an "error" or "fields"."""
    if failures := _failures(records, group):
        return f"this attention call was refused elsewhere in the group.{failures}"
    lines = []
    for field in dict.fromkeys(field for record in records for field in record["fields"]):
        holders = _ranks_by_value({record["rank"]: record["fields"].get(field, "not checked") for record in records})
        if len(holders) > 1:
            lines.append(f"\n  {field}: " + "; ".join(f"{value} on {_named(ranks, group)}" for value, ranks in holders))
    if not lines:
        return None
    return "the ranks disagree about this attention call; pass the same on all of them." + "".join(lines)


def absence(verdict: Verdict, records: list[Report], group: Group) -> str:
    absent = verdict["absent"]
    if "interrupted" in verdict:
        problem = f"{_named([verdict['interrupted']], group)} was interrupted while it waited at this attention call."
    else:
        problem = (
            f"{_named(absent, group)} did not arrive at this attention call within the timeout of "
            f"{verdict['seconds']:g} s. Every rank of the group must make the same calls in the same order; raise "
            "`timeout` if a rank is only slow."
        )
    if verdict.get("unconfirmed"):
        problem += f" That is the word of {_named([verdict['witness']], group)}, which no longer answers."
    in_time = sorted((record for record in records if record["rank"] not in absent), key=lambda record: record["rank"])
    return f"{problem} {OUT_OF_STEP}{_failures(in_time, group)}"


def threads(ranks: list[int], group: Group) -> str:
    return f"several threads use this group on {_named(ranks, group)}, {_THREADS_ADVICE}"


def _failures(records: list[Report], group: Group) -> str:
    errors = _ranks_by_value({record["rank"]: record["error"] for record in records if record.get("error")})
    return "".join(f"\n  {_named(ranks, group)} raised {error}" for error, ranks in errors)


def _ranks_by_value(values: dict[int, str]) -> list[tuple[str, list[int]]]:
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return list(ranks.items())


def _named(ranks: list[int], group: Group) -> str:
    def listed(numbers: list[int]) -> str:
        shown = ", ".join(map(str, numbers[:16])) + (f" and {len(numbers) - 16} more" if numbers[16:] else "")
        return f"rank{'s' if numbers[1:] else ''} {shown}"

    in_world = group.global_ranks()
    world_ranks = [in_world[rank] for rank in ranks]
    return listed(ranks) + ("" if world_ranks == ranks else f" (global {listed(world_ranks)})")
