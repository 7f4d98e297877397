"""Whose code a model's modules run. Only the libraries' own is known to take each token alone."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from sp_attn.integrations.token_mixing import hook_tables

# Their layers, wrappers and hooks. PEFT's other tuners are not among them, since some look at the whole sequence.
_LIBRARIES = ("torch.", "diffusers.", "accelerate.", "peft.tuners.lora.", "bitsandbytes.", "optimum.", "sp_attn.")
_FEED_FORWARD_ENDINGS = ("FeedForward", "MLP", "SwiGLU", "GELU", "GEGLU", "LinearActivation")
_TOKEN_WISE = (nn.Linear, nn.GELU, nn.SiLU, nn.ReLU, nn.Dropout, nn.Identity, nn.ModuleList, nn.Sequential)


def foreign_modules(modules: dict[str, nn.Module]) -> list[str]:
    """The names of those whose forward, hooks or attention processor come from elsewhere."""
    return [name for name, module in modules.items() if _is_foreign(module)]


def may_mix_the_batch(processor: Any) -> bool:
    """Perturbed-attention guidance gives each part of the batch a role, and so do many processors from elsewhere."""
    return type(processor).__name__.startswith("PAG") or not _runs_library_code(processor.__call__)


def is_patched(module: nn.Module) -> bool:
    """Whether it is a library's module whose forward was replaced, as step caches do."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return _is_library(owner.__module__) and not _runs_library_code(module.forward)


def token_wise_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost feed-forwards and linear layers that hold nothing else."""
    if isinstance(module, nn.Linear) or _is_feed_forward(module):
        parts = list(module.modules())
        if all((isinstance(part, _TOKEN_WISE) or _is_feed_forward(part)) and not _is_foreign(part) for part in parts):
            yield module
            return
    for child in module.children():
        yield from token_wise_layers(child)


def _is_feed_forward(module: nn.Module) -> bool:
    return type(module).__name__.endswith(_FEED_FORWARD_ENDINGS)


def _is_foreign(module: nn.Module) -> bool:
    processor = vars(module).get("processor")
    hooks = (getattr(hook, "func", hook) for table in hook_tables(module) for hook in table.values())
    functions = (module.forward, *hooks, *(() if processor is None else (processor.__call__,)))
    return not all(map(_runs_library_code, functions))


def _runs_library_code(function: Any) -> bool:
    return _is_library(getattr(function, "__module__", None))


@cache
def _is_library(source: str | None) -> bool:
    return f"{source}.".startswith(_LIBRARIES)
