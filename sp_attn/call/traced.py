"""A call as a compiled graph holds it: in tensors, numbers and strings, never in references to live objects.

Everything is validated when the graph runs, so errors reach all ranks as they do without the compiler.
"""

from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_attn.call.admission import Settings
from sp_attn.call.options import Options
from sp_attn.call.request import Arguments
from sp_attn.comm.group import GroupLike, GroupRef, group_named
from sp_attn.errors import UnsupportedError
from sp_attn.layout import Layout, layout_from_recipe
from sp_attn.mask import Mask, mask_from_table
from sp_attn.support import tracing

_parsed = lru_cache(maxsize=256)(literal_eval)


class Description(NamedTuple):
    """All of a call but its tensors and `return_lse`. `SCHEMA` says the same to PyTorch."""

    recipe: str = ""  # the module's settings
    gradients: str = ""  # the inputs that need them; a graph itself runs without autograd
    layout: Tensor | None = None  # its recipe as a tensor, so that one graph serves all layouts
    kv_layout: Tensor | None = None
    cu_seqlens: Tensor | None = None
    boundaries: Sequence[int] | None = None  # a cu_seqlens that is no tensor
    timestep: Tensor | None = None
    tag_text: str = "None"  # with `...` for each integer, so that a step number is not compiled in
    tag_numbers: Sequence[int] | None = None
    tag_tensor: Tensor | None = None
    mask: Tensor | None = None  # its table


SCHEMA = (
    'str recipe="", str gradients="", Tensor? layout=None, Tensor? kv_layout=None, Tensor? cu_seqlens=None, '
    'SymInt[]? boundaries=None, Tensor? timestep=None, str tag_text="None", SymInt[]? tag_numbers=None, '
    "Tensor? tag_tensor=None, Tensor? mask=None"
)


def recipe_of(settings: Settings) -> str:
    return repr((settings.group.name, settings.options.recipe, settings.check, settings.timeout))


def describe(recipe: str, call: Arguments) -> Description:
    _check_types(call)
    documents, timestep, tag = call.cu_seqlens, call.timestep, call.tag
    if timestep is not None and not isinstance(timestep, Tensor):  # as a number, each value would be compiled anew
        timestep = torch.ones((), dtype=torch.float64, device="cpu") * timestep
    tag_text, tag_numbers = ("None", None) if tag is None or isinstance(tag, Tensor) else _split_tag(tag)
    return Description(
        recipe=recipe,
        gradients=call.gradients(),
        layout=None if call.layout is None else call.layout._recipe_tensor,
        kv_layout=None if call.kv_layout is None else call.kv_layout._recipe_tensor,
        cu_seqlens=documents if isinstance(documents, Tensor) else None,
        boundaries=None if documents is None or isinstance(documents, Tensor) else list(documents),
        timestep=timestep,
        tag_text=tag_text,
        tag_numbers=tag_numbers,
        tag_tensor=tag if isinstance(tag, Tensor) else None,
        mask=None if call.mask is None else call.mask._table,
    )


def restore(description: Description, call: Arguments) -> tuple[Settings, Arguments]:
    """The inverse of `describe`, given a call that has only the tensors."""
    tag = description.tag_tensor
    return settings_of(description.recipe), call._replace(
        layout=_layout(description.layout),
        kv_layout=_layout(description.kv_layout),
        cu_seqlens=description.boundaries if description.cu_seqlens is None else description.cu_seqlens,
        timestep=description.timestep,
        tag=_joined_tag(description.tag_text, description.tag_numbers or ()) if tag is None else tag,
        mask=None if description.mask is None else mask_from_table(description.mask),
        traced_gradients=description.gradients,
    )


def settings_of(recipe: str) -> Settings:
    return _rebuilt(recipe, group_named(_parsed(recipe)[0]))  # a name may pass to a new group


@lru_cache(maxsize=256)
def _rebuilt(recipe: str, group: GroupLike) -> Settings:
    _, options, check, timeout = _parsed(recipe)
    return Settings(GroupRef(group), Options.from_recipe(options), check, timeout)


def _layout(recipe: Tensor | None) -> Layout | None:
    return None if recipe is None else layout_from_recipe(tracing.tensor_as_text(recipe))


def _check_types(call: Arguments) -> None:
    """An operator cannot carry a value of the wrong type to where an eager call would refuse it."""
    for name, value, kinds in (
        ("q", call.q, (Tensor,)),
        ("k", call.k, (Tensor,)),
        ("v", call.v, (Tensor,)),
        ("layout", call.layout, (Layout,)),
        ("kv_layout", call.kv_layout, (Layout,)),
        ("mask", call.mask, (Mask,)),
        ("key_mask", call.key_mask, (Tensor,)),
        ("sinks", call.sinks, (Tensor,)),
        ("gate", call.gate, (Tensor,)),
        ("cu_seqlens", call.cu_seqlens, (Tensor, list, tuple, range)),
        ("timestep", call.timestep, (Tensor, float, int)),
    ):
        if not isinstance(value, kinds) and (value is not None or name in ("q", "k", "v")):
            raise TypeError(f"under torch.compile, {name} must be a {' or '.join([kind.__name__ for kind in kinds])}")


def _split_tag(tag: Any) -> tuple[str, list[int]]:
    parts = tag if isinstance(tag, (tuple, list)) else [tag]
    if not all(isinstance(part, (int, str)) for part in parts):
        raise UnsupportedError("under torch.compile, tag must be an int, a string, a tuple of those or a tensor")
    texts = [repr(part) if isinstance(part, str) else "..." for part in parts]
    numbers = [int(part) for part in parts if not isinstance(part, str)]
    return f"[{','.join(texts)}]" if isinstance(tag, (tuple, list)) else texts[0], numbers


def _joined_tag(text: str, numbers: Sequence[int]) -> Any:
    remaining, tag = iter(numbers), _parsed(text)
    parts = [next(remaining) if part is ... else part for part in (tag if isinstance(tag, list) else [tag])]
    return parts if isinstance(tag, list) else parts[0]
