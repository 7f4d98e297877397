"""Skip-softmax for a pipeline: each expert's calibration, and the time that drives the gate."""

import copy
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn import SkipCalibration, SkipSoftmax
from sp_attn.features.skip_softmax.calibration import EXPERTS, FIRST_EXPERT, SECTION, Curve

_USUAL_TRAINING_STEPS = 1000
_NO_CURVE = Curve(None, None)


class ExpertSkipping(NamedTuple):
    """How one transformer skips."""

    controls: SkipSoftmax | None  # None: it stays dense
    curve: Curve = _NO_CURVE
    names: tuple[str, ...] = EXPERTS  # a model on its own may be either expert

    def skips(self, layer: str) -> bool:
        return self.controls is not None and not any(self.curve.ignores(f"{name}.{layer}") for name in self.names)


def skipping_by_expert(experts: Mapping[str, Any], controls: Any) -> dict[str, ExpertSkipping]:
    """Controls that cannot work are passed on, for `SPAttention` to refuse."""
    if not isinstance(controls, SkipSoftmax):
        return dict.fromkeys(experts, ExpertSkipping(controls))
    curves = {name: _curve(name, model) for name, model in experts.items()}
    found = {}
    for name, curve in curves.items():
        own: SkipSoftmax | None = controls
        if controls.needs_calibration and curve.pair:
            own = replace(controls, calibration=curve.pair)
        elif controls.needs_calibration and any(other.pair for other in curves.values()):
            warnings.warn(f"{name} has no skip-softmax calibration in its config, so it stays dense", stacklevel=3)
            own = None
        found[name] = ExpertSkipping(own, curve, (name,) if name in EXPERTS else EXPERTS)
    return found


def _curve(name: str, model: Any) -> Curve:
    """diffusers keeps the keys of `config.json` that it does not know in the model's config."""
    section = getattr(model, "config", {}).get(SECTION)
    try:
        return SkipCalibration.load({SECTION: section}).by_expert.get(FIRST_EXPERT, _NO_CURVE)
    except ValueError as error:
        raise ValueError(f"in the config.json of {name or type(model).__name__}, {error}") from None


class Clock:
    """Turns a model's `timestep` argument into the time from 1 down to 0."""

    def __init__(self, pipeline: Any, unit: float) -> None:
        self._pipeline = None if pipeline is None else weakref.ref(pipeline)  # it owns the model, which owns this
        self._unit = unit
        self._training_steps = _USUAL_TRAINING_STEPS
        self._follow_scheduler()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Clock":
        """In a copy of the pipeline, it follows the copy's scheduler."""
        clock = copy.copy(self)
        clock._pipeline = self._pipeline
        if self._pipeline and id(self._pipeline()) in memo:
            clock._pipeline = weakref.ref(memo[id(self._pipeline())])
        return clock

    def __getstate__(self) -> dict[str, Any]:
        """A model that is saved keeps the last scheduler's count of steps."""
        self._follow_scheduler()
        return {**vars(self), "_pipeline": None}

    def time(self, timestep: Any) -> Tensor:
        """Of the noisiest token. It keeps the dtype, in which the gate compares it."""
        if timestep is None:
            raise ValueError("skip_softmax is gated by disabled_until_timestep, so the model needs timestep=...")
        self._follow_scheduler()
        return torch.as_tensor(timestep).detach().max().cpu() / (self._training_steps / self._unit)

    def _follow_scheduler(self) -> None:
        scheduler = getattr(self._pipeline and self._pipeline(), "scheduler", None)
        if scheduler is not None:
            if "num_train_timesteps" not in scheduler.config:
                raise ValueError(
                    f"{type(scheduler).__name__} has no num_train_timesteps, by which skip-softmax's gate divides the "
                    "timestep; use another scheduler, or drop disabled_until_timestep"
                )
            self._training_steps = scheduler.config["num_train_timesteps"]
