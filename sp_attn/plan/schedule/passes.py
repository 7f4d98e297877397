"""A call's schedules, ready to run."""

from typing import NamedTuple

from sp_attn.plan.model import Details, Plan
from sp_attn.plan.schedule.backward import write_backward
from sp_attn.plan.schedule.decode import write_decode
from sp_attn.plan.schedule.forward import write_forward
from sp_attn.plan.schedule.lifetimes import completed
from sp_attn.plan.schedule.steps import Schedule, Step


class Passes(NamedTuple):
    forward: Schedule
    backward: Schedule | None  # None for a call without gradients

    @property
    def steps(self) -> list[Step]:
        return self.forward.steps + (self.backward.steps if self.backward else [])

    def completed(self) -> "Passes":
        return Passes(completed(self.forward), self.backward and completed(self.backward))


def draft_passes(plan: Plan, details: Details) -> Passes:
    """The work in order, which is enough to price it. `completed` adds the frees and the waits between streams."""
    forward = write_forward(plan, details)
    if not details.gradients:
        return Passes(forward.schedule, None)
    backward = write_backward(plan, details, forward)
    return Passes(forward.schedule._replace(kept=backward.kept), backward)


def draft_decode(plan: Plan, details: Details) -> Passes:
    return Passes(write_decode(plan, details), None)
