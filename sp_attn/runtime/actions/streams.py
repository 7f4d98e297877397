"""Steps that order the two CUDA streams, and the streams themselves."""

from functools import lru_cache

import torch

from sp_attn.plan.schedule.steps import MAIN, SIDE, Await, HandOver, Pause, Signal
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run
from sp_attn.support.devices import current_stream_handle, spin

_PAUSE_CYCLES = 10_000  # about 6 us on an H100


@bind.register
def _signal(step: Signal, context: Context) -> Action:
    # One event serves every run: a wait takes the event as it was last recorded when the wait was queued.
    event = context.shared[Signal, step.event] = torch.cuda.Event()

    def signal(run: Run) -> None:
        event.record(run.streams[step.stream])

    return signal


@bind.register
def _await(step: Await, context: Context) -> Action:
    event = context.shared[Signal, step.event]

    def wait(run: Run) -> None:
        # A graph has a memory pool of its own, and must end with the side stream joined.
        if not (step.closing and torch.cuda.is_current_stream_capturing()):
            event.wait(run.streams[step.stream])

    return wait


@bind.register
def _pause(step: Pause, context: Context) -> Action:
    return lambda run: spin(_PAUSE_CYCLES)


@bind.register
def _hand_over(step: HandOver, context: Context) -> Action:
    def hand_over(run: Run) -> None:
        for buffer in step.buffers:
            run[buffer].record_stream(run.streams[MAIN])

    return hand_over


def switch_to(stream: int) -> Action:
    def switch(run: Run) -> None:
        torch.cuda.set_stream(run.streams[stream])

    return switch


def recover(run: Run) -> None:
    """After an error: return to the caller's stream, and make the memory of both safe to free."""
    main, side = run.streams[MAIN], run.streams[SIDE]
    torch.cuda.set_stream(main)
    if not torch.cuda.is_current_stream_capturing():
        main.wait_stream(side)
        side.wait_stream(main)


def current_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The caller's stream, and the side stream that goes with it."""
    return _streams(device.index, current_stream_handle(device.index))


@lru_cache(maxsize=64)
def _streams(device_index: int, main_handle: int) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    while (side := torch.cuda.Stream(device_index)).cuda_stream == main_handle:  # both come from one small pool
        pass
    return torch.cuda.current_stream(device_index), side
