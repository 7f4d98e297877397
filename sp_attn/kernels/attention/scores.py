"""From dot products to logits. Logits are kept in base 2, which is the exponential that the GPU has."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# Below this, the quick tanh moves a logit by far less than the rounding of 16-bit weights does.
LARGE_SOFTCAP = 128.0


def logit_factors(scale: float, softcap: float) -> tuple[float, float]:
    """(gain, squeeze): a logit is gain * tanh(squeeze * dot) with a softcap, and gain * dot without."""
    if softcap:
        return softcap * LOG2_E.value, scale / softcap
    return scale * LOG2_E.value, 0.0


@triton.jit
def tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Off by a few fp32 roundings of 1, or if `EXACT` of the result. The GPU's own tanh has only 11 bits."""
    result = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    if EXACT:
        square = x * x
        series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
        result = tl.where(square < 0.09, series * square * x + x, result)
    return result
