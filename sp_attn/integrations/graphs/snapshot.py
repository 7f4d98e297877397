"""Noticing that a model is no longer the one that was captured.

A replay reads the weights' present values, but all else is fixed in it: their addresses, which modules run, and Python
values such as an adapter's scale.
"""

import math
from collections.abc import Collection
from itertools import chain, compress, count, repeat
from operator import is_not, ne
from typing import Any

from torch import Tensor, nn

_FOLLOWED_OBJECTS = ("processor", "config")  # attributes that are no modules, and hold settings of a forward


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._containers: list[Collection[Any]] = []  # live views, so that one pass in C reads them all again
        self._empty: list[Collection[Any]] = []  # most are, such as a module's tables of hooks
        self._names: list[str] = []  # of each value
        self._followed: set[int] = set()
        for name, module in model.named_modules():
            owner = name or type(model).__name__
            self._follow(owner, vars(module))
            for attribute in _FOLLOWED_OBJECTS:
                self._follow(f"{owner}.{attribute}", getattr(vars(module).get(attribute), "__dict__", None))
        self._lengths = list(map(len, self._containers))
        self._values = list(chain.from_iterable(self._containers))
        is_tensor = list(map(isinstance, self._values, repeat(Tensor)))
        self._tensors = list(compress(self._values, is_tensor))
        self._tensor_names = list(compress(self._names, is_tensor))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def first_change(self) -> str | None:
        """Its name, if there is one."""
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            return "an attribute, a layer or a hook that was added or removed"
        values = list(chain.from_iterable(self._containers))
        for index in compress(count(), map(is_not, values, self._values)):
            if not _are_equal(values[index], self._values[index]):
                return self._names[index]
        has_moved = map(ne, map(Tensor.data_ptr, self._tensors), self._addresses)
        return next(compress(self._tensor_names, has_moved), None)

    def _follow(self, name: str, container: Any) -> None:
        if not isinstance(container, dict | list | set) or id(container) in self._followed:
            return
        self._followed.add(id(container))
        if not container:
            self._empty.append(container)
            return
        items = list(container.items() if isinstance(container, dict) else enumerate(container))
        self._containers.append(container.values() if isinstance(container, dict) else container)
        self._names += [f"{name}.{key}" for key, _ in items]
        for key, value in items:
            self._follow(f"{name}.{key}", value)


def _are_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b) and not (isinstance(a, int | float) and isinstance(b, int | float)):
        return False
    if isinstance(a, int | float):  # PEFT multiplies its scales before a forward, and divides them after it
        return math.isclose(a, b, rel_tol=1e-14)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(x is y or _are_equal(x, y) for x, y in zip(a, b, strict=True))
    return isinstance(a, str) and a == b
