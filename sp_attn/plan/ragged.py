"""Sharing a mask's blocks between a dense kernel and a ragged one.

A dense kernel is the fastest, but a staircase costs it a call for each step. A ragged one takes a whole chain in one
call: blocks of any size whose first and last visible keys never decrease from row to row.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter

from sp_attn.plan.calls import FEW_BLOCKS, Call, call_of, group_calls
from sp_attn.plan.geometry.blocks import Block, BlockRules, trimmed_block

DENSE_SIDE = 2048  # the fewest rows and keys that are worth a call and a merge of their own
_CHAINS_TRIED = 16  # for each block. Trying all would be quadratic where none fits

_corner = attrgetter("q_start", "k_start")


def share_calls(
    blocks: tuple[Block, ...], patterned: tuple[Block, ...], rules: BlockRules, has_ragged_kernel: bool
) -> list[Call]:
    """`rules` are the dense kernel's. It may be a ragged one itself."""
    if rules.batching != "any" and not has_ragged_kernel:
        return [*group_calls(blocks, rules), *(call._replace(patterned=True) for call in group_calls(patterned, rules))]
    dense: list[Block] = []
    ragged: list[Block] = []
    if rules.batching == "any":
        ragged += blocks
    elif len(blocks) <= FEW_BLOCKS:
        dense += blocks
    else:
        for chain in chains(blocks):
            for unbroken in _split_at_gaps(chain):
                _share_out(unbroken, dense, ragged)
    return [
        *group_calls(tuple(sorted(dense, key=_corner)), rules),
        *(call_of(chain)._replace(ragged=True) for chain in chains(ragged)),
        *(call_of(chain)._replace(ragged=True, patterned=True) for chain in chains(patterned)),
    ]


def chains(blocks: Iterable[Block]) -> list[list[Block]]:
    """Each block continues the chain whose keys are nearest before its own."""
    found: list[list[Block]] = []  # by `_first_key_at_end`
    for block in sorted(blocks, key=_corner):
        first, stop = block.visible(block.q_start)
        nearest = bisect_right(found, first, key=_first_key_at_end)
        tried = reversed(range(max(nearest - _CHAINS_TRIED, 0), nearest))
        fitting = (i for i in tried if found[i][-1].q_stop <= block.q_start and found[i][-1].k_stop <= stop)
        index = next(fitting, None)
        chain = [] if index is None else found.pop(index)
        chain.append(block)
        insort(found, chain, key=_first_key_at_end)
    return found


def _first_key_at_end(chain: list[Block]) -> int:
    return chain[-1].visible(chain[-1].q_stop - 1)[0]


def _split_at_gaps(chain: list[Block]) -> Iterator[list[Block]]:
    start = 0
    for stop in range(1, len(chain) + 1):
        if stop == len(chain) or chain[stop].q_start > chain[stop - 1].q_stop:
            yield chain[start:stop]
            start = stop


def _share_out(chain: list[Block], dense: list[Block], ragged: list[Block]) -> None:
    """Take the keys that all rows of a chain see as one full block, and go on with the halves of what is left."""
    if not chain or chain[-1].q_stop - chain[0].q_start < DENSE_SIDE:
        ragged += chain
        return
    if len(chain) == 1:
        (dense if chain[0].keys >= DENSE_SIDE else ragged).append(chain[0])
        return
    q_start, q_stop = chain[0].q_start, chain[-1].q_stop
    first, stop = _first_key_at_end(chain), chain[0].visible(q_start)[1]
    rests = [chain]
    if stop - first >= DENSE_SIDE:
        dense.append(Block(q_start, q_stop, first, stop))
        rests = [_between(chain, 0, first), _between(chain, stop, chain[-1].k_stop)]
    for rest in rests:
        middle = bisect_left(rest, (q_start + q_stop) // 2, key=attrgetter("q_start"))
        middle = max(min(middle, len(rest) - 1), 1)
        _share_out(rest[:middle], dense, ragged)
        _share_out(rest[middle:], dense, ragged)


def _between(chain: list[Block], low: int, high: int) -> list[Block]:
    """What its rows see of these keys. No moving edge passes either bound."""

    def keys_of(block: Block, row: int) -> tuple[int, int]:
        first, stop = block.visible(row)
        return max(first, low), min(stop, high)

    cut = (trimmed_block(x.q_start, x.q_stop, keys_of(x, x.q_start), keys_of(x, x.q_stop - 1)) for x in chain)
    return [block for block in cut if block]
