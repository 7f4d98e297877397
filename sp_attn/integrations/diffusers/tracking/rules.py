"""The torch functions that need no other rank's tokens, and where the tokens lie in their results.

A rule decides by whole shapes alone, so all ranks decide alike.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sp_attn import UnsupportedError
from sp_attn.integrations.diffusers.step import Ranks
from sp_attn.integrations.diffusers.tracking.tensor import (
    RULES,
    Share,
    Split,
    first_split,
    whole,
    writes_in_place,
)
from sp_attn.integrations.nested import map_tensors, tensors_in
from sp_attn.plan.geometry import placement as placements
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import RowIndex, intersect
from sp_attn.support.dtypes import accumulation_dtype

Rule = Callable[..., Any]


def rule(names: str, in_place_too: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names.split():
            RULES.update(dict.fromkeys((name, f"{name}_") if in_place_too else (name,), function))
        return function

    return register


@rule("dtype device layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested is_sparse get_device")
@rule("is_floating_point is_complex element_size is_contiguous stride register_hook")
@rule("new_zeros new_ones new_empty new_full new_tensor")
def _same_for_any_share(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return function(x.local, *args, **kwargs) if isinstance(x, Split) else NotImplemented


@rule("as_strided as_strided_ squeeze_ unsqueeze_ transpose_ swapaxes_ swapdims_ t_ resize_ resize_as_ set_ __set__")
def _refused(function: Any, *args: Any, **kwargs: Any) -> Any:
    """On a gathered copy these would be wrong too: they address memory, or change the tensor and not its values."""
    what = f"setting .{function.__self__.__name__}" if function.__name__ == "__set__" else function.__name__
    raise UnsupportedError(
        f"{what} cannot be used on tokens that are split over the ranks. Make a new tensor instead, with a function "
        "such as reshape, transpose or detach."
    )


@rule("contiguous")
def _contiguous(function: Any, x: Split, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    """It copies where one device would, since the result may be written in place."""
    if x.has_gaps:
        return Split(x.local.clone(memory_format=memory_format), x.share)
    return _converted(function, x, memory_format=memory_format)


@rule("to type type_as float double half bfloat16 bool long int clone detach data real imag")
@rule("zeros_like ones_like empty_like full_like view_as_real")
def _converted(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Any other tensor only lends its dtype and device."""
    args, kwargs = map_tensors(lambda other: other.local if isinstance(other, Split) else other, (args, kwargs))
    if not isinstance(x, Split):
        return function(x, *args, **kwargs)
    result = function(x.local, *args, **kwargs)
    if result is x.local:
        return x
    return Split(result, x.share) if isinstance(result, Tensor) else result


@rule("add sub mul div pow neg abs square sqrt rsqrt reciprocal exp log sin cos tanh sigmoid", in_place_too=True)
@rule("addcmul lerp clamp clip clamp_min clamp_max nan_to_num masked_fill copy fill zero", in_place_too=True)
@rule("relu leaky_relu gelu silu mish softplus dropout maximum minimum where complex isnan isinf")
@rule("eq ne lt le gt ge __eq__ __and__ __or__ __invert__ __rsub__ __rdiv__ __rpow__ __ipow__ __idiv__")
def _elementwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    in_place = writes_in_place(function, kwargs)
    if (in_place and not isinstance(args[0], Split)) or (function.__name__ == "where" and len(args) == 1):
        return NotImplemented
    lead = first_split(args, kwargs)
    share = lead.share.along(lead.share.dim - lead.ndim)  # broadcasting counts dimensions from the last

    def length(x: Tensor) -> int:
        return x.shape[share.dim] if x.ndim >= -share.dim else 1

    if any(length(x) not in (1, share.placement.length) for x in tensors_in((args, kwargs))):
        return NotImplemented
    local_args, local_kwargs = map_tensors(lambda x: whole(x) if length(x) == 1 else share.of(x), (args, kwargs))
    result = function(*local_args, **local_kwargs)
    return args[0] if in_place else Split(result, share)


