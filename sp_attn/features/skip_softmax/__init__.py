"""Skip-softmax: dropping key tiles whose scores are far below a row's running maximum."""

from sp_attn.features.skip_softmax.calibration import SkipCalibration
from sp_attn.features.skip_softmax.controls import SkipSoftmax

__all__ = ["SkipCalibration", "SkipSoftmax"]
