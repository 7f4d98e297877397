"""How much Python a call runs."""

import sys
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from sp_attn.bench import variants
from sp_attn.bench.instruments import Call

_REPLAY_FOLDER = f"{Path(__file__).parent}/"


class CallCount(NamedTuple):
    functions: int  # the package's distinct functions, with its generators and lambdas
    files: int  # that hold them
    calls: int  # times that one of them was entered
    calls_with_libraries: int  # the same, with PyTorch's and every other library's Python


def count_calls(call: Call, package: Path) -> CallCount:
    """Replay's stand-ins, all that they call, and the benchmark's own step are left out."""
    entered: Counter[CodeType] = Counter()
    stand_in: FrameType | None = None

    def note(frame: FrameType, event: str, _argument: object) -> None:
        nonlocal stand_in
        if event == "return" and frame is stand_in:
            stand_in = None
        elif event == "call" and stand_in is None:
            if frame.f_code.co_filename.startswith(_REPLAY_FOLDER):
                stand_in = frame
            elif frame.f_code.co_filename != variants.__file__:
                entered[frame.f_code] += 1

    # A GPU's backward would otherwise run on another thread, which the hook does not see.
    with torch.autograd.set_multithreading_enabled(False):
        earlier_hook = sys.getprofile()
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(earlier_hook)
    own = [code for code in entered if Path(code.co_filename).is_relative_to(package)]
    return CallCount(
        functions=len(own),
        files=len({code.co_filename for code in own}),
        calls=sum(entered[code] for code in own),
        calls_with_libraries=entered.total(),
    )
