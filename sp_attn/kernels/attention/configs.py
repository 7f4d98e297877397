"""Tile shapes and launch options, fixed in a table so that nothing is tuned at run time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class Launch(NamedTuple):
    owned: int  # tokens in the tile that a program owns
    walked: int  # tokens in each tile that it walks
    warps: int
    stages: int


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
    head_dim: int
    value_dim: int
    softcap: bool
    negative_scale: bool


# Each table maps the widest head dim that a row serves to its launches.
_HOPPER = {
    64: Launches(Launch(128, 128, 8, 3), Launch(128, 64, 8, 3), Launch(128, 64, 8, 3)),
    128: Launches(Launch(128, 128, 8, 3), Launch(128, 64, 8, 3), Launch(128, 64, 8, 3)),
    256: Launches(Launch(128, 64, 8, 2), Launch(128, 32, 8, 2), Launch(64, 32, 8, 2)),
}
# These fit the 99 KiB of shared memory of an L40 or a GeForce card. They have not run on such a GPU.
_COMPACT = {
    64: Launches(Launch(128, 64, 4, 3), Launch(128, 64, 8, 2), Launch(64, 64, 4, 2)),
    128: Launches(Launch(128, 64, 8, 2), Launch(64, 32, 4, 2), Launch(64, 32, 4, 2)),
    256: Launches(Launch(64, 32, 4, 2), Launch(32, 32, 4, 1), Launch(32, 32, 8, 1)),
}
# Exact fp32 products do not use the tensor cores, and their operands take many registers.
_FLOAT32 = {
    64: Launches(Launch(64, 32, 8, 2), Launch(64, 32, 8, 2), Launch(32, 32, 8, 2)),
    128: Launches(Launch(32, 32, 8, 2), Launch(32, 16, 8, 2), Launch(32, 16, 8, 2)),
    256: Launches(Launch(16, 16, 8, 2), Launch(16, 16, 8, 1), Launch(16, 16, 8, 1)),
}
# The interpreter's cost is per tile, whatever its size.
_INTERPRETER = {256: Launches(Launch(128, 64, 4, 1), Launch(128, 64, 4, 1), Launch(128, 64, 4, 1))}


def choose_launches(arch: int | None, dtype: torch.dtype, widest_dim: int) -> Launches:
    """`arch` is the CUDA compute capability, 90 for 9.0, or None for the interpreter."""
    if arch is None:
        table = _INTERPRETER
    elif dtype == torch.float32:
        table = _FLOAT32
    else:
        table = _HOPPER if arch == 90 else _COMPACT
    for limit, launches in table.items():
        if widest_dim <= limit:
            return launches
    raise ValueError(f"the Triton kernels take head dims up to {max(table)}, not {widest_dim}")
