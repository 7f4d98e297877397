"""Putting our code into other libraries' objects, so that they can still be compiled, copied and saved."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Self

import torch

from sp_attn import UnsupportedError

# PyTorch quotes the reason in the error that fullgraph=True raises.
uncompiled: Callable[[Callable[..., Any]], Any] = partial(
    torch.compiler.disable,
    reason="sp_attn splits tokens and compares ranks outside compiled graphs. Drop fullgraph=True, or compile the "
    "blocks alone with model.compile_repeated_blocks()",
)


class Around:
    """Makes `owner.name(...)` call `around(the method as it was, ...)`. Unlike a closure, it is copied with `owner`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._was_replaced = owner, name, name in vars(owner)
        self._around: Callable[..., Any] | None = around
        update_wrapper(self, getattr(owner, name), ("__module__", "__name__"), ())
        setattr(owner, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """If another library has wrapped the method since, this stays in its chain and does nothing."""
        self._around = None
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._was_replaced:
                setattr(self._owner, self._name, self.__wrapped__)


class SaveGuard:
    """Says what to do, where pickle would only say that it cannot take a process group."""

    def __init__(self, holds_group: bool) -> None:
        self._holds_group = holds_group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple:
        if self._holds_group:
            raise UnsupportedError(
                "a model that was parallelized with a group, or with guidance_degree=2, holds a process group, which "
                "cannot be saved. Save model.state_dict(), or use save_pretrained."
            )
        return SaveGuard, (False,)
