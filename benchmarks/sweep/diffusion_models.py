"""A tiny random model of each of diffusers' transformer classes, with inputs.

Constructors and forwards share most of their parameters' names, so two tables by name serve all classes, and each
class lists only how it differs. An image has 7 x 7 tokens, a video 2 x 5 x 5, and the text 7: three ranks divide none.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from torch import Tensor, nn

from benchmarks.sweep.diffusion_cases import CASES, CONFIG, INPUTS


@cache
def transformer_classes() -> dict[str, type]:
    package = importlib.import_module("diffusers.models.transformers")
    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    found = {
        name: kind
        for module in modules
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, diffusers.ModelMixin) and kind.__module__ == module.__name__
    }
    return dict(sorted(found.items()))


def build(name: str) -> Any:
    """The same weights at every call. None is left at zero, where it would hide the layers before it."""
    kind = transformer_classes()[name]
    torch.manual_seed(0)
    model = kind(**_taken_by(kind.__init__, CONFIG) | CASES[name].config).float().eval()  # type: ignore[misc]
    for place, weight in model.named_parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=weight.shape[1:].numel() ** -0.5)
        else:
            nn.init.normal_(weight, mean=float(place.endswith("weight")), std=0.1)
    return model


def inputs(name: str) -> dict[str, Any]:
    """A batch of two, as guidance makes it: the latents twice, with different prompts."""
    case = CASES[name]
    given = _taken_by(transformer_classes()[name].forward, INPUTS) | case.inputs  # type: ignore[attr-defined]
    return {key: _copied(value) for key, value in given.items()}


@contextmanager
def in_fp32(name: str) -> Iterator[None]:
    """Kandinsky 5 and Sana WM round to bf16 inside, which would hide a fault of that size."""
    source = inspect.getmodule(transformer_classes()[name])
    with (
        patch.object(source, "torch", SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})),
        patch.object(Tensor, "bfloat16", Tensor.float),
    ):
        yield


def _taken_by(function: Any, table: dict[str, Any]) -> dict[str, Any]:
    return {name: table[name] for name in inspect.signature(function).parameters if name in table}


def _copied(value: Any) -> Any:
    """Some forwards change their arguments in place."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value
