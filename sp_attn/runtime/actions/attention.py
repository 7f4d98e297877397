"""Steps that call an attention kernel."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sp_attn.backends.base import Kernel
from sp_attn.backends.block_by_block import BlockByBlock
from sp_attn.backends.select import Choice
from sp_attn.comm.tokens import take
from sp_attn.features.video_sparse.raster import RasterKernel
from sp_attn.kernels.pairs import Pairs
from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.ranges import Ranges
from sp_attn.plan.model import SMS_FOR_NCCL
from sp_attn.plan.schedule.rounding_steps import AttendRounded
from sp_attn.plan.schedule.steps import Attend, AttendBackward, AttendSparse, AttendSparseBackward, SelectMask
from sp_attn.runtime.actions.memory import cut
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run


@bind.register
def _attend(step: Attend, context: Context) -> Action:
    kernel = _kernel(step, context.setup.selection.forward, context)
    q = cut(step.q, (1, step.call.rows))
    k = cut(step.k, (1, step.call.keys))
    v = cut(step.v, (1, step.call.keys))
    key_mask = _key_mask(step)
    pairs = _pairs(step, context)

    def attend(run: Run) -> None:
        bound = kernel if pairs is None else kernel.with_pairs(pairs(run))
        run[step.out], run[step.lse] = bound.forward(q(run), k(run), v(run), key_mask and key_mask(run))

    return attend


@bind.register
def _attend_rounded(step: AttendRounded, context: Context) -> Action:
    rounding = context.setup.params.rounding
    assert rounding is not None
    if not rounding.scales_by_head:
        return _attend(step, context)
    kernel = _kernel(step, context.setup.selection.forward, context)
    q = cut(step.q, (1, step.call.rows))
    k, v = (cut(x, (1, step.call.keys)) for x in (step.k, step.v))
    batch, documents, kv_heads, width = step.statistics.shape
    shape, strides = (batch, step.k.shape[2]), (documents * kv_heads * width, width)
    q_offset, k_offset = (step.first_kv_head * width + rounding.scale_at(name) for name in ("q", "k"))

    def attend_rounded(run: Run) -> None:
        statistics = run[step.statistics]
        scales = statistics.as_strided(shape, strides, q_offset), statistics.as_strided(shape, strides, k_offset)
        run[step.out], run[step.lse] = kernel.with_head_scales(scales).forward(q(run), k(run), v(run), None)

    return attend_rounded


@bind.register
def _attend_backward(step: AttendBackward, context: Context) -> Action:
    assert context.setup.selection.backward is not None
    kernel = _kernel(step, context.setup.selection.backward, context)
    dout, q, out = (cut(x, (1, step.call.rows)) for x in (step.dout, step.q, step.out))
    k, v = (cut(x, (1, step.call.keys)) for x in (step.k, step.v))
    lse = cut(step.lse, (2, step.call.rows))
    key_mask = _key_mask(step)
    pairs = _pairs(step, context)

    def attend_backward(run: Run) -> None:
        bound = kernel if pairs is None else kernel.with_pairs(pairs(run))
        run[step.dq], run[step.dk], run[step.dv] = bound.backward(
            dout(run), q(run), k(run), v(run), out(run), lse(run), key_mask and key_mask(run)
        )

    return attend_backward


def _key_mask(step: Attend | AttendBackward) -> Callable[[Run], Tensor] | None:
    return None if step.key_mask is None else cut(step.key_mask, (2, step.call.keys))


def _pairs(step: Attend | AttendBackward, context: Context) -> Callable[[Run], Pairs] | None:
    if not step.pair_inputs:
        return None
    queries, keys, first_head = step.whereabouts
    rows = positions_table(queries, context)[slice(*step.call.rows)]
    columns = positions_table(keys, context)[slice(*step.call.keys)]
    pattern, seed = step.pair_inputs.get("pattern"), step.pair_inputs.get("seed")
    dropout_p = context.setup.dropout_p

    def pairs(run: Run) -> Pairs:
        pattern_words = None if pattern is None else run[pattern]
        seed_words = None if seed is None else run[seed]
        return Pairs(rows, columns, pattern_words, seed_words, dropout_p, first_head)

    return pairs


def positions_table(ranges: Ranges, context: Context) -> Tensor:
    key = positions_table, ranges
    if key not in context.shared:
        spelled_out = torch.cat([torch.arange(*run, device="cpu") for run in ranges])
        context.shared[key] = upload(spelled_out, context.setup.params.device)
    return context.shared[key]


def _kernel(step: Attend | AttendBackward, choice: Choice, context: Context) -> Kernel:
    """Equal calls share a kernel, but only on one stream: a kernel may build its tables when it first runs."""
    if step.call.ragged:
        selection = context.setup.selection
        choice = (selection.patterned if step.call.patterned else selection.ragged) or choice
    params = context.setup.params._replace(
        heads=step.q.shape[2], kv_heads=step.k.shape[2], sm_margin=SMS_FOR_NCCL if step.beside_transfer else 0
    )
    key = choice.backend, step.call.blocks, params, step.stream
    if key not in context.shared:
        make = choice.backend.kernel
        if choice.capabilities.rules.batching == "single" and len(step.call.blocks) > 1:
            make = partial(BlockByBlock, make)
        context.shared[key] = make(step.call.blocks, params)
    return context.shared[key]


@bind.register
def _select_mask(step: SelectMask, context: Context) -> Action:
    of_heads = cut(step.source, (1, step.heads))

    def select_mask(run: Run) -> None:
        run[step.target] = take(of_heads(run), step.keys, 2)

    return select_mask


@bind.register
def _attend_sparse(step: AttendSparse, context: Context) -> Action:
    kernel = _sparse_kernel(step.stream, context)
    q, k, v = (step.operands[name] for name in ("q", "k", "v"))
    gate = step.operands.get("gate")

    def attend_sparse(run: Run) -> None:
        results = kernel.forward(run[q], run[k], run[v], run[gate] if gate else None)
        run[step.out], run[step.fine], run[step.lse] = results

    return attend_sparse


@bind.register
def _attend_sparse_backward(step: AttendSparseBackward, context: Context) -> Action:
    kernel = _sparse_kernel(step.stream, context)
    q, k, v = (step.operands[name] for name in ("q", "k", "v"))
    gate = step.operands.get("gate")
    gradients = step.gradients

    def attend_sparse_backward(run: Run) -> None:
        run[gradients["q"]], run[gradients["k"]], run[gradients["v"]], dgate = kernel.backward(
            run[step.dout], run[q], run[k], run[v], run[gate] if gate else None, run[step.fine], run[step.lse]
        )
        if dgate is not None:
            run[gradients["gate"]] = dgate

    return attend_sparse_backward


def _sparse_kernel(stream: int, context: Context) -> RasterKernel:
    setup, key = context.setup, (RasterKernel, stream)
    assert setup.sparse is not None
    if key not in context.shared:
        use_triton = setup.selection.forward.backend.name == "triton"
        context.shared[key] = RasterKernel(setup.sparse, setup.params.scale, setup.params.device, use_triton)
    return context.shared[key]
