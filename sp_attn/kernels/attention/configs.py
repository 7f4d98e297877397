"""Tile shapes and launch options, fixed in a table so that nothing is tuned at run time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sp_attn.kernels.rounding.formats import TILE_KEYS


class Launch(NamedTuple):
    owned: int  # tokens in the tile that a program owns
    walked: int  # tokens in each tile that it walks
    warps: int
    stages: int
    resident: int = 0  # how many of its own input tiles a program keeps in registers
    fixed_peak: bool = False  # see the forward kernel
    registers: int | None = None  # per thread; None: the assembler's choice


class Launches(NamedTuple):
    """`dkdv.walked` divides `dq.owned`, since the dk/dv kernel reads whole tiles of what dq's has written."""

    forward: Launch
    dq: Launch
    dkdv: Launch


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for, besides its arguments' types."""

    owned: int
    walked: int
    resident: int
    fixed_peak: bool
    head_dim: int
    value_dim: int
    softcap: bool
    exact_tanh: bool
    negative_scale: bool
    slots: int  # per video tile, if the walks are `TileLists`; 0 for `BandTiles`
    interpreted: bool


# A row serves calls whose padded head dim and value dim add up to at most its key. On Hopper, two programs of
# four warps share an SM where they fit, and one's softmax hides behind the other's matrix products.
_HOPPER = {
    128: Launches(Launch(64, 64, 4, 3, 1, fixed_peak=True), Launch(64, 128, 4, 3, 2), Launch(64, 64, 4, 3, 2)),
    256: Launches(Launch(64, 64, 4, 3, 1, fixed_peak=True), Launch(64, 64, 4, 3, 2), Launch(64, 32, 4, 4, 2)),
    384: Launches(Launch(128, 64, 8, 3), Launch(128, 32, 8, 3), Launch(128, 32, 8, 3)),
    512: Launches(Launch(128, 64, 8, 2), Launch(128, 32, 8, 3), Launch(64, 64, 8, 2)),
}
# By slots per video tile, at head dim 128. Longer steps hide the reading of the lists.
_HOPPER_LISTED_DKDV = {64: Launch(64, 64, 4, 3), 256: Launch(128, 64, 8, 3)}
# These fit the 99 KiB of shared memory of an L40 or a GeForce card. They have not run on such a GPU.
_COMPACT = {
    128: Launches(Launch(128, 64, 4, 3), Launch(128, 64, 8, 2), Launch(64, 64, 4, 2)),
    256: Launches(Launch(128, 64, 8, 2), Launch(64, 32, 4, 2), Launch(64, 32, 4, 2)),
    512: Launches(Launch(64, 32, 4, 2), Launch(32, 32, 4, 1), Launch(32, 32, 8, 1)),
}
# Exact fp32 products do not use the tensor cores, and their operands take many registers.
_FLOAT32 = {
    256: Launches(*[Launch(32, 32, 8, 2, registers=255)] * 3),
    512: Launches(*[Launch(16, 16, 8, 1, registers=255)] * 3),
}
# The interpreter's cost is per tile, whatever its size.
_INTERPRETER = {512: Launches(*[Launch(128, 64, 4, 1, 1, fixed_peak=True)] * 3)}


def choose_launches(arch: int | None, dtype: torch.dtype, width: int) -> Launches:
    """`arch` is the compute capability (90 for 9.0; None: the interpreter), `width` a key of the tables."""
    if arch is None:
        table = _INTERPRETER
    elif dtype == torch.float32:
        table = _FLOAT32
    else:
        table = _HOPPER if arch == 90 else _COMPACT
    return table[min(limit for limit in table if width <= limit)]


def choose_listed_launches(arch: int | None, dtype: torch.dtype, width: int, slots: int) -> Launches:
    """For walks over video tiles of `slots` tokens, which a kernel's tile must not straddle."""
    launches = choose_launches(arch, dtype, width)
    if (arch, width) == (90, 256):
        launches = launches._replace(dkdv=_HOPPER_LISTED_DKDV[slots])
    return Launches(*(x._replace(owned=min(x.owned, slots), walked=min(x.walked, slots)) for x in launches))


def choose_rounded_launch(arch: int | None, width: int) -> Launch:
    """For the forward in 8 bits. Off Hopper, two stages of wide tiles would not fit the shared memory."""
    return Launch(64, TILE_KEYS, 4, 2 if arch == 90 or width <= 256 else 1)
