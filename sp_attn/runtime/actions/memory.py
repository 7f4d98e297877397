"""Steps that allocate, copy, view and free."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from sp_attn.kernels.pack import Box, box_views, copy_in_words
from sp_attn.plan.geometry.ranges import Range, span
from sp_attn.plan.schedule.steps import Allocate, AsMessage, AsRows, AsTensors, Buffer, Cast, Free, Slice, Store
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run


def cut(buffer: Buffer, *runs: tuple[int, Range]) -> Callable[[Run], Tensor]:
    """A function that gives part of a buffer: a run of indices along each of some dimensions."""
    narrowings = [(dim, run[0], span(run)) for dim, run in runs if span(run) != buffer.shape[dim]]
    if not narrowings:
        return itemgetter(buffer)

    def narrowed(run: Run) -> Tensor:
        x = run[buffer]
        for dim, start, length in narrowings:
            x = x.narrow(dim, start, length)
        return x

    return narrowed


@bind.register
def _allocate(step: Allocate, context: Context) -> Action:
    target, setup = step.target, context.setup
    make = setup.allocator(target)
    if step.fill is not None:
        make = partial(torch.full, target.shape, step.fill, dtype=setup.dtype_of(target), device=setup.params.device)

    def allocate(run: Run) -> None:
        run[target] = make()

    return allocate


@bind.register
def _cast(step: Cast, context: Context) -> Action:
    dtype = context.setup.dtype_of(step.target)

    def cast(run: Run) -> None:
        run[step.target] = run[step.source].to(dtype)

    return cast


@bind.register
def _store(step: Store, context: Context) -> Action:
    target = cut(step.target, (1, step.rows), (2, step.heads))
    write = Tensor.add_ if step.add else copy_in_words

    def store(run: Run) -> None:
        write(target(run), run[step.source])

    return store


@bind.register
def _free(step: Free, context: Context) -> Action:
    def free(run: Run) -> None:
        for buffer in step.buffers:
            del run[buffer]

    return free


@bind.register
def _slice(step: Slice, context: Context) -> Action:
    part = cut(step.source, (1, step.rows), (2, step.heads))

    def view(run: Run) -> None:
        run[step.target] = part(run)

    return view


@bind.register
def _as_rows(step: AsRows, context: Context) -> Action:
    def view(run: Run) -> None:
        run[step.target] = run[step.source].transpose(1, 2).unsqueeze(3)

    return view


@bind.register
def _as_message(step: AsMessage, context: Context) -> Action:
    def view(run: Run) -> None:
        run[step.message] = run[step.source].ravel()  # a copy only for kernels that lay out their result by head

    return view


@bind.register
def _as_tensors(step: AsTensors, context: Context) -> Action:
    targets = list(step.targets.values())
    if not targets:
        return lambda run: None
    batch, rows, _, _ = targets[0].shape
    everything = Box((0, rows), tuple((0, target.shape[2]) for target in targets), offset=0)
    views = list(zip(targets, box_views(everything, [target.shape[3] for target in targets], batch), strict=True))

    def view(run: Run) -> None:
        message = run[step.message]
        for target, (shape, strides, offset) in views:
            run[target] = message.as_strided(shape, strides, offset)

    return view
