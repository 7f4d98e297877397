"""Completing a schedule with the steps that follow from its data: waits between streams, and frees.

PyTorch gives freed memory to the next allocation on the stream that allocated it, at once. So a buffer is freed
only when that stream is ordered after every use of it on the other.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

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


@dataclass(slots=True, eq=False)
class _Allocation:
    """Memory that the schedule itself allocates."""

    stream: int
    names: list[Buffer]  # its buffer, and the views of it
    last_use: list[int]  # by stream: the index of the step, or -1

    def is_safe_to_free(self, awaited: list[int]) -> bool:
        return self.last_use[1 - self.stream] <= awaited[self.stream]


def _allocations(steps: list[Step]) -> dict[Buffer, _Allocation]:
    allocations: dict[Buffer, _Allocation] = {}
    for index, step in enumerate(steps):
        made = step.makes()
        for buffer in made:
            if buffer.base is None:
                allocations[buffer] = _Allocation(step.stream, [buffer], [-1, -1])
            elif buffer.base in allocations:
                allocations[buffer.base].names.append(buffer)
        for buffer in step.uses() + made:
            if allocation := allocations.get(buffer.base or buffer):
                allocation.last_use[step.stream] = index
    return allocations


def _with_frees(steps: list[Step], outliving: set[Buffer]) -> list[Step]:
    """Memory is freed after its last use or, if that was on the other stream, after the next wait for that stream."""
    last_used_by: dict[int, list[_Allocation]] = defaultdict(list)
    for memory, allocation in _allocations(steps).items():
        if memory not in outliving:
            last_used_by[max(allocation.last_use)].append(allocation)

    result: list[Step] = []
    signalled_at: dict[int, int] = {}  # event -> index
    awaited = [-1, -1]  # by stream: the index up to which it has waited for the other
    unused: list[_Allocation] = []
    for index, step in enumerate(steps):
        result.append(step)
        if isinstance(step, Signal):
            signalled_at[step.event] = index
        elif isinstance(step, Await):
            awaited[step.stream] = signalled_at[step.event]
        unused += last_used_by.get(index, ())
        if unused and (freed := [allocation for allocation in unused if allocation.is_safe_to_free(awaited)]):
            result.append(Free(tuple(name for allocation in freed for name in allocation.names), stream=step.stream))
            unused = [allocation for allocation in unused if allocation not in freed]
    return result
