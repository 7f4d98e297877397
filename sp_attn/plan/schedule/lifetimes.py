"""Completing a schedule with the steps that follow from its data: waits between streams, and frees.

PyTorch gives freed memory to the next allocation on the stream that allocated it, at once. So a buffer is freed
only when that stream is ordered after every use of it on the other.
"""

from collections import defaultdict
from collections.abc import Iterable

from sp_attn.plan.schedule.steps import MAIN, SIDE, Await, Buffer, CatchUp, Free, HandOver, Schedule, Signal, Step


def completed(schedule: Schedule) -> Schedule:
    steps = schedule.steps
    outliving = [*schedule.outputs.values(), *schedule.kept]
    if any(step.stream == SIDE for step in steps):
        steps = _with_stream_order(steps, outliving)
    return schedule._replace(steps=_with_frees(steps, {x.memory for x in outliving}))


def peak_bytes(steps: Iterable[Step], counted: set[Buffer] | None = None) -> int:
    """The most memory that completed steps hold at once, in all buffers or in those `counted`."""

    def size(buffers: Iterable[Buffer]) -> int:
        return sum(x.nbytes for x in buffers if x.base is None and (counted is None or x in counted))

    live = peak = 0
    for step in steps:
        live += -size(step.buffers) if isinstance(step, Free) else size(step.makes())
        peak = max(peak, live)
    return peak


def _with_stream_order(steps: list[Step], outliving: list[Buffer]) -> list[Step]:
    """The side stream forks from the caller's before its first step, and joins it at the end."""
    on_side = [index for index, step in enumerate(steps) if step.stream == SIDE]
    awaits = _awaited_steps(steps, fork=on_side[0])
    events = {index: event for event, index in enumerate(sorted(awaits.values()), 1)}
    ordered: list[Step] = []
    for index, step in enumerate(steps):
        if index == on_side[0]:
            ordered += [Signal(0, stream=MAIN), Await(0, stream=SIDE)]
        if index in awaits:
            ordered.append(Await(events[awaits[index]], stream=step.stream))
        if not isinstance(step, CatchUp):
            ordered.append(step)
        if index in events:
            ordered.append(Signal(events[index], stream=step.stream))

    join, close = len(events) + 1, len(events) + 2
    if on_side[-1] not in events:
        ordered += [Signal(join, stream=SIDE), Await(join, stream=MAIN)]
    made_on_side = {x for index in on_side for x in steps[index].makes()}
    if handed_over := tuple(x for x in outliving if x.memory in made_on_side):
        ordered.append(HandOver(handed_over))
    return [*ordered, Signal(close, stream=MAIN), Await(close, closing=True, stream=SIDE)]


def _awaited_steps(steps: list[Step], fork: int) -> dict[int, int]:
    """For each step that must wait, the other stream's last step that wrote what it uses, or read what it changes."""
    last_write: list[dict[Buffer, int]] = [{}, {}]  # by stream: memory -> index of the step
    last_use: list[dict[Buffer, int]] = [{}, {}]
    latest = [-1, -1]
    awaited = [-1, fork - 1]  # by stream: the latest step that it is ordered after
    awaits: dict[int, int] = {}
    for index, step in enumerate(steps):
        own, other = step.stream, 1 - step.stream
        read = [x.memory for x in step.reads()]
        written = [x.memory for x in step.updates()] + [x for x in step.makes() if x.base is None]
        needs = [last_write[other].get(x, -1) for x in read] + [last_use[other].get(x, -1) for x in written]
        needed = latest[other] if isinstance(step, CatchUp) else max(needs, default=-1)
        if needed > awaited[own]:
            awaits[index] = awaited[own] = needed
        last_write[own].update(dict.fromkeys(written, index))
        last_use[own].update(dict.fromkeys(read + written, index))
        latest[own] = index
    return awaits


def _with_frees(steps: list[Step], outliving: set[Buffer]) -> list[Step]:
    owner: dict[Buffer, int] = {}  # memory -> the stream that allocates it
    names: dict[Buffer, list[Buffer]] = defaultdict(list)  # memory -> itself and its views
    last_use: list[dict[Buffer, int]] = [{}, {}]  # by stream
    for index, step in enumerate(steps):
        made = step.makes()
        for x in made:
            owner.setdefault(x, step.stream)
            names[x.memory].append(x)
        for x in step.uses() + made:
            last_use[step.stream][x.memory] = index
    done_after: dict[int, list[Buffer]] = defaultdict(list)
    for memory in names:
        if memory in owner and memory not in outliving:  # the caller's tensors have no owner here
            done_after[max(uses.get(memory, -1) for uses in last_use)].append(memory)

    result: list[Step] = []
    signalled_at: dict[int, int] = {}
    awaited = [-1, -1]
    done: list[Buffer] = []
    for index, step in enumerate(steps):
        result.append(step)
        if isinstance(step, Signal):
            signalled_at[step.event] = index
        elif isinstance(step, Await):
            awaited[step.stream] = signalled_at[step.event]
        done += done_after.get(index, ())
        if done and (safe := [x for x in done if last_use[1 - owner[x]].get(x, -1) <= awaited[owner[x]]]):
            result.append(Free(tuple(name for x in safe for name in names[x]), stream=step.stream))
            done = [x for x in done if x not in safe]
    return result
