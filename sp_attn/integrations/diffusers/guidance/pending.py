"""A stand-in for a model's output, which lets a pipeline go on to its second call without waiting for the first."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sp_attn import UnsupportedError
from sp_attn.integrations.diffusers import internals
from sp_attn.integrations.nested import map_tensors, tensors_in

# What pipelines do to one branch's output before they call the model for the other.
_DEFERRED = frozenset(("__getitem__", "to", "float", "contiguous", "clone", "detach"))


class Pending(Tensor):
    """It stands for the output or for a part of it. Indexing and conversion wait; any other use fetches the value."""

    _compute: Callable[[], Any]
    _value: Any
    _waiting: list["Pending"]  # the output and all that was made of it, in order, until it is fetched

    def __new__(cls, compute: Callable[[], Any], waiting: list["Pending"] | None = None) -> "Pending":
        pending = internals.tensor_without_storage(cls, [], torch.float32, torch.device("cpu"))
        pending._compute, pending._waiting = compute, waiting or []
        pending._waiting.append(pending)
        return pending

    def fetch(self) -> Any:
        """All that waits is computed at once, so a copy is made before its source can be written."""
        while self._waiting:
            self._waiting[0]._value = self._waiting[0]._compute()
            del self._waiting[0]._compute, self._waiting[0]
        return self._value

    def _then(self, function: Callable[[Any], Any]) -> Any:
        return Pending(lambda: function(self._value), self._waiting) if self._waiting else function(self._value)

    @property
    def sample(self) -> Any:
        return self._then(lambda output: output.sample)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetch())

    def __len__(self) -> int:
        return len(self.fetch())

    def __repr__(self) -> str:  # type: ignore[override]
        return "Pending(an output under guidance_degree=2)"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _DEFERRED and isinstance(args[0], Pending) and not list(tensors_in((args[1:], kwargs))):
            return args[0]._then(lambda value: getattr(value, name)(*args[1:], **kwargs))
        args, kwargs = map_tensors(resolved, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnsupportedError(
            f"{function} was called from compiled or C++ code on an output that guidance_degree=2 has yet to fetch. "
            "Multiply it by 1 first, or drop guidance_degree."
        )


def resolved(x: Tensor) -> Any:
    return x.fetch() if isinstance(x, Pending) else x
