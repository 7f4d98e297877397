"""`map_heads`: any operation that treats heads separately, on a sharded sequence."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sp_attn.call.claims import backward_claim
from sp_attn.comm import agreement
from sp_attn.comm.agreement import Claim
from sp_attn.comm.group import Group, GroupLike, GroupRef
from sp_attn.comm.heads import even_shares, to_heads, to_tokens
from sp_attn.comm.tie import tie
from sp_attn.errors import RankMismatchError, UnsupportedError
from sp_attn.layout import Layout, placement_in
from sp_attn.plan.geometry.placement import Placement

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

_AFTER_THE_FUNCTION = Claim({"call": "map_heads, after its function"})
_SHARED_NUMBERS = struct.Struct("<4q")  # all that one meeting of the ranks can pass on


class _Form(NamedTuple):
    """What a tensor of the result has alike on all ranks."""

    heads_per_group: int
    later_dimensions: list[int]
    dtype: str
    requires_grad: bool


def map_heads(
    function: Callable[..., Result], tensors: Sequence[Tensor], layout: Layout, group: GroupLike = None
) -> Result:
    """Call `function(*tensors)` on the whole sequence for this rank's heads, and return this rank's tokens of all.

    The tensors and the result, which is a tensor or a tuple of them, are [batch, tokens, heads, ...]. With unequal
    head counts, heads are dealt in whole groups. A rank that gets none does not call `function`. Differentiable.
    """
    if torch.compiler.is_compiling():  # as a decorator, `disable` would load the compiler at import
        return torch.compiler.disable(map_heads)(function, tensors, layout, group)
    ranks = GroupRef(group).resolve()
    with agreement.one_at_a_time(ranks):
        with _errors_reach_all(ranks):
            placement = _checked_placement(function, tensors, layout, ranks)
        _agree(ranks, _claim(tensors, placement))
        head_groups = math.gcd(*(x.shape[2] for x in tensors))
        shares = even_shares(head_groups, ranks)
        wholes = [to_heads(x, placement, [s * x.shape[2] // head_groups for s in shares], ranks) for x in tensors]

        is_tuple, results, forms = _call(function, wholes, shares, ranks)
        shards = [
            to_tokens(tie(x, *wholes) if x.requires_grad else x, placement, [s * heads for s in shares], ranks)
            for x, (heads, *_) in zip(results, forms, strict=True)
        ]
        returned: Any = _CheckedBackward.apply(ranks, *shards) if ranks.size > 1 else tuple(shards)
    return returned if is_tuple else returned[0]


def _checked_placement(function: Any, tensors: Any, layout: Layout, group: Group) -> Placement:
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function)}")
    if not isinstance(tensors, list | tuple) or not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError("tensors must be a list or tuple of one or more tensors, such as (q, k, v)")
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, such as Layout.contiguous(seq_len); got {type(layout)}")
    placement = placement_in(layout, group, "layout")
    length, first = placement.local_lengths[group.rank], tensors[0]
    for index, x in enumerate(tensors):
        if x.ndim < 3 or x.shape[:2] != (len(first), length) or not x.shape[2]:
            raise ValueError(
                f"tensors[{index}] must be [batch, tokens, heads, ...], with one batch size for all, the {length} "
                f"tokens that this rank holds in the layout, and at least one head; got shape {list(x.shape)}"
            )
        if x.device != first.device:
            raise ValueError(f"tensors[{index}] is on {x.device} and tensors[0] on {first.device}; use one device")
    return placement


def _claim(tensors: Sequence[Tensor], placement: Placement) -> Claim:
    fields = {"call": "map_heads", "layout": placement.summary, "device": tensors[0].device.type}
    for index, x in enumerate(tensors):
        fields[f"shape of tensors[{index}]"] = f"[{len(x)}, tokens, {', '.join(map(str, x.shape[2:]))}]"
        fields[f"dtype of tensors[{index}]"] = str(x.dtype)
        fields[f"requires_grad of tensors[{index}]"] = str(x.requires_grad and torch.is_grad_enabled())
    return Claim(fields)


def _call(
    function: Callable[..., Any], wholes: list[Tensor], shares: list[int], group: Group
) -> tuple[bool, list[Tensor], list[_Form]]:
    """Returns whether the result is a tuple, its tensors, and their forms. Without heads, the tensors are empty."""
    share, like = shares[group.rank], wholes[0]
    results, description = [], ""
    if share:
        with _errors_reach_all(group):
            result = function(*wholes)
            results = list(result) if isinstance(result, tuple) and result else [result]
            description = json.dumps([isinstance(result, tuple), [_form_of(x, like, share) for x in results]])
    if 0 in shares:
        of_first_rank = _text_of_first_rank(description, group)
        description = description or of_first_rank
    is_tuple, listed = json.loads(description)
    forms = [_Form(*form) for form in listed]
    _agree(group, _AFTER_THE_FUNCTION.extended({"result": f"{'a tuple' if is_tuple else 'a tensor'}: {forms}"}))
    return is_tuple, results or [_without_heads(form, like) for form in forms], forms


def _form_of(result: Any, like: Tensor, share: int) -> _Form:
    if not isinstance(result, Tensor):
        raise TypeError(f"function must return a tensor or a tuple of tensors; got {type(result)}")
    if result.ndim < 3 or result.shape[:2] != like.shape[:2] or result.shape[2] % share:
        raise ValueError(
            f"function must return [batch, tokens, heads, ...] = [{len(like)}, {like.shape[1]}, a multiple of this "
            f"rank's {share} head group(s), ...]; got shape {list(result.shape)}"
        )
    if result.device != like.device:
        raise ValueError(f"function must return its result on the tensors' device, {like.device}; got {result.device}")
    dtype = str(result.dtype).removeprefix("torch.")
    needs_gradient = result.requires_grad and torch.is_grad_enabled()
    return _Form(result.shape[2] // share, list(result.shape[3:]), dtype, needs_gradient)


def _without_heads(form: _Form, like: Tensor) -> Tensor:
    shape = (*like.shape[:2], 0, *form.later_dimensions)
    return like.new_empty(shape, dtype=getattr(torch, form.dtype), requires_grad=form.requires_grad)


def _text_of_first_rank(text: str, group: Group) -> str:
    """Passed on the host, a few bytes a meeting, until some are left blank."""
    own, received = text.encode(), b""
    while not received.endswith(b"\0"):
        part = own[len(received) :][: _SHARED_NUMBERS.size].ljust(_SHARED_NUMBERS.size, b"\0")
        numbers_by_rank = agreement.agree(group, _AFTER_THE_FUNCTION, _SHARED_NUMBERS.unpack(part), None)
        received += _SHARED_NUMBERS.pack(*numbers_by_rank[0])
    return received.rstrip(b"\0").decode()


def _agree(group: Group, claim: Claim) -> None:
    if group.size > 1:
        agreement.agree(group, claim, None, None)


@contextmanager
def _errors_reach_all(group: Group) -> Iterator[None]:
    """The other ranks hear of an error at their next meeting."""
    try:
        yield
    except Exception as error:
        if group.size > 1 and not isinstance(error, RankMismatchError):  # which all ranks have already
            agreement.report_failure(group, error, None)
        raise


class _CheckedBackward(torch.autograd.Function):
    """The ranks agree on which call a backward belongs to, and then send gradients for all of its results."""

    @staticmethod
    def forward(ctx: Any, group: Group, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.number = agreement.last_call(group)
        ctx.save_for_backward(shards[0].new_empty(0))  # so that checkpointing repeats the whole call on every rank
        outputs = tuple(shard.detach() for shard in shards)
        ctx.mark_non_differentiable(*(y for x, y in zip(shards, outputs, strict=True) if not x.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with _errors_reach_all(ctx.group):
            _ = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise UnsupportedError("map_heads has no second derivative across ranks; drop create_graph=True")
        agreement.agree(ctx.group, backward_claim(ctx.number), None, None)
        return None, *gradients