@rule("linear matmul layer_norm rms_norm view_as_complex")
def _on_last_dimensions(function: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if not isinstance(x, Split) or any(isinstance(other, Split) for other in tensors_in((args, kwargs))):
        return NotImplemented
    used = len(args[0] if args else kwargs["normalized_shape"]) if name.endswith("_norm") else 1
    if x.share.dim >= x.ndim - used or (name in ("linear", "matmul") and not (args and args[0].ndim == 2)):
        return NotImplemented
    return Split(function(x.local, *args, **kwargs), x.share)


# For each function: where `dim` stands among the arguments after the tensor, and its default (None: all).
_DIM_ARGUMENT: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "softmax", "cumsum"), (0, None)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "repeat_interleave"), (1, None)),
    **dict.fromkeys(("chunk", "split", "split_with_sizes", "tensor_split"), (1, 0)),
    **{"unbind": (0, 0), "normalize": (1, 1), "glu": (0, -1)},
}


@rule(" ".join(_DIM_ARGUMENT))
def _along_dimensions(function: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if not isinstance(x, Split) or list(tensors_in((args, kwargs))):
        return NotImplemented
    position, default = _DIM_ARGUMENT[name]
    given = args[position] if len(args) > position else kwargs.get("dim", default)
    if given is None or given in ((), []) or "axis" in kwargs:
        is_total = name in ("sum", "mean") and not args and not kwargs and x.is_floating_point()
        return _total(x, x.numel() if name == "mean" else 1) if is_total else NotImplemented
    dims = [dim % x.ndim for dim in ([given] if isinstance(given, int) else given)]
    if x.share.dim in dims:
        cuts = name in ("chunk", "split", "split_with_sizes", "tensor_split")
        return _pieces(x, function(_blank(x), *args, **kwargs)) if cuts else NotImplemented
    dim_if_removed = x.share.dim - sum(dim < x.share.dim for dim in dims)

    def split(part: Tensor) -> Split:
        return Split(part, x.share if part.ndim == x.ndim else x.share.along(dim_if_removed))

    return map_tensors(split, function(x.local, *args, **kwargs))


def _total(x: Split, divisor: int) -> Tensor:
    """Step caches decide by such means. Every rank adds the same terms in the same order, so gets the same bits."""
    ranks = x.share.ranks
    own = x.local.sum(dtype=accumulation_dtype(x.dtype))
    terms = whole(Split(own[None], Share(0, evenly(ranks.group.size, ranks.group.size), ranks)))
    return (terms.sum() / divisor).to(x.dtype)


def _pieces(x: Split, blanks: Sequence[Tensor]) -> tuple[Tensor, ...]:
    start, pieces = 0, []
    for blank in blanks:
        stop = start + blank.shape[x.share.dim]
        pieces.append(x[(slice(None),) * x.share.dim + (slice(start, stop),)])
        start = stop
    return tuple(pieces)


@rule("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshaped(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Split) or any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return NotImplemented
    if args and args[0] is x:  # how autograd passes on a custom function's input
        return x
    shape = function(_blank(x), *map_tensors(_blank, args), **kwargs).shape
    before = math.prod(x.shape[: x.share.dim])
    for dim, size in enumerate(shape):
        if size == x.share.placement.length and math.prod(shape[:dim]) == before:
            return Split(x.local.reshape(_local_shape(x, shape, dim)), x.share.along(dim))
    return NotImplemented


@rule("expand expand_as broadcast_to repeat")
def _widened(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Split):
        return x.expand(args[0].shape) if function.__name__ == "expand_as" else NotImplemented
    shape = function(_blank(x), *map_tensors(_blank, args), **kwargs).shape
    dim = x.share.dim + len(shape) - x.ndim
    if shape[dim] != x.share.placement.length:
        return NotImplemented
    if function.__name__ == "repeat":
        return Split(function(x.local, *args, **kwargs), x.share.along(dim))
    return Split(x.local.expand(_local_shape(x, shape, dim)), x.share.along(dim))


@rule("permute transpose swapaxes movedim mT")
def _reordered(function: Any, x: Split, *args: Any, **kwargs: Any) -> Any:
    marker = torch.empty([2 if dim == x.share.dim else 1 for dim in range(x.ndim)], device="meta")
    dim = function(marker, *args, **kwargs).shape.index(2)
    return Split(function(x.local, *args, **kwargs), x.share.along(dim))


@rule("__getitem__")
def _indexed(function: Any, x: Any, index: Any) -> Any:
    entries = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(x, Split) or not all(type(e) in (int, slice) or e is None or e is ... for e in entries):
        return NotImplemented
    rest = entries.index(...) if ... in entries else len(entries)
    entries[rest : rest + 1] = [slice(None)] * (x.ndim - sum(e is not None and e is not ... for e in entries))
    place = [place for place, entry in enumerate(entries) if entry is not None][x.share.dim]
    if not isinstance(entries[place], slice):
        return NotImplemented
    start, stop, step = entries[place].indices(x.share.placement.length)
    if step != 1 or stop - start < 2:  # one token could not be told from a dimension that broadcasts
        return NotImplemented
    placement, rows = _run_of(x.share.placement, start, stop, x.share.ranks.group.rank)
    entries[place] = rows
    dim = sum(not isinstance(entry, int) for entry in entries[:place])
    part = Split(x.local[tuple(entries)], Share(dim, placement, x.share.ranks))
    part.has_gaps = placement.length < x.share.placement.length and math.prod(part.shape[:dim]) > 1
    return part


@rule("__setitem__")
def _assigned(function: Any, x: Any, index: Any, value: Any) -> Any:
    target = _indexed(function, x, index)
    if target is NotImplemented or (isinstance(value, Tensor) and value.ndim > target.ndim):
        return NotImplemented
    if isinstance(value, Tensor):
        target.copy_(value)
    else:
        target.fill_(value)
    return None


@rule("cat concat concatenate stack")
def _joined(function: Any, tensors: Sequence[Tensor], dim: int = 0, **kwargs: Any) -> Any:
    lead = first_split(tensors)
    share, stacks = lead.share, function.__name__ == "stack"
    dim = kwargs.pop("axis", dim) % (lead.ndim + stacks)
    if kwargs or any(x.ndim != lead.ndim for x in tensors):
        return NotImplemented
    if stacks or dim != share.dim:
        if any(x.shape[share.dim] != share.placement.length for x in tensors):
            return NotImplemented
        joined = function([share.of(x) for x in tensors], dim)
        return Split(joined, share.along(share.dim + (stacks and dim <= share.dim)))
    # A part that was whole, such as the text, is split from here on.
    shares = [
        x.share if isinstance(x, Split) and x.share.dim == dim else even_share(x, dim, share.ranks) for x in tensors
    ]
    joined = function([part.of(x) for part, x in zip(shares, tensors, strict=True)], dim)
    return Split(joined, Share(dim, _in_a_row(tuple(part.placement for part in shares)), share.ranks))


@rule("pad")
def _padded(function: Any, x: Split, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "constant" or min(pad, default=0) < 0:
        return NotImplemented
    widths = [*pad, *[0] * (2 * x.ndim - len(pad))]  # a pair for each dimension, from the last
    place = 2 * (x.ndim - 1 - x.share.dim)
    ends, widths[place : place + 2] = widths[place : place + 2], (0, 0)
    x = Split(function(x.local, widths, mode, value), x.share)
    shapes = [(*x.shape[: x.share.dim], length, *x.shape[x.share.dim + 1 :]) for length in ends]
    before, after = (x.local.new_full(shape, value or 0) for shape in shapes)
    return torch.cat([before, x, after], x.share.dim) if any(ends) else x


def even_share(x: Tensor, dim: int, ranks: Ranks) -> Share:
    return Share(dim, evenly(x.shape[dim], ranks.group.size), ranks)


evenly = lru_cache(maxsize=256)(placements.contiguous)


@lru_cache(maxsize=256)
def _in_a_row(parts: tuple[Placement, ...]) -> Placement:
    return placements.concat(parts)


@lru_cache(maxsize=256)
def _run_of(placement: Placement, start: int, stop: int, rank: int) -> tuple[Placement, slice]:
    """Who holds the tokens from `start` to `stop`, and where they lie among this rank's."""
    kept = [intersect(ranges, ((start, stop),)) for ranges in placement.owned]
    shifted = placements.placed([(low - start, high - start) for low, high in ranges] for ranges in kept)
    return shifted, slice(*RowIndex(placement.held(rank)).rows_within((start, stop)))


def _blank(x: Tensor) -> Tensor:
    """PyTorch works out a result's whole shape from this, and raises as it would on one device."""
    return torch.empty(x.shape, device="meta") if x.ndim else x  # a scalar is a size


def _local_shape(x: Split, shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], x.local.shape[x.share.dim], *shape[dim + 1 :])
