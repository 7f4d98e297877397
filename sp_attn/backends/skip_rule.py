"""Skip-softmax's rule as plain maths, with the tiles that TRT-LLM's Hopper kernel uses at head dim 128."""

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE_ROWS, TILE_KEYS = 64, 128


def drop_tiles(scores: Tensor, threshold: float) -> Tensor:
    """Set the skipped tiles of masked `scores` [..., rows, keys], which start on a tile's corner, to -inf.

    Key tiles are visited in order. The first is kept. A later one is skipped when, for every row of the query
    tile, exp(the tile's largest score - the largest in the tiles kept so far) is below `threshold`.
    """
    rows, keys = scores.shape[-2:]
    tiles = pad(scores, (0, -keys % TILE_KEYS, 0, -rows % TILE_ROWS), value=-torch.inf)
    tiles = tiles.unflatten(-1, (-1, TILE_KEYS)).unflatten(-3, (-1, TILE_ROWS))
    largest = tiles.amax(-1)  # [..., query tiles, TILE_ROWS, key tiles]
    running = largest[..., 0]
    for index in range(1, largest.shape[-1]):
        current = largest[..., index]
        agrees = ((current - running).exp() < threshold) | current.isneginf()
        skipped = agrees.all(-1, keepdim=True)
        tiles[..., index, :].masked_fill_(skipped.unsqueeze(-1), -torch.inf)
        running = torch.where(skipped, running, torch.maximum(running, current))
    return tiles.flatten(-2).flatten(-3, -2)[..., :rows, :keys]
