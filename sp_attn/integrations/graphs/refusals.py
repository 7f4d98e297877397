"""What a CUDA graph cannot replay."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.comparison import described
from sp_attn.integrations.graphs import capture
from sp_attn.integrations.token_mixing import forward_hooks

# Their hooks only shape the work on the device, or collect a forward's outputs.
_REPLAYED_HOOKS = ("sp_attn.", "transformers.")
_WEIGHT_MOVERS = ("_hf_hook", "_diffusers_hook")  # where accelerate and diffusers keep their hooks
_PLAIN = int | float | str | torch.dtype | torch.device | None


def refuse(cause: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"cuda_graphs=True cannot replay {cause}. {remedy}, or drop cuda_graphs.")


def refuse_model(model: nn.Module) -> None:
    """The model's own hooks run outside the graph, and those of the modules in it would not run again."""
    for name, module in model.named_modules():
        if _moves_weights(module):
            refuse(
                f"{described(model, name)}, whose weights a hook moves or casts, as offloading does",
                "Keep the whole model on the GPU",
            )
        for hook in forward_hooks(module) if name else ():
            function = getattr(hook, "func", hook)
            if not str(getattr(function, "__module__", "")).startswith(_REPLAYED_HOOKS):
                what = getattr(function, "__qualname__", type(function).__name__)
                refuse(f"the hook {what} on {described(model, name)}, since a replay runs no Python", "Remove it")
    for name, weight in model.named_parameters():
        if not capture.can_capture(weight.device):
            refuse(f"a model whose {name} is on the {weight.device.type.upper()}", "Move it to a CUDA GPU")


def _moves_weights(module: nn.Module) -> bool:
    accelerate_hook, diffusers_registry = map(vars(module).get, _WEIGHT_MOVERS)
    return accelerate_hook is not None or bool(getattr(diffusers_registry, "hooks", None))


def refuse_call(inputs: dict[str, Any]) -> None:
    if torch.is_grad_enabled():
        refuse("a forward with gradients", "Call the model under torch.no_grad()")
    for name, value in inputs.items():
        _refuse_value(name, value)


def _refuse_value(name: str, value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_value(name, item)
    elif isinstance(value, Tensor):
        if not capture.can_capture(value.device):
            refuse(f"a forward whose {name} is on the {value.device.type.upper()}", "Move it to the model's GPU")
    elif not isinstance(value, _PLAIN):
        refuse(f"a forward whose {name} holds a {type(value).__name__}", "Pass tensors, numbers and strings")


def refuse_change(change: str | None) -> None:
    if change:
        refuse(f"a model that changes itself in each forward ({change})", "Keep that state outside the model")


@contextmanager
def naming_the_module(model: nn.Module) -> Iterator[None]:
    """Around a capture, whose code has just run without one."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        names = {id(module): name for name, module in model.named_modules()}
        owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        name = next((names[owner] for owner in reversed(owners) if owner in names), "")
        cause = str(error).partition("\n")[0]
        refuse(
            f"{described(model, name)}, which fails in a capture ({cause})",
            "Change it to copy nothing between the host and the GPU",
        )
