"""The private hooks of PyTorch's dispatcher, compiler and profiler. Nothing here imports the compiler."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

Function = TypeVar("Function", bound=Callable)

_TEXT_BLOCK = 256  # bytes; most texts then have one size, which spares a recompilation

# Inside it an operator goes straight to its kernel, and makes no views that autograd knows of. A result that was such
# a view on some ranks only could be edited in place on some ranks only.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

is_profiling = torch._C._autograd._profiler_enabled


def is_recording_a_graph() -> bool:
    """Whether `make_fx` is at work, which `torch.compiler.is_compiling` does not say."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which itself would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def size_known_at_run_time() -> Any:
    """For a fake kernel. The public `new_dynamic_size` would break the graph unless `fullgraph=True`."""
    return allocate_size(torch.library.get_ctx()._shape_env)


@lru_cache(maxsize=64)
def text_as_tensor(text: str) -> Tensor:
    """A graph is compiled anew for each string that it is given, but not for each tensor."""
    padded = bytearray(text + " " * (-len(text) % _TEXT_BLOCK), "ascii")
    with torch.inference_mode(False):  # it may be saved for a backward later
        return torch.frombuffer(padded, dtype=torch.uint8)


def tensor_as_text(x: Tensor) -> str:
    return bytes(x.tolist()).decode("ascii").rstrip()
