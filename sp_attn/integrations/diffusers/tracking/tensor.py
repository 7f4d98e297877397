"""`Split`: a tensor that looks whole to a model's code, but holds only this rank's tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sp_attn import UnsupportedError
from sp_attn.comm import tokens
from sp_attn.integrations.diffusers import internals
from sp_attn.integrations.diffusers.step import Ranks
from sp_attn.integrations.diffusers.wrapping import uncompiled
from sp_attn.integrations.nested import map_tensors, tensors_in
from sp_attn.plan.geometry.placement import Placement

# By a torch function's name: `rule(function, *args, **kwargs)` computes it from this rank's tokens. It returns
# NotImplemented if it cannot, and the function then runs on gathered tensors. So a missing rule only costs time.
RULES: dict[str, Callable[..., Any]] = {}

_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING_OPERATORS = frozenset(("__setitem__", *(f"__i{name}__" for name in _AUGMENTED)))

# How often each storage of split tokens was written in place. PyTorch keeps no such count in inference mode.
_WRITES: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


class Share(NamedTuple):
    """Which of a tensor's entries each rank holds. It says nothing of other dimensions."""

    dim: int
    placement: Placement
    ranks: Ranks

    def along(self, dim: int) -> "Share":
        return Share(dim, self.placement, self.ranks)

    def of(self, x: Tensor) -> Tensor:
        """This rank's tokens of `x`, as a plain tensor. `x` may be whole, or split in any way."""
        if isinstance(x, Split):
            dim, placement, _ = x.share
            if dim == self.dim % x.ndim and placement == self.placement:
                return x.local
            if dim == self.dim % x.ndim and not x.local.requires_grad:
                moved = tokens.move(x.local.movedim(dim, 0)[None], placement, self.placement, self.ranks.group)
                return moved[0].movedim(0, dim)
        x = whole(x)
        held = self.placement.held(self.ranks.group.rank)
        if len(held) != 1:
            return tokens.take(x, held, self.dim)
        start, stop = held[0]
        return x.narrow(self.dim, start, stop - start)


class Split(Tensor):
    """It has the whole tensor's shape and no storage. Autograd sees only the operations on `local`."""

    local: Tensor
    share: Share
    has_gaps = False  # on one device it would skip tokens in memory, though `local` may skip none
    _shape: torch.Size

    def __new__(cls, local: Tensor, share: Share) -> "Split":
        shape = list(local.shape)
        shape[share.dim] = share.placement.length
        split = internals.tensor_without_storage(cls, shape, local.dtype, local.device)
        split.local, split.share, split._shape = local, share.along(share.dim % local.ndim), torch.Size(shape)
        return split

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._shape)

    def dim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def numel(self) -> int:
        return self._shape.numel()

    def __len__(self) -> int:
        return self._shape[0]

    def to_local(self) -> Tensor:
        """Named as for a DTensor, which is how `verify` reads it."""
        return self.local

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Split(shape={list(self._shape)}, dim={self.share.dim}, local={self.local!r})"

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(name_of(function))
        result = NotImplemented if rule is None or "out" in kwargs else rule(function, *args, **kwargs)
        if result is NotImplemented:
            result = _on_whole_tensors(function, args, kwargs)
        for x in _written_by(function, args, kwargs):
            if isinstance(x, Split):
                _count_write(x)
        if args and isinstance(args[0], Split) and args[0].has_gaps:
            _pass_gaps_to_views(args[0], result)
        if not torch.is_grad_enabled() and isinstance(result, Tensor) and result is not next(iter(args), None):
            _refuse_hidden_gradients(args, kwargs)
        return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnsupportedError(
            f"{function} was called from compiled or C++ code on tokens that are split over the ranks. Call it through "
            "PyTorch's Python functions, or run the model on one device."
        )


