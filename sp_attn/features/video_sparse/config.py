"""The settings of Video Sparse Attention."""

import math
from dataclasses import dataclass
from numbers import Real

from sp_attn.support.checks import integer, integers

TILES = ((4, 4, 4), (4, 8, 8))


@dataclass(frozen=True)
class VideoSparse:
    """Sparse attention over a (time, height, width) `grid` of tokens, which come in raster order.

    Each tile of queries keeps `topk` tiles of keys, or else drops the share `sparsity` of them.
    A grid of None is for `integrations.diffusers.parallelize`, which takes it from the latents.
    """

    grid: tuple[int, int, int] | None
    tile: tuple[int, int, int] = (4, 8, 8)
    topk: int | None = None
    sparsity: float | None = None

    def __post_init__(self) -> None:
        if self.grid is not None:
            grid = integers("grid", self.grid)
            if len(grid) != 3 or min(grid) < 1:
                raise ValueError(f"grid must be three positive token counts (time, height, width); got {self.grid!r}")
            object.__setattr__(self, "grid", grid)
        object.__setattr__(self, "tile", integers("tile", self.tile))
        if self.tile not in TILES:
            raise ValueError(f"tile must be {TILES[0]} or {TILES[1]}; got {self.tile}")
        if (self.topk is None) == (self.sparsity is None):
            raise ValueError(f"give exactly one of topk and sparsity; got topk={self.topk}, sparsity={self.sparsity}")
        if self.topk is not None:
            object.__setattr__(self, "topk", integer("topk", self.topk, 1))
            if self.grid and self.topk > self.tiles:
                raise ValueError(
                    f"topk must be at most {self.tiles}, the number of {self.tile} tiles in the grid {self.grid}; "
                    f"got {self.topk}"
                )
        elif isinstance(self.sparsity, bool) or not isinstance(self.sparsity, Real) or not 0 <= self.sparsity <= 1:
            raise ValueError(f"sparsity must be a number from 0 to 1; got {self.sparsity!r}")
        else:
            object.__setattr__(self, "sparsity", float(self.sparsity))

    @property
    def known_grid(self) -> tuple[int, int, int]:
        if self.grid is None:
            raise ValueError("this VideoSparse has no grid; give it the token counts (time, height, width)")
        return self.grid

    @property
    def tokens(self) -> int:
        return math.prod(self.known_grid)

    @property
    def tiles(self) -> int:
        return math.prod(-(-length // edge) for length, edge in zip(self.known_grid, self.tile, strict=True))

    @property
    def kept_tiles(self) -> int:
        """How many tiles of keys each tile of queries attends to."""
        if self.topk is not None:
            return self.topk
        assert self.sparsity is not None
        return max(1, math.ceil((1 - self.sparsity) * self.tiles))  # in floating point, as FastVideo counts
