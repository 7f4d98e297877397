"""The user's controls, and how they become the kernel's factor."""

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real

from torch import Tensor


def checked_number(field: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a plain float, so that equal values print alike on every rank."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # an integer beyond the floats
            number = float(value) + 0.0  # -0.0 becomes 0.0
            if math.isfinite(number) and low <= number <= high:
                return number
    if high < math.inf:
        wanted = f"a number from {low:g} to {high:g}"
    else:
        wanted = "a finite number" + (f", {low:g} or more" if low > -math.inf else "")
    raise ValueError(f"{field} must be {wanted}; got {value!r}")


def checked_curve(field: str, a: object, b: object) -> tuple[float, float]:
    """The coefficients of `a * exp(b * sparsity)`, which must be finite for every sparsity."""
    a, b = checked_number(f"{field}.a", a, low=0), checked_number(f"{field}.b", b)
    try:
        finite = math.isfinite(a * math.exp(b))
    except OverflowError:
        finite = False
    if not finite:
        raise ValueError(f"{field}: a * exp(b) overflows for a={a:g}, b={b:g}; are the two swapped?")
    return a, b


def _check_timestep(timestep: float | Tensor) -> None:
    if isinstance(timestep, Tensor):
        if timestep.numel() != 1 or timestep.device.type != "cpu":
            raise ValueError(
                "timestep must be a float or a one-element CPU tensor, since the gate is decided on the host;"
                f" got shape {tuple(timestep.shape)} on {timestep.device}. Convert it once per step."
            )
    elif not isinstance(timestep, Real):
        raise TypeError(f"timestep must be a float or a one-element CPU tensor; got {timestep!r}")
    if not 0 <= timestep <= 1:
        raise ValueError(
            f"timestep runs from 1 down to 0; got {float(timestep):g}. Divide the scheduler's timestep by its"
            " training steps (scheduler.config.num_train_timesteps)."
        )


@dataclass(frozen=True)
class SkipSoftmax:
    """How much attention may skip.

    threshold: a key tile is dropped when all its weights, relative to the running maximum, are below this.
    target_sparsity: the share of tiles to aim at, which `calibration` turns into a threshold.
        A `threshold` outranks it.
    disabled_until_timestep: attention stays dense while the timestep is above this; 0 means no gate.
    calibration: the `(a, b)` of `factor = a * exp(b * target_sparsity)`, from `SkipCalibration.for_layer`.
    """

    threshold: float | None = None
    target_sparsity: float | None = None
    disabled_until_timestep: float = 0.0
    calibration: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        def normalise(field: str, high: float) -> None:
            object.__setattr__(self, field, checked_number(field, getattr(self, field), 0, high))

        if self.threshold is not None:
            normalise("threshold", math.inf)
        if self.target_sparsity is not None:
            normalise("target_sparsity", 1)
        normalise("disabled_until_timestep", 1)
        if self.calibration is not None:
            if not isinstance(self.calibration, tuple | list) or len(self.calibration) != 2:
                raise ValueError(
                    "calibration must be a pair (a, b), such as SkipCalibration.load(folder).for_layer(name);"
                    f" got {self.calibration!r}"
                )
            object.__setattr__(self, "calibration", checked_curve("calibration", *self.calibration))

    @property
    def is_configured(self) -> bool:
        """Whether a threshold or a sparsity is set. With neither, attention is dense."""
        return self.threshold is not None or self.target_sparsity is not None

    @property
    def needs_calibration(self) -> bool:
        """Whether there is only a sparsity, and no curve to turn it into a factor."""
        return self.threshold is None and self.target_sparsity is not None and self.calibration is None

    @property
    def is_gated(self) -> bool:
        return self.disabled_until_timestep > 0

    def factor(self, kv_len: int, timestep: float | Tensor | None = None) -> float | None:
        """The kernel's factor for a whole sequence of `kv_len` keys, or None for dense attention.

        Without a timestep the gate is open.
        """
        if kv_len < 0:
            raise ValueError(f"kv_len must be 0 or more; got {kv_len}")
        if timestep is not None:
            _check_timestep(timestep)
            # A tensor is compared in its own dtype, so that float32's 0.6 is not above a cutoff of 0.6.
            if self.is_gated and timestep > self.disabled_until_timestep:
                return None
        if self.threshold is not None:
            return self.threshold * kv_len
        if self.target_sparsity is None or self.calibration is None:
            return None
        a, b = self.calibration
        return a * math.exp(b * self.target_sparsity)