class GatheredView(Tensor):
    """It would be a view on one device, but is a view of a gathered copy. So neither sees a write to the other."""

    plain: Tensor
    origin: "_Origin"

    def unchanged(self) -> Tensor:
        if _WRITES.get(self.origin.storage, 0) != self.origin.writes:
            raise UnsupportedError(
                "a view across tokens that are split over the ranks is used after its base was written in place. "
                "Compute a new tensor instead of writing, or clone the view first."
            )
        return self.plain

    def to_local(self) -> Tensor:
        return self.plain

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, GatheredView) for x in _written_by(function, args, kwargs)):
            raise UnsupportedError(
                f"{name_of(function)} writes in place to a view across tokens that are split over the ranks. Compute "
                "a new tensor instead, or clone the view first."
            )
        views = [(x.plain, x.origin) for x in tensors_in((args, kwargs)) if isinstance(x, GatheredView)]
        args, kwargs = map_tensors(lambda x: x.unchanged() if isinstance(x, GatheredView) else x, (args, kwargs))
        return _marking_views_of(views, function(*args, **kwargs))


class _Origin(NamedTuple):
    """The tokens that a copy was gathered from, and how often they had been written by then."""

    storage: torch.UntypedStorage
    writes: int


@uncompiled
def _origin_of(x: Split) -> _Origin:
    storage = x.local.untyped_storage()
    return _Origin(storage, _WRITES.get(storage, 0))


@uncompiled
def _count_write(x: Split) -> None:
    storage, writes = _origin_of(x)
    _WRITES[storage] = writes + 1


@uncompiled
def _pass_gaps_to_views(x: Split, result: Any) -> None:
    for part in tensors_in(result):
        if isinstance(part, Split) and part.local.untyped_storage() is x.local.untyped_storage():
            part.has_gaps = True


def whole(x: Tensor) -> Tensor:
    """A plain tensor with all tokens. Collective if `x` is split."""
    if isinstance(x, Split):
        return tokens.gather(x.local, x.share.placement, x.share.ranks.group, x.share.dim)
    return x.unchanged() if isinstance(x, GatheredView) else x


def first_split(*values: Any) -> Split:
    return next(x for x in tensors_in(values) if isinstance(x, Split))


def name_of(function: Any) -> str:
    """A property, such as `dtype`, arrives as its getter."""
    name = function.__name__
    return function.__self__.__name__ if name == "__get__" else name


def writes_in_place(function: Any, kwargs: dict[str, Any]) -> bool:
    name = function.__name__
    return name in _WRITING_OPERATORS or (name[-1] == "_" and name[0] != "_") or bool(kwargs.get("inplace"))


def _written_by(function: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    return list(tensors_in((args[:1] if writes_in_place(function, kwargs) else (), kwargs.get("out"))))


def _on_whole_tensors(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    splits = {id(x): x for x in tensors_in((args, kwargs)) if isinstance(x, Split)}
    if not splits:
        raise UnsupportedError(f"{name_of(function)} was given split tokens in a container that sp_attn cannot open")
    gathered = {key: whole(x) for key, x in splits.items()}
    whole_args, whole_kwargs = map_tensors(lambda x: gathered.get(id(x), x), (args, kwargs))
    result = function(*whole_args, **whole_kwargs)
    for x in _written_by(function, args, kwargs):
        if isinstance(x, Split):
            x.local.copy_(x.share.of(gathered[id(x)]))
            result = x if result is gathered[id(x)] else result
    return _marking_views_of([(gathered[key], _origin_of(x)) for key, x in splits.items()], result)


def _marking_views_of(gathered: list[tuple[Tensor, _Origin]], result: Any) -> Any:
    origins = {x.untyped_storage().data_ptr(): origin for x, origin in gathered if x.numel()}

    def marked(x: Tensor) -> Tensor:
        if type(x) is not Tensor or x.untyped_storage().data_ptr() not in origins:
            return x
        view = x.as_subclass(GatheredView)
        view.plain, view.origin = x, origins[x.untyped_storage().data_ptr()]
        return view

    return map_tensors(marked, result)


def _refuse_hidden_gradients(*values: Any) -> None:
    """A custom function's backward would hang on the `Split`, which is in no graph, and so never run."""
    if first_split(*values).share.ranks.needs_gradients and internals.is_inside_autograd_function():
        raise UnsupportedError(
            "a custom autograd.Function, or checkpointing with use_reentrant=True, cannot take gradients through this "
            "model's split tokens. Use plain PyTorch operations, and use_reentrant=False."
        )
