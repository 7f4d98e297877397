"""From a stage's blocks to the calls that a kernel can take."""

from collections.abc import Iterator
from typing import NamedTuple

from sp_attn.plan.geometry.blocks import CAUSAL, Block, BlockRules
from sp_attn.plan.geometry.ranges import Range

FEW_BLOCKS = 4
_OPEN_GROUPS = 16  # that a block may join. Trying all would be quadratic where none fits


class Call(NamedTuple):
    """One kernel call on a slice of the queries and a slice of the keys. Its blocks index those slices."""

    rows: Range
    keys: Range
    blocks: tuple[Block, ...]
    ragged: bool = False  # it needs a kernel whose rules are "any"
    patterned: bool = False  # the mask's pattern applies to it


def group_calls(blocks: tuple[Block, ...], rules: BlockRules) -> list[Call]:
    """As few calls as the kernel's rules allow.

    A kernel of single blocks gets a call for each if they are few. Many are grouped as if for a varlen kernel of any
    bands, and run one after another inside the call, so that they need no steps and merges of their own.
    """
    fitted = list(_square_causal(blocks) if rules.square_causal else blocks)
    if rules.batching == "any":
        return [call_of(fitted)] if fitted else []
    if rules.batching == "single" and len(fitted) <= FEW_BLOCKS:
        return [call_of([block]) for block in fitted]
    any_bands = rules.batching == "single"
    groups: list[list[Block]] = []
    for block in fitted:
        q_start, _, k_start, _, left, right = block
        for group in groups[-_OPEN_GROUPS:]:
            _, q_stop, _, k_stop, its_left, its_right = group[-1]
            if k_stop <= k_start and q_stop <= q_start and (any_bands or (its_left == left and its_right == right)):
                group.append(block)
                break
        else:
            groups.append([block])
    return [call_of(group) for group in groups]


def _square_causal(blocks: tuple[Block, ...]) -> Iterator[Block]:
    for block in blocks:
        if block.band == CAUSAL and block.keys > block.rows:
            corner = block.k_stop - block.rows
            yield Block(block.q_start, block.q_stop, block.k_start, corner)
            yield block._replace(k_start=corner)
        else:
            yield block


def call_of(blocks: list[Block]) -> Call:
    row, key = blocks[0].q_start, blocks[0].k_start
    shifted = blocks
    if row or key:
        shifted = [Block(q0 - row, q1 - row, k0 - key, k1 - key, *band) for q0, q1, k0, k1, *band in blocks]
    return Call((row, blocks[-1].q_stop), (key, blocks[-1].k_stop), tuple(shifted))
