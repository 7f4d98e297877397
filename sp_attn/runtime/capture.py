"""The rules for a call whose kernels are being captured in a CUDA graph."""

from collections import defaultdict
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError

# A pass uploads its tables and compiles its kernels when it first runs, which a graph must not record.
_WARM: defaultdict[str, WeakSet[object]] = defaultdict(WeakSet)
# Replays read a program's tables, and nothing tells us when a graph is gone.
_CAPTURED: set[object] = set()


def is_capturing(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and torch.cuda.is_current_stream_capturing()


def note_pass(program: object, name: str, x: Tensor) -> None:
    """To be called before each pass of a program over `x`."""
    if is_capturing(x):
        if program not in _WARM[name]:
            raise _too_cold(name)
        _CAPTURED.add(program)
    elif program not in _WARM[name]:
        _WARM[name].add(program)


def refuse_new_program(device: torch.device) -> None:
    """Building one uploads tables too. Under capture they would stay unwritten, and be cached so."""
    if device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise _too_cold("planning")


def _too_cold(step: str) -> UnsupportedError:
    return UnsupportedError(
        f"the {step} of this attention call cannot run for the first time during CUDA graph capture. Warm up first: "
        "run it once just before the capture, with the same shapes, arguments and grad mode."
    )


def refuse_boundaries_on_device(cu_seqlens: Any) -> None:
    if is_capturing(cu_seqlens):
        raise UnsupportedError(
            "a CUDA graph is captured for fixed documents, and would ignore new values in a cu_seqlens on the GPU; "
            "pass cu_seqlens as a list of ints"
        )
