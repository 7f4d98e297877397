"""From dot products to logits. Logits are kept in base 2, which is the exponential that the GPU has."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


def logit_factors(scale: float, softcap: float) -> tuple[float, float]:
    """(gain, squeeze): a logit is gain * tanh(squeeze * dot) with a softcap, and gain * dot without."""
    if softcap:
        return softcap * LOG2_E.value, scale / softcap
    return scale * LOG2_E.value, 0.0


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate relative to x, since the softcap multiplies the error; the GPU's own has only 11 bits."""
    square = x * x
    series = 62 / 2835 * square - 17 / 315
    series = (series * square + 2 / 15) * square - 1 / 3
    far = 1 - 2 / (tl.exp2(tl.minimum(x * (2 * LOG2_E), 64.0)) + 1)
    return tl.where(square < 0.09, series * square * x + x, far)
