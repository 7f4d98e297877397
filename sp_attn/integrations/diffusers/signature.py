"""Between a forward's arguments as they are given, and all of them by name."""

from typing import Any

from torch import nn

from sp_attn.integrations.diffusers import internals


class Signature:
    def __init__(self, module: nn.Module) -> None:
        self._positional = internals.positional_names(module)

    def named(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        """In the order of the parameters."""
        given = {**dict(zip(self._positional, args, strict=False)), **kwargs}
        return {name: given[name] for name in (*self._positional, *kwargs) if name in given}

    def as_given(self, arguments: dict[str, Any], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        by_position = tuple(arguments[name] for name in self._positional[: len(args)])
        return (*by_position, *args[len(by_position) :]), {name: arguments[name] for name in kwargs}
