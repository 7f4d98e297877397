"""Turn a call's blocks into the tables that tell each tile what to walk.

The host touches each block once. All work per token is queued on the device, and nothing is read back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.blocks import Block

_FAR = 1 << 30  # beyond any token, with room to add a position in 32 bits
_PAD = 768  # a multiple of every tile size


class BandTiles(NamedTuple):
    """For each owned tile, one run of walked tiles whose middle part needs no mask."""

    # [tiles, 5], longest run first: the owned tile's index, then the smallest and largest `first` and the
    # smallest and largest `stop` of its tokens
    runs: Tensor
    first: Tensor  # [padded tokens]: each owned token meets the walked tokens [first, stop)
    stop: Tensor


def _segments(blocks: tuple[Block, ...]) -> list[tuple[int, ...]]:
    """Runs of rows that cover the call: (row stop, is a gap, first's offset, stop's offset, low, high).

    A row's first and stop are its index plus the offsets, clamped to [low, high]. A gap takes the first of
    the block after it and the stop of the block before it, which keeps both sorted.
    """
    segments: list[tuple[int, ...]] = []
    row = key = 0
    for q_start, q_stop, k_start, k_stop, left, right in blocks:
        if q_start > row:
            first_side = _FAR if k_start > key else -_FAR
            segments.append((q_start, 1, first_side, -first_side, min(key, k_start), max(key, k_start)))
        diagonal = k_stop - q_stop
        to_first = diagonal - left if 0 <= left < k_stop - k_start else -_FAR
        to_stop = diagonal + right + 1 if 0 <= right < q_stop - q_start else _FAR
        segments.append((q_stop, 0, to_first, to_stop, k_start, k_stop))
        row, key = q_stop, k_stop
    return segments


def _padded_positions(length: int, device: torch.device) -> Tensor:
    """Padding repeats the last token, so that it never makes a tile partial."""
    return torch.arange(-(-length // _PAD) * _PAD, dtype=torch.int32, device=device).clamp_(max=length - 1)


def _tiles(bounds: Tensor, length: int, size: int) -> BandTiles:
    count = -(-length // size)
    low, high = bounds.view(2, -1, size)[:, :count].aminmax(dim=2)
    (low_first, low_stop), (high_first, high_stop) = low.unbind(), high.unbind()
    order = (low_first - high_stop).argsort(stable=True)
    runs = torch.stack((order.int(), low_first, high_first, low_stop, high_stop), dim=1)
    runs[:, 1:] = runs[:, 1:].index_select(0, order)
    return BandTiles(runs, *bounds.unbind())


class Bands:
    """The keys that each row sees, and the rows that see each key, as intervals on the device.

    A key's interval may span gap rows, which see nothing: the backward gives those an LSE of +inf.
    """

    def __init__(self, blocks: tuple[Block, ...], device: torch.device) -> None:
        self.rows, self.keys = blocks[-1].q_stop, blocks[-1].k_stop
        columns = upload(list(zip(*_segments(blocks), strict=True)), device)  # [6, segments]
        rows = _padded_positions(self.rows, device)
        of_row = columns.index_select(1, torch.searchsorted(columns[0], rows, right=True, out_int32=True))
        bounds = (of_row[2:4] + rows).clamp_(of_row[4], of_row[5])  # [first and stop, padded rows]

        # A key's first row is the first whose stop has passed it; its last, the last whose first has not.
        keys = _padded_positions(self.keys, device).expand(2, -1).contiguous()
        passed = torch.searchsorted(bounds.flip(0), keys, right=True, out_int32=True)
        self._of_keys = passed.clamp_(max=self.rows)

        gap = of_row[1].bool()
        bounds[0].masked_fill_(gap, _FAR)
        bounds[1].masked_fill_(gap, 0)
        self.of_rows = bounds  # [first and stop, padded rows]

    def check_lengths(self, q: Tensor, k: Tensor) -> None:
        """The kernels would read past the tables."""
        if (q.shape[1], k.shape[1]) != (self.rows, self.keys):
            raise ValueError(
                f"the blocks end at (row, key) {self.rows, self.keys} but the tensors at {q.shape[1], k.shape[1]}; "
                "slice the tensors to the blocks"
            )

    def query_tiles(self, size: int) -> BandTiles:
        return _tiles(self.of_rows, self.rows, size)

    def key_tiles(self, size: int) -> BandTiles:
        return _tiles(self._of_keys, self.keys, size)
