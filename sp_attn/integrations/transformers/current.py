"""The forward that this thread is in. Models need not hand keyword arguments on to their layers, or to their loss."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from sp_attn.integrations.transformers.state import IMPLEMENTATION


class Trial:
    """Stands in for the step while `verify` or a probe runs the stock code on this rank alone."""

    is_probe = False

    def run_decoder(self, stock: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        return stock(**inputs)


class _Current(threading.local):
    def __init__(self) -> None:
        self.step: Any = None  # a Step or a Trial; before the decoder begins, the call of the model


_CURRENT = _Current()


def current() -> Any:
    """The `Step` or `Trial` in progress, or None."""
    return _CURRENT.step


def current_step() -> Any:
    """The `Step`, for a layer that needs one. None in a `Trial`, where the layer should run its stock code."""
    step = _CURRENT.step
    if not isinstance(step, Trial) and not hasattr(step, "layout"):
        raise RuntimeError(
            f"this model's config names the attention implementation {IMPLEMENTATION!r}, but the call did not come "
            "through a parallelized model. Call parallelize(model), or model.set_attn_implementation('eager') to run "
            "it alone."
        )
    return None if isinstance(step, Trial) else step


def is_probing() -> bool:
    """While the probe runs, what we handle must take each token alone, so that any other mixing shows."""
    return isinstance(_CURRENT.step, Trial) and _CURRENT.step.is_probe


@contextmanager
def running(step: Any) -> Iterator[None]:
    outer, _CURRENT.step = _CURRENT.step, step
    try:
        yield
    finally:
        _CURRENT.step = outer


def mark_handled(module: nn.Module) -> None:
    """Say that we take care of the token mixing in `module`, so that the convolutions in it are not refused."""
    module._sp_attn_handled = True  # type: ignore[assignment]


def is_handled(module: nn.Module) -> bool:
    return "_sp_attn_handled" in vars(module)


@contextmanager
def replayed_with(step: Any, decoder: nn.Module) -> Iterator[None]:
    """Let the layers that Transformers checkpoints in this forward find `step` again when they are recomputed."""

    def checkpoint(stock: Callable[..., Any], layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(running_in(step, layer), *args, **kwargs)

    name = "_gradient_checkpointing_func"  # there is no public way to reach it
    with ExitStack() as stack:
        for attributes in map(vars, decoder.modules()):
            if name in attributes:
                stack.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = partial(checkpoint, attributes[name])
        yield


def running_in(step: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with running(step):
            return function(*args, **kwargs)

    return run


def follow_step_argument(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A block's forward. PyTorch's own checkpoint wrappers recompute it with its arguments, the step among them."""
    with running(kwargs.get("sp_attn_step", _CURRENT.step)):
        return stock(*args, **kwargs)
