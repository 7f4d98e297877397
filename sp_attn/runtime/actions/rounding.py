"""Steps that measure tensors, round them to 8 bits and restore them."""

from collections.abc import Callable
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sp_attn.kernels.fastest import rounding_kernels
from sp_attn.kernels.rounding.formats import Lookup, looked_up
from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.blocks import Patterned
from sp_attn.plan.geometry.ranges import Ranges, count
from sp_attn.plan.geometry.striped_mask import PATTERN_WORD
from sp_attn.plan.rounding import Rounding, Row
from sp_attn.plan.schedule.rounding_steps import (
    MarkCounted,
    Measure,
    PackRounded,
    Place,
    RestoreLse,
    RestoreOutput,
    Summarize,
    UnpackRounded,
)
from sp_attn.plan.schedule.steps import Operands
from sp_attn.runtime.actions.attention import positions_table
from sp_attn.runtime.actions.transfers import boxes_of
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run

_WORDS_AT_ONCE = 2**23  # of a pattern, which can take gigabytes


@bind.register
def _mark_counted(step: MarkCounted, context: Context) -> Action:
    _, heads, keys = step.target.shape
    by_geometry = _flags(step.rows, keys, context).view(1, 1, keys)
    outright = _flags(step.outright, keys, context)
    shown_by = step.patterned and _shown_by_pattern(step.patterned, context)

    def mark_counted(run: Run) -> None:
        counted = by_geometry
        if step.pattern and shown_by:
            counted = counted & (outright | shown_by(run[step.pattern]))
        if step.key_mask:  # a key counts if any of its head's query heads sees it
            counted = counted & run[step.key_mask].unflatten(1, (heads, -1)).any(2)
        run[step.target] = counted

    return mark_counted


def _flags(rows: Ranges, length: int, context: Context) -> Tensor:
    flags = torch.zeros(length, dtype=torch.bool, device="cpu")
    for start, stop in rows:
        flags[start:stop] = True
    return upload(flags, context.setup.params.device, torch.bool)


