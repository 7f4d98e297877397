"""Applying a context-parallel plan: hooks that split a module's tensors, or make its outputs whole."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sp_attn import UnsupportedError
from sp_attn.integrations.diffusers import internals
from sp_attn.integrations.diffusers.families import Cut, Family, Join, Way
from sp_attn.integrations.diffusers.step import CurrentStep
from sp_attn.integrations.diffusers.wrapping import uncompiled


class Boundary:
    """A module at which tensors are split or joined."""

    def __init__(self, path: str, module: nn.Module, current: CurrentStep) -> None:
        self.cuts: list[Cut] = []
        self.joins: list[Join] = []
        self._path, self._current = path, current
        self._positional = internals.positional_names(module)
        self._module: nn.Module | None = None
        self._handles: list[RemovableHandle] = []

    def attach(self, model: nn.Module) -> None:
        """Called before each forward too: a LoRA layer that wraps the module must lie inside the boundary."""
        module = model.get_submodule(self._path)
        if module is not self._module:
            self.detach()
            self._module = module
            self._handles = [
                module.register_forward_pre_hook(self._before, with_kwargs=True),
                module.register_forward_hook(self._after),
            ]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    @uncompiled
    def _before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if self._current.running().way is not Way.PLANNED:
            return args, kwargs
        by_position, by_name = list(args), dict(kwargs)
        for cut in self.cuts:
            if cut.name in by_name:
                by_name[str(cut.name)] = self._cut(by_name[str(cut.name)], cut)
            elif cut.name in self._positional[: len(args)]:
                index = self._positional.index(cut.name)
                by_position[index] = self._cut(by_position[index], cut)
        return tuple(by_position), by_name

    @uncompiled
    def _after(self, module: nn.Module, args: tuple, output: Any) -> Any:
        if self._current.running().way is not Way.PLANNED:
            return output
        for cut in self.cuts:
            if isinstance(cut.name, int):
                output = _replaced(output, cut.name, self._cut(_item(output, cut.name), cut))
        for join in self.joins:
            whole = self._current.get().streams.join(_item(output, join.position), join.dim)
            self._current.resume_in_backward(whole)  # the model's output may be a view, whose hooks can be lost
            output = _replaced(output, join.position, whole)
        return output

    def _cut(self, value: Any, cut: Cut) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self._cut(x, cut) if cut.element in (None, i) else x for i, x in enumerate(value))
        return self._current.get().streams.cut(value, cut) if isinstance(value, Tensor) else value


def boundaries(model: nn.Module, family: Family, current: CurrentStep) -> list[Boundary]:
    planned, joins = internals.read_plan(model)
    replaced = {(cut.path, cut.name) for cut in family.cuts} | {("", name) for name in family.uncut}
    cuts = [*(cut for cut in planned if (cut.path, cut.name) not in replaced), *family.cuts]
    found: dict[str, Boundary] = {}
    entries: list[Cut | Join] = [*cuts, *joins]
    for entry in entries:
        matches = list(_matching(model, entry.path.split(".") if entry.path else []))
        if not matches and family.order is None:  # a known plan may list more blocks than a small model has
            raise UnsupportedError(f"{type(model).__name__}'s plan names {entry.path!r}, but it has no such module")
        for path, module in matches:
            boundary = found.setdefault(path, Boundary(path, module, current))
            if isinstance(entry, Cut):
                boundary.cuts.append(entry)
            else:
                boundary.joins.append(entry)
    return list(found.values())


def _matching(module: nn.Module, parts: list[str], path: tuple[str, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    if not parts:
        yield ".".join(path), module
        return
    for name, child in internals.unwrapped(module).named_children():
        if parts[0] in ("*", name):
            yield from _matching(child, parts[1:], (*path, name))


def _item(output: Any, index: int) -> Any:
    return output if isinstance(output, Tensor) else output[index]


def _replaced(output: Any, index: int, value: Any) -> Any:
    if isinstance(output, Tensor):
        return value
    if isinstance(output, dict):  # diffusers' output classes
        output[list(output)[index]] = value
        return output
    return (*output[:index], value, *output[index + 1 :])
