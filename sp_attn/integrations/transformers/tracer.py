"""A NaN in one token, with which the probe sees a recurrence that we do not split, however faint it is.

In bf16, what a state adds to a short sequence can be less than rounding, though it is not on a long one.
"""

import math
from typing import Any

from torch import Tensor, nn


class Tracer:
    """Enters a layer after its convolution, and leaves where the layer ends. Without a `token` it does nothing."""

    def __init__(self, token: int | None = None) -> None:
        self._token = token
        self.spreaders: list[nn.Module] = []  # the layers in which it reached another token

    def added(self, x: Tensor) -> Tensor:
        """To a copy of `x`, which is [batch, channels, tokens]."""
        x = x.clone()
        if self._token is not None:
            x[:, :, self._token] = math.nan
        return x

    def removed(self, outputs: Any, layer: nn.Module) -> Any:
        """From the layer's hidden states, which come first if it returns more. A router may fail on a NaN."""
        if self._token is None:
            return outputs
        if isinstance(outputs, tuple):
            return self.removed(outputs[0], layer), *outputs[1:]
        if outputs[0].isnan().any(-1).sum() > 1:
            self.spreaders.append(layer)
        return outputs.nan_to_num()