def _shown_by_pattern(patterned: Patterned, context: Context) -> Callable[[Tensor], Tensor]:
    """A function that says, for each key, whether a pattern shows it to any query that has it within reach."""
    device = context.setup.params.device
    queries, keys = (positions_table(ranges, context) for ranges in (patterned.queries, patterned.keys))
    reach = upload(_reach_of_rows(patterned), device)
    lowest_bits = upload([*((1 << bits) - 1 for bits in range(PATTERN_WORD)), -1], device)

    def shown_by(pattern: Tensor) -> Tensor:
        first_keys = torch.arange(pattern.shape[1], dtype=torch.int32, device=device) * PATTERN_WORD
        shown, rows_at_once = pattern.new_zeros(pattern.shape[1]), max(_WORDS_AT_ONCE // pattern.shape[1], 1)
        for rows, ends in zip(queries.split(rows_at_once), reach.split(rows_at_once, 1), strict=True):
            before_first, before_stop = lowest_bits[(ends.unsqueeze(2) - first_keys).clamp_(0, PATTERN_WORD)]
            shown |= _in_any_row(pattern[rows] & before_stop & ~before_first)
        return (shown[keys // PATTERN_WORD] >> keys % PATTERN_WORD & 1).bool()

    return shown_by


def _reach_of_rows(patterned: Patterned) -> Tensor:
    """[2, rows]: the positions at which each row's patterned keys start and stop.

    A pattern knows nothing of `causal`, windows and documents. Those leave a row one run of keys, so between these two
    its bits hold.
    """
    positions = _spelled_out(patterned.keys)
    first = torch.full((count(patterned.queries),), int(positions[-1]), device="cpu")
    stop = torch.zeros_like(first)
    for block in patterned.blocks:
        rows, steps = slice(block.q_start, block.q_stop), torch.arange(block.rows, device="cpu")
        top_stop, bottom_first = block.visible(block.q_start)[1], block.visible(block.q_stop - 1)[0]
        first[rows] = first[rows].minimum(positions[(bottom_first - steps.flip(0)).clamp(min=block.k_start)])
        stop[rows] = stop[rows].maximum(positions[(top_stop + steps).clamp(max=block.k_stop) - 1] + 1)
    return torch.stack([first, stop])


def _in_any_row(words: Tensor) -> Tensor:
    while len(words) > 1:  # PyTorch has no reduction by "or" on bits
        half = (len(words) + 1) // 2
        words = words[:half] | words[-half:]
    return words[0]


def _spelled_out(positions: Ranges) -> Tensor:
    return torch.cat([torch.arange(*run, device="cpu") for run in positions])


@bind.register
def _measure(step: Measure, context: Context) -> Action:
    allocate = context.setup.allocator(step.moments)
    sources = list(step.sources.values())
    shapes, device = [source.shape for source in sources], context.setup.params.device
    measurer = _kernels(context).Measurer(_rounding(context), step.chunks, shapes, step.copies, device)

    def measure(run: Run) -> None:
        moments = run[step.moments] = allocate()
        measurer([run[source] for source in sources], step.counted and run[step.counted], moments)

    return measure


@bind.register
def _summarize(step: Summarize, context: Context) -> Action:
    params, allocate = context.setup.params, context.setup.allocator(step.statistics)
    chunks: list[list[int]] = [[] for _ in range(step.statistics.shape[1])]
    for chunk, document in enumerate(step.documents):
        chunks[document].append(chunk)
    group = params.heads // params.kv_heads
    summarizer = _kernels(context).Summarizer(_rounding(context), chunks, group, params.device)

    def summarize(run: Run) -> None:
        statistics = run[step.statistics] = allocate()
        summarizer(run[step.moments], statistics)

    return summarize


@bind.register
def _pack_rounded(step: PackRounded, context: Context) -> Action:
    allocate = context.setup.allocator(step.message)
    packer = _packer(step, step.sources, context, _rounding(context).row("v") if step.lse else None)
    sources = list(step.sources.values())

    def pack_rounded(run: Run) -> None:
        message = run[step.message] = allocate()
        packer.pack([run[source] for source in sources], run[step.statistics], message, step.lse and run[step.lse])

    return pack_rounded


@bind.register
def _unpack_rounded(step: UnpackRounded, context: Context) -> Action:
    packer = _packer(step, step.targets, context)
    targets = list(step.targets.values())

    def unpack_rounded(run: Run) -> None:
        packer.unpack(run[step.message], run[step.statistics], [run[target] for target in targets])

    return unpack_rounded


def _packer(step: PackRounded | UnpackRounded, tensors: Operands, context: Context, v_row: Row | None = None) -> Any:
    params = context.setup.params
    boxes = list(chain(*boxes_of(step.pieces, tensors, context, [row.nbytes for row in step.rows])))
    lookups = [_lookup(name, step.place, context) for name in tensors]
    return _kernels(context).RoundingPacker(boxes, step.rows, lookups, params.batch, params.device, v_row)


@bind.register
def _restore_output(step: RestoreOutput, context: Context) -> Action:
    restorer = _kernels(context).OutputRestorer(_rounding(context).row("v"), _lookup("out", step.place, context))

    def restore_output(run: Run) -> None:
        restorer(run[step.out], run[step.lse], run[step.statistics])

    return restore_output


@bind.register
def _restore_lse(step: RestoreLse, context: Context) -> Action:
    params, lookup = context.setup.params, _lookup("q", step.place, context)

    def restore_lse(run: Run) -> None:
        mean = looked_up(run[step.statistics], lookup, slice(None), range(params.heads), 0, params.head_dim)
        shift = (run[step.q] * mean).sum(3).transpose(1, 2)  # no matrix product, which PyTorch may take in tf32
        lse = run[step.lse]
        lse.add_(shift.masked_fill_(lse.isneginf(), 0), alpha=params.scale)

    return restore_lse


def _lookup(operand: str, place: Place, context: Context) -> Lookup:
    params = context.setup.params
    if operand in ("k", "v"):
        return Lookup(_documents(place.keys, context), place.first_kv_head, 1)
    return Lookup(_documents(place.queries, context), place.first_head, params.heads // params.kv_heads)


def _documents(positions: Ranges, context: Context) -> Tensor | None:
    """The document of each of these positions."""
    boundaries, key = context.setup.documents, (_documents, positions)
    if boundaries is None or not positions:
        return None
    if key not in context.shared:
        documents = torch.bucketize(_spelled_out(positions), torch.tensor(boundaries[1:], device="cpu"), right=True)
        context.shared[key] = upload(documents, context.setup.params.device)
    return context.shared[key]


def _kernels(context: Context) -> ModuleType:
    return rounding_kernels(context.setup.params.device, context.setup.params.batch)


def _rounding(context: Context) -> Rounding:
    assert context.setup.params.rounding is not None
    return context.setup.params.rounding
