"""The Triton kernels of a decode step that touch the cache. `plain.py` has the same arithmetic in PyTorch.

A few queries would leave most SMs idle, so the keys are split among programs, and each reads its share once for all
query heads of a K/V head. Only one kernel writes each of the counts, and none reads a count that it writes.
"""

import triton
import triton.language as tl

from sp_attn.kernels.attention.scores import LN_2, tanh
from sp_attn.kernels.decode import interface

_SEQ_LEN, _FREED, _STEP_START = map(tl.constexpr, (interface.SEQ_LEN, interface.FREED, interface.STEP_START))
# These differ from cache to cache, and one compilation serves them all.
_CACHE_NUMBERS = ["tokens", "left", "keep_last", "keep_first", "rank", "size", "run", "fixed", "rolling"]


@triton.jit
def _before(position: tl.tensor, rank: tl.tensor, size: tl.tensor, run: tl.tensor) -> tl.tensor:
    into_run = position % (size * run) - rank * run
    return position // (size * run) * run + tl.minimum(tl.maximum(into_run, 0), run)


@triton.jit(do_not_specialize=[*_CACHE_NUMBERS, "capacity", "mask_batch", "mask_token"])
def append(  # type: ignore[no-untyped-def]
    cached_k, cached_v, cached_mask, counts, k, v, mask,
    k_batch, k_token, k_head, v_batch, v_token, v_head, mask_batch, mask_token,
    tokens, left, keep_last, keep_first, rank, size, run, fixed, rolling, capacity,
    HAS_MASK: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program for each K/V head of each new token."""
    program = tl.program_id(0)
    head = (program % KV_HEADS).to(tl.int64)
    token = program // KV_HEADS % tokens
    sample = (program // KV_HEADS // tokens).to(tl.int64)

    start, freed = tl.load(counts + _SEQ_LEN), tl.load(counts + _FREED)
    has_room = start + tokens - tl.maximum(freed, start + tokens - keep_first - keep_last) <= capacity
    fits = has_room & ((freed == 0) | (start - left >= keep_first + freed))
    if program == 0:
        tl.store(counts + _STEP_START, tl.where(fits, start, -1))

    position = start + token
    if fits & (position // run % size == rank):
        number = _before(position, rank, size, run)
        slot = sample * (fixed + rolling + 1) + tl.where(number < fixed, number, fixed + (number - fixed) % rolling)
        columns = tl.arange(0, COLUMNS)
        key = tl.load(k + sample * k_batch + token.to(tl.int64) * k_token + head * k_head + columns, columns < DIM)
        value_row = v + sample * v_batch + token.to(tl.int64) * v_token + head * v_head
        value = tl.load(value_row + columns, columns < VALUE_DIM)
        visible = tl.full([], True, tl.int1)
        if HAS_MASK:
            visible = tl.load(mask + sample * mask_batch + token * mask_token) != 0
            value = tl.where(visible, value, tl.zeros_like(value))
        tl.store(cached_k + (slot * KV_HEADS + head) * DIM + columns, key, columns < DIM)
        tl.store(cached_v + (slot * KV_HEADS + head) * VALUE_DIM + columns, value, columns < VALUE_DIM)
        if head == 0:
            tl.store(cached_mask + slot, visible)


@triton.jit(do_not_specialize=[*_CACHE_NUMBERS, "right", "batch", "splits"])
def attend(  # type: ignore[no-untyped-def]
    cached_k, cached_v, cached_mask, counts, q, parts,
    q_batch, q_token, q_head, gain, squeeze,
    tokens, left, keep_last, keep_first, rank, size, run, fixed, rolling, right, batch, splits,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    ROLLS: tl.constexpr, SOFTCAP: tl.constexpr, EXACT_TANH: tl.constexpr,
):  # fmt: skip
    """A program for each split of the keys, K/V head and tile of rows. A row is one query head of one token."""
    program = tl.program_id(0)
    kv_head = program % KV_HEADS
    split = program // KV_HEADS % splits
    sample = (program // KV_HEADS // splits % batch).to(tl.int64)
    rows = program // KV_HEADS // splits // batch * ROWS + tl.arange(0, ROWS)
    token = rows // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + rows % (HEADS // KV_HEADS)
    live = token < tokens

    step_start = tl.load(counts + _STEP_START)
    fits = step_start >= 0
    if fits & (program == 0):
        tl.store(counts + _SEQ_LEN, step_start + tokens)
        tl.atomic_max(counts + _FREED, step_start + tokens - keep_first - keep_last)

    # This rank's tokens are numbered in order of position, so each row sees a run of numbers.
    start = tl.maximum(step_start, 0)
    row_first = _before(tl.maximum(start + token - left, 0), rank, size, run)
    row_stop = _before(start + tl.minimum(token + right + 1, tokens), rank, size, run)
    first = _before(tl.maximum(start - left, 0), rank, size, run)
    stop = tl.where(fits, _before(start + tokens, rank, size, run), first)
    share = tl.cdiv(stop - first, splits * KEYS) * KEYS
    first += split * share
    stop = tl.minimum(stop, first + share)

    columns, value_columns = tl.arange(0, COLUMNS)[None, :], tl.arange(0, VALUE_COLUMNS)[None, :]
    q_rows = q + sample * q_batch + token.to(tl.int64) * q_token + head.to(tl.int64) * q_head
    q_tile = tl.load(q_rows[:, None] + columns, live[:, None] & (columns < DIM), 0.0)
    peak = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, VALUE_COLUMNS], tl.float32)
    for tile_start in range(first, stop, KEYS):
        numbers = tile_start + tl.arange(0, KEYS)
        held = numbers < stop
        slot = tl.where(numbers < fixed, numbers, fixed + (numbers - fixed) % rolling) if ROLLS else numbers
        at = sample * (fixed + rolling + 1) + slot
        key_rows = (at * KV_HEADS + kv_head)[:, None]
        k_tile = tl.load(cached_k + key_rows * DIM + columns, held[:, None] & (columns < DIM), 0.0)
        v_live = held[:, None] & (value_columns < VALUE_DIM)
        v_tile = tl.load(cached_v + key_rows * VALUE_DIM + value_columns, v_live, 0.0)
        unmasked = tl.load(cached_mask + at, held, 0) != 0

        scores = tl.dot(q_tile, k_tile.T, input_precision="ieee")
        if SOFTCAP:
            scores = tanh(scores * squeeze, EXACT_TANH)
        in_reach = (numbers[None, :] >= row_first[:, None]) & (numbers[None, :] < row_stop[:, None])
        scores = tl.where(in_reach & unmasked[None, :], scores * gain, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * decay[:, None], input_precision="ieee")

    total = tl.where(fits, total, float("nan"))
    out = acc / tl.where(total == 0, 1.0, total)[:, None]
    part_rows = parts + (((split * batch + sample) * tokens + token) * HEADS + head) * (VALUE_DIM + 1)
    tl.store(part_rows[:, None] + value_columns, out, live[:, None] & (value_columns < VALUE_DIM))
    tl.store(part_rows + VALUE_DIM, (peak + tl.log2(total)) * LN_2, live)
