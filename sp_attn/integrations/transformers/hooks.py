"""Keeping the probe from hooks that only look on, such as one that collects activations.

A user's hook counts as an onlooker until it changes something in a real forward. From then on the probe runs it.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sp_attn.integrations.comparison import tensors_in
from sp_attn.integrations.token_mixing import hook_tables

# A model needs their hooks to run: they gather weights, or pass arguments.
_LIBRARIES = ("accelerate", "deepspeed", "peft", "torch", "transformers")


class Hook(NamedTuple):
    table: dict[int, Callable[..., Any]]  # its module's
    key: int
    function: Callable[..., Any]
    name: Hashable  # the same if it is registered anew for each forward

    @property
    def package(self) -> str:
        source = getattr(getattr(self.function, "func", self.function), "__module__", None) or ""
        return source.partition(".")[0]

    @property
    def is_users(self) -> bool:
        return self.package not in _LIBRARIES

    @property
    def activates_lora(self) -> bool:
        """It holds positions in the real batch, and is judged by them in each forward."""
        return "alora_offsets" in getattr(self.function, "keywords", ())


def hooks_of(modules: Iterable[nn.Module]) -> list[Hook]:
    """Without ours."""
    hooks = (
        Hook(table, key, function, (id(module), code_of(function)))
        for module in modules
        for table in hook_tables(module)
        for key, function in table.items()
    )
    return [hook for hook in hooks if hook.package != "sp_attn"]


def code_of(function: Any) -> Any:
    """The same for the closures and partial functions that a library makes anew for each forward."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


@contextmanager
def silenced(hooks: list[Hook]) -> Iterator[None]:
    with _replaced(hooks, lambda *_: None):
        yield


@contextmanager
def watched(hooks: list[Hook], acting: set[Hashable]) -> Iterator[None]:
    """Adds to `acting` the names of those that return a new value, or change a tensor in place."""

    def run(hook: Hook, module: nn.Module, *values: Any) -> Any:
        before = {place: (x, _mark_of(x)) for place, x in tensors_in(values).items()}
        result = hook.function(module, *values)
        after = tensors_in(values)
        is_same = all(after.get(place) is x and _is_unchanged(x, mark) for place, (x, mark) in before.items())
        if not is_same or not (result is None or result is values[-1]):
            acting.add(hook.name)
        return result

    with _replaced(hooks, torch.compiler.disable(run)):
        yield


def _mark_of(x: Tensor) -> Tensor | int:
    return x.clone() if x.is_inference() else x._version  # PyTorch counts no writes under inference_mode


def _is_unchanged(x: Tensor, mark: Tensor | int) -> bool:
    return torch.equal(x, mark) if isinstance(mark, Tensor) else x._version == mark


@contextmanager
def _replaced(hooks: list[Hook], replacement: Callable[..., Any]) -> Iterator[None]:
    for hook in hooks:
        hook.table[hook.key] = partial(replacement, hook)
    try:
        yield
    finally:
        for hook in hooks:
            if hook.key in hook.table:  # a hook may remove itself
                hook.table[hook.key] = hook.function
