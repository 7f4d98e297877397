"""`bind` turns a step into its action. The modules of `runtime.actions` register one function for each kind."""

from functools import singledispatch

from sp_attn.plan.schedule.steps import Step
from sp_attn.runtime.context import Action, Context


@singledispatch
def bind(step: Step, context: Context) -> Action:
    """Do here all that is the same at every run, since short calls feel each microsecond of an action."""
    raise NotImplementedError(f"no action is registered for {type(step).__name__}")
