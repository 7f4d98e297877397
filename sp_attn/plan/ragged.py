"""Sharing a mask's blocks between a dense kernel and a ragged one.

A dense kernel is the fastest, but a staircase costs it a call for each step. A ragged one takes a whole chain in one
call: blocks of any size whose first and last visible keys never decrease from row to row.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter

from sp_attn.plan.calls import Call, call_of, group_calls
from sp_attn.plan.geometry.band_mask import pairs_in
from sp_attn.plan.geometry.blocks import Block, BlockRules, trimmed_block
from sp_attn.plan.geometry.ranges import span

# Estimates for an H100 at head dim 128. Times are in the pairs of one head that the ragged kernel computes meanwhile.
DENSE_PAIR_COST = 0.95  # a pair on the dense kernel
MERGED_ROW_COST = 800  # one more result for a row of one head, and its merge
CALL_COST = 40_000_000  # a call's start and end: 30 us
DENSE_SIDE = 8192  # the fewest rows and keys that may be worth cutting out of a chain

_CHAINS_TRIED = 16  # for each block. Trying all would be quadratic where none fits

_corner = attrgetter("q_start", "k_start")


def share_calls(
    blocks: tuple[Block, ...], patterned: tuple[Block, ...], rules: BlockRules, has_ragged_kernel: bool, heads: int
) -> list[Call]:
    """`rules` are the dense kernel's. It may be a ragged one itself. `heads` counts those of all batch rows."""
    if rules.batching != "any" and not has_ragged_kernel:
        calls, with_pattern = group_calls(blocks, rules), group_calls(patterned, rules)
    else:
        plain_chains, patterned_chains = chains(blocks), chains(patterned)
        if len(plain_chains) + len(patterned_chains) > 1:  # a call's gaps are merged like its other rows
            longest_gap = CALL_COST // max(MERGED_ROW_COST * heads, 1)
            plain_chains = [part for chain in plain_chains for part in _split_at_gaps(chain, longest_gap)]
            patterned_chains = [part for chain in patterned_chains for part in _split_at_gaps(chain, longest_gap)]
        calls = [call for chain in plain_chains for call in _cheapest_calls(chain, rules, heads)]
        with_pattern = [_ragged_call(chain) for chain in patterned_chains]
    calls += [call._replace(patterned=True) for call in with_pattern]
    # If the first call has all rows, the others are added to its results, and no total is made.
    return sorted(calls, key=lambda call: -span(call.rows))


def _ragged_call(chain: list[Block]) -> Call:
    return call_of(chain)._replace(ragged=True)


def _cheapest_calls(chain: list[Block], rules: BlockRules, heads: int) -> list[Call]:
    """The chain in one ragged call, or with its large blocks in a dense call each."""
    whole = _ragged_call(chain)
    if rules.batching == "any":
        return [whole]
    dense: list[Block] = []
    ragged: list[Block] = []
    if len(chain) == 1:
        dense += chain
    else:
        for unbroken in _split_at_gaps(chain, longest_gap=0):
            _share_out(unbroken, dense, ragged)
    if not dense:
        return [whole]

    def cost(calls: list[Call]) -> float:
        pairs = sum(sum(map(pairs_in, call.blocks)) * (1 if call.ragged else DENSE_PAIR_COST) for call in calls)
        merged_rows = sum(span(call.rows) for call in calls)
        if any(call.rows == whole.rows for call in calls):  # the others are merged into this one
            merged_rows -= span(whole.rows)
        return (pairs + merged_rows * MERGED_ROW_COST) * heads + len(calls) * CALL_COST

    shared = [*(call for block in dense for call in group_calls((block,), rules)), *map(_ragged_call, chains(ragged))]
    return min([whole], shared, key=cost)


def chains(blocks: Iterable[Block]) -> list[list[Block]]:
    """Each block continues the chain whose keys are nearest before its own."""
    found: list[list[Block]] = []  # by `_first_key_at_end`
    for uncut in sorted(blocks, key=_corner):
        for block in _cut_where_chains_meet(uncut, found):
            first, _ = block.visible(block.q_start)
            nearest = bisect_right(found, first, key=_first_key_at_end)
            tried = reversed(range(max(nearest - _CHAINS_TRIED, 0), nearest))
            index = next((i for i in tried if _continues(found[i], block)), None)
            chain = [] if index is None else found.pop(index)
            chain.append(block)
            insort(found, chain, key=_first_key_at_end)
    return found


def _continues(chain: list[Block], block: Block) -> bool:
    first, stop = block.visible(block.q_start)
    return chain[-1].q_stop <= block.q_start and _first_key_at_end(chain) <= first and chain[-1].k_stop <= stop


def _cut_where_chains_meet(block: Block, found: list[list[Block]]) -> list[Block]:
    """Where the keys of two chains grow together, each keeps its side, so that both can go on afterwards."""
    first, stop = block.visible(block.q_start)
    index = bisect_right(found, first, key=_first_key_at_end)
    if not 0 < index < len(found):
        return [block]
    left, right = found[index - 1], found[index]
    seam = _first_key_at_end(right)
    if left[-1].q_stop == right[-1].q_stop == block.q_start and _first_key_at_end([block]) < seam < stop:
        sides = [*_between([block], 0, seam), *_between([block], seam, block.k_stop)]
        if all(map(_continues, (left, right), sides)):
            return sides
    return [block]


def _first_key_at_end(chain: list[Block]) -> int:
    return chain[-1].visible(chain[-1].q_stop - 1)[0]


def _split_at_gaps(chain: list[Block], longest_gap: int) -> Iterator[list[Block]]:
    start = 0
    for stop in range(1, len(chain) + 1):
        if stop == len(chain) or chain[stop].q_start > chain[stop - 1].q_stop + longest_gap:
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
