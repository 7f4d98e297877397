"""The one loop that runs a schedule, forward or backward."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.plan.schedule.steps import MAIN, SIDE, Await, Free, Schedule, Signal
from sp_attn.runtime.actions import streams
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run
from sp_attn.support.tracing import is_profiling


class BoundSchedule:
    def __init__(self, schedule: Schedule, context: Context) -> None:
        self._schedule = schedule
        self._device = context.setup.params.device
        self._has_two_streams = any(step.stream == SIDE for step in schedule.steps)
        self._actions: list[Action] = []
        self._steps_of_actions: list[object] = []
        current = MAIN
        for step in schedule.steps:
            # These name their stream, or use none, so the current one may be either.
            if step.stream != current and not isinstance(step, Signal | Await | Free):
                current = step.stream
                self._add(streams.switch_to(current), "Switch stream")
            self._add(bind(step, context), step)
        if current != MAIN:
            self._add(streams.switch_to(MAIN), "Switch stream")

    def _add(self, action: Action, step: object) -> None:
        self._actions.append(action)
        self._steps_of_actions.append(step)

    def run(self, group: Group, inputs: Mapping[str, Tensor], kept: Sequence[Tensor] | None = None) -> Run:
        """`kept` are the tensors that the forward left for a backward. The result holds the schedule's outputs."""
        run = Run() if kept is None else Run(zip(self._schedule.kept, kept, strict=True))
        for name, buffer in self._schedule.inputs.items():
            run[buffer] = inputs[name]
        run.group = group
        run.transfers = {}
        if self._has_two_streams:
            run.streams = streams.current_streams(self._device)
        try:
            for action in self._profiled_actions() if is_profiling() else self._actions:
                action(run)
        except BaseException:
            if self._device.type == "cuda":  # the buffers are about to be freed. These waits hold only the stream
                for work in chain(*run.transfers.values()):
                    work.wait()
            if self._has_two_streams:
                streams.recover(run)
            raise
        return run

    def _profiled_actions(self) -> list[Callable[[Run], None]]:
        return [_in_range(action, step) for action, step in zip(self._actions, self._steps_of_actions, strict=True)]


def _in_range(action: Action, step: object) -> Action:
    def profiled(run: Run) -> None:
        with torch.profiler.record_function(f"sp_attn: {step}"):
            action(run)

    return profiled
