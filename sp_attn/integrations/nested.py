"""A model's arguments and outputs, whose tensors may lie inside lists, tuples and dicts."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def device_of(value: Any) -> torch.device:
    return next((x.device for x in tensors_in(value)), torch.device("cpu"))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """The same containers, as new objects, with `function` of each tensor in its place."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        is_named_tuple = hasattr(value, "_make")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return value
