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
from sp_attn.skip_softmax.calibration import EXPERTS, SECTION

_USUAL_TRAINING_STEPS = 1000


class ExpertSkipping(NamedTuple):
    """How one transformer skips."""

    controls: SkipSoftmax | None  # None: it stays dense
    calibration: SkipCalibration

    def skips(self, layer: str) -> bool:
        ignored = any(self.calibration.ignores(f"{expert}.{layer}") for expert in self.calibration.by_expert)
        return self.controls is not None and not ignored


def skipping_by_expert(experts: Mapping[str, Any], controls: Any) -> dict[str, ExpertSkipping]:
    """Controls that cannot work are passed on, for `SPAttention` to refuse."""
    if not isinstance(controls, SkipSoftmax):
        return dict.fromkeys(experts, ExpertSkipping(controls, SkipCalibration({})))
    calibrations = {name: _calibration(name, model) for name, model in experts.items()}
    found = {}
    for name, calibration in calibrations.items():
        own: SkipSoftmax | None = controls
        if controls.needs_calibration and calibration:
            own = replace(controls, calibration=next(iter(calibration.by_expert.values())).pair)
        elif controls.needs_calibration and any(calibrations.values()):
            warnings.warn(f"{name} has no skip-softmax calibration in its config, so it stays dense", stacklevel=3)
            own = None
        found[name] = ExpertSkipping(own, calibration)
    return found


def _calibration(name: str, model: Any) -> SkipCalibration:
    """diffusers keeps the keys of `config.json` that it does not know in the model's config."""
    section = getattr(model, "config", {}).get(SECTION)
    try:
        curves = SkipCalibration.load({SECTION: section}).by_expert.values()
    except ValueError as error:
        raise ValueError(f"in the config.json of {name or type(model).__name__}, {error}") from None
    names = [name] if name in EXPERTS else EXPERTS  # a model on its own may be either expert
    return SkipCalibration({expert: curve for curve in curves for expert in names})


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
        if self._pipeline and id(self._pipeline()) in memo:
            clock._pipeline = weakref.ref(memo[id(self._pipeline())])
        return clock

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
