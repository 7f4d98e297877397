"""Finding a model's parts by its structure."""

import inspect
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.current import is_handled


def decoder_of(model: Any) -> Any:
    """The module that gets a shard: the innermost Transformers model that holds the token embeddings and the layers."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    candidates = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
        and any(inner is embeddings for inner in module.modules())
        and any(isinstance(inner, nn.ModuleList) for inner in module.modules())
    ]
    if not candidates or not {"input_ids", "attention_mask"} <= arguments_of(candidates[-1]).keys():
        raise UnsupportedError(
            f"{type(model).__name__} has no stack of layers that embeds input_ids and takes an attention_mask. Pass "
            "the language model inside it, or call SPAttention in layers of your own."
        )
    return candidates[-1]


def arguments_of(module: nn.Module) -> dict[str, inspect.Parameter]:
    """Those of its class's forward, by name."""
    return _arguments(type(module).forward)


def takes_any_keyword(module: nn.Module) -> bool:
    return any(argument.kind is argument.VAR_KEYWORD for argument in arguments_of(module).values())


@cache
def _arguments(forward: Any) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(forward).parameters.items())[1:])


def blocks_with_handled_layers(decoder: nn.Module) -> list[nn.Module]:
    stacks = [module for module in decoder.children() if isinstance(module, nn.ModuleList)]
    return [block for stack in stacks for block in stack if any(map(is_handled, block.modules()))]


def unhandled_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """By name. Of a module that we handle, the convolutions are left out, but not the adapters."""
    handled: tuple[str, ...] = ()
    for name, inner in module.named_modules(prefix=prefix):
        if is_handled(inner):
            handled += (f"{name}.",)
        if not (isinstance(inner, nn.Conv1d) and f"{name}.".startswith(handled)):
            yield name, inner


def modules_inside(module: nn.Module) -> Iterator[nn.Module]:
    return islice(module.modules(), 1, None)


def modules_outside(model: nn.Module, decoder: nn.Module) -> Iterator[nn.Module]:
    """The head, and what else the model has around its decoder. The decoder is among them, for its own hooks."""
    for child in model.children():
        yield child
        if child is not decoder:
            yield from modules_outside(child, decoder)
