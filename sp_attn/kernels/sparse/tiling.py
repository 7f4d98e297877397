"""Where the tokens of each video tile are."""

from typing import NamedTuple

from torch import Tensor


class Tiling(NamedTuple):
    """Every tile has the same number of slots. Its first `sizes[tile]` are live, and the rest are padding.

    A padded slot may have a token too. That token is never read, and results hold zeros there.
    """

    tokens: Tensor  # int32 [tiles, slots]: each slot's index along the tensors' token dimension, or -1
    sizes: Tensor  # int32 [tiles]
