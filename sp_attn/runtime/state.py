"""What a backward needs of its forward, in the two tensors in which it can pass through a compiled graph.

A graph must know how many tensors there are, but the layout, and so the schedule, is known only when it runs.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor

from sp_attn.plan.schedule.steps import Buffer
from sp_attn.runtime.program import Program

TICKET_LENGTH = 2

_ALIGNMENT = 128  # bytes
_PROGRAMS: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()
_NUMBERS: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()
_UNUSED_NUMBERS = count()


def pack(
    program: Program, call_number: int | None, callers: Mapping[str, Tensor | None], kept: Sequence[Tensor]
) -> list[Tensor]:
    """Copies of the tensors as one flat one, and a ticket that names the call and its program, and keeps that alive."""
    tensors = [*(callers[name] for name in program.borrowed), *kept]
    places = list(_places(program))
    flat = torch.empty(places[-1][1].stop, dtype=torch.uint8, device=program.setup.params.device)
    for (buffer, place), tensor in zip(places, tensors, strict=True):
        if buffer.nbytes and tensor is not None:
            _view(flat, place, buffer, program).copy_(tensor)

    number = _NUMBERS.setdefault(program, next(_UNUSED_NUMBERS))
    _PROGRAMS[number] = program
    ticket = torch.tensor([number, call_number or 0], device="cpu")
    weakref.finalize(ticket.untyped_storage(), lambda held: None, program)
    return [flat, ticket]


def unpack(flat: Tensor, ticket: Tensor) -> tuple[Program, int | None, list[Tensor]]:
    """The program, the call's number, and views of the tensors that it borrows and then of those that it keeps."""
    number, call_number = ticket.tolist()
    program = _PROGRAMS.get(number)
    if program is None:
        raise RuntimeError(
            "the plan of this compiled attention call is gone: a saved-tensors hook replaced its ticket with a copy, "
            "and too many other calls came before the backward. Let the hook pass CPU tensors through."
        )
    return program, call_number or None, [_view(flat, place, buffer, program) for buffer, place in _places(program)]


def _places(program: Program) -> Iterator[tuple[Buffer, slice]]:
    backward = program.passes.backward
    assert backward is not None
    start = 0
    for buffer in (*(backward.inputs[name] for name in program.borrowed), *backward.kept):
        yield buffer, slice(start, start + buffer.nbytes)
        start += buffer.nbytes + -buffer.nbytes % _ALIGNMENT


def _view(flat: Tensor, place: slice, buffer: Buffer, program: Program) -> Tensor:
    return flat[place].view(program.setup.dtype_of(buffer)).view(buffer.shape)
