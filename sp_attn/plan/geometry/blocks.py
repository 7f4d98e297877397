"""Blocks: the pieces of an attention mask that the planner hands to kernels."""

from typing import Literal, NamedTuple

from sp_attn.plan.geometry.ranges import Range, Ranges


class Block(NamedTuple):
    """A run of query rows against a run of keys, cut by a band.

    The band is flash-attn's `window_size`, aligned to the block's bottom-right corner; -1 leaves a side open.
    So (-1, -1) is a full block and (-1, 0) a causal one. Each row sees a key, and each key is seen.
    Only a full block has more rows than keys: FA2 misreads such windows.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    left: int = -1
    right: int = -1

    @property
    def rows(self) -> int:
        return self.q_stop - self.q_start

    @property
    def keys(self) -> int:
        return self.k_stop - self.k_start

    @property
    def band(self) -> tuple[int, int]:
        return self.left, self.right

    def visible(self, row: int) -> tuple[int, int]:
        """The half-open run of keys that `row` sees."""
        diagonal = self.k_stop - (self.q_stop - row)
        first = self.k_start if self.left < 0 else max(self.k_start, diagonal - self.left)
        stop = self.k_stop if self.right < 0 else min(self.k_stop, diagonal + self.right + 1)
        return first, stop


FULL = (-1, -1)
CAUSAL = (-1, 0)


def block_between(q_start: int, q_stop: int, top: Range, bottom: Range) -> Block:
    """The block whose first row sees the keys `top`, and whose last row sees `bottom`."""
    left = bottom[1] - 1 - bottom[0] if bottom[0] > top[0] else -1
    right = top[1] - bottom[1] + q_stop - q_start - 1 if top[1] < bottom[1] else -1
    return Block(q_start, q_stop, top[0], bottom[1], left, right)


def trimmed_block(q_start: int, q_stop: int, top: Range, bottom: Range) -> Block | None:
    """`block_between`, where `top` or `bottom` may be empty. None if both are."""
    if top[0] == top[1] and bottom[0] == bottom[1]:
        return None
    if top[0] == top[1]:
        return block_between(q_start + 1, q_stop, (top[0], top[1] + 1), bottom)
    if bottom[0] == bottom[1]:
        return block_between(q_start, q_stop - 1, top, (bottom[0] - 1, bottom[1]))
    return block_between(q_start, q_stop, top, bottom)


class Patterned(NamedTuple):
    """Blocks in which the mask's pattern, a bit for each pair, says what is visible."""

    blocks: tuple[Block, ...]
    queries: Ranges  # the pattern's row for each row of the tensors
    keys: Ranges  # and its column for each key


class BlockRules(NamedTuple):
    """What one kernel call can take. The planner cuts and groups blocks to fit.

    In every call the blocks' rows increase and do not overlap, and there may be gaps between blocks.

    `batching`:
      "single"  one block, which covers the call's tensors whole. `BlockByBlock` runs many on such a kernel
      "varlen"  blocks of one band, whose keys also increase and do not overlap
      "any"     blocks of any bands, whose first and last visible keys never decrease from row to row
    `square_causal`: a causal block must have as many keys as rows (for kernels that align top-left).
    """

    batching: Literal["single", "varlen", "any"] = "single"
    square_causal: bool = False
