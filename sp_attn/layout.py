"""`Layout`: which tokens each rank holds."""

from ast import literal_eval
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sp_attn.comm import tokens
from sp_attn.comm.group import Group, GroupLike, GroupRef, group_named
from sp_attn.mask import Mask
from sp_attn.plan.geometry import balance, placement
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges
from sp_attn.support.checks import document_boundaries, integer, integers
from sp_attn.support.limits import Limit
from sp_attn.support.tracing import constant_while_tracing, text_as_tensor


@dataclass(frozen=True, repr=False)
class Layout:
    """An immutable assignment of a sequence's tokens to the ranks of a group. Build one with a class method.

    A rank's tokens are always in increasing global order.
    """

    seq_len: int
    _kind: str
    _argument: Any = field(hash=False)
    _group: GroupRef
    _recipe: str = field(init=False, compare=False)  # all of the above
    # The recipe as an input of a compiled graph, so that one graph serves all layouts.
    _recipe_tensor: Tensor = field(init=False, compare=False)

    def __post_init__(self) -> None:
        Limit.TOKENS.check(self.seq_len)
        if (size := self._group.known_size()) is not None:
            _place(self._kind, self._argument, size)
        recipe = repr((self.seq_len, self._kind, self._argument, self._group.name))
        vars(self).update(_recipe=recipe, _recipe_tensor=text_as_tensor(recipe))

    @classmethod
    def contiguous(cls, seq_len: int, group: GroupLike = None) -> "Layout":
        """One run per rank, cut as `torch.tensor_split` cuts."""
        return cls._of_length("contiguous", seq_len, group)

    @classmethod
    def zigzag(cls, seq_len: int, group: GroupLike = None) -> "Layout":
        """Chunks r and 2N-1-r of 2N, which gives every rank the same causal work."""
        return cls._of_length("zigzag", seq_len, group)

    @classmethod
    def replicated(cls, seq_len: int, group: GroupLike = None) -> "Layout":
        """Every token on every rank, counted once."""
        return cls._of_length("replicated", seq_len, group)

    @classmethod
    def from_lengths(cls, lengths: Iterable[int] | Tensor, group: GroupLike = None) -> "Layout":
        """One run per rank, of the given lengths."""
        checked = tuple(integer("each of lengths", length, 0) for length in integers("lengths", lengths))
        return cls(sum(checked), "from_lengths", checked, GroupRef(group))

    @classmethod
    def from_ranges(cls, ranges_per_rank: Iterable[Iterable[Sequence[int]]], group: GroupLike = None) -> "Layout":
        """For each rank, increasing half-open (start, stop) ranges. Together they cover each token once."""
        checked = _checked_ranges(ranges_per_rank)
        seq_len = max((stop for ranges in checked for _, stop in ranges), default=0)
        return cls(seq_len, "from_ranges", checked, GroupRef(group))

    @classmethod
    def balanced(cls, cu_seqlens: Iterable[int] | Tensor | Mask, group: GroupLike = None) -> "Layout":
        """Near-equal tokens and work: a `Mask`'s, or that of causal documents, of which short ones stay whole."""
        if isinstance(cu_seqlens, Mask):
            mask = cu_seqlens
            return cls(mask.q_len, "balanced_by_work", balance.work_profile(mask._geometry), GroupRef(group))
        boundaries = document_boundaries(cu_seqlens)
        return cls(boundaries[-1], "balanced", boundaries, GroupRef(group))

    @classmethod
    def concat(cls, *segments: "Layout") -> "Layout":
        """Segments one after another. A rank holds its part of the first, then its part of the next."""
        if not segments or not all(isinstance(segment, Layout) for segment in segments):
            raise TypeError(f"Layout.concat takes one or more layouts as separate arguments; got {segments!r}")
        first = segments[0]._group
        for segment in segments:
            if segment._group != first:
                require_same_ranks("the segments of Layout.concat", first.resolve(), segment._group.resolve())
        recipes = tuple((segment._kind, segment._argument) for segment in segments)
        return cls(sum(segment.seq_len for segment in segments), "concat", recipes, first)

    @classmethod
    def _of_length(cls, kind: str, seq_len: int, group: GroupLike) -> "Layout":
        length = integer("seq_len", seq_len, 0)
        return cls(length, kind, length, GroupRef(group))

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a whole tensor, as a new tensor. Its backward fills the rest with zeros."""
        _check_length(x, dim, self.seq_len, "shard takes the whole sequence")
        return tokens.take(x, self._held(), dim).contiguous()

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole tensor in global order, from every rank's shard. Collective; its backward sums over ranks."""
        group = self._group.resolve()
        placed = _place(self._kind, self._argument, group.size)
        _check_length(x, dim, placed.local_lengths[group.rank], "gather takes this rank's shard")
        return tokens.gather(x, placed, group, dim)

    def positions(self) -> Tensor:
        """This rank's global positions, increasing, as int64 on the default device."""
        return torch.cat([torch.arange(*run) for run in self._held() or ((0, 0),)])

    def _held(self) -> Ranges:
        return _traced_held(self._recipe) if torch.compiler.is_compiling() else self._find_held()

    def _find_held(self) -> Ranges:
        group = self._group.resolve()
        return _place(self._kind, self._argument, group.size).held(group.rank)

    def __repr__(self) -> str:
        return _describe(self._kind, self._argument)


def layout_from_recipe(recipe: str) -> Layout:
    return _rebuilt(recipe, group_named(_parsed(recipe)[3]))  # a name may pass to a new group


_parsed = lru_cache(maxsize=64)(literal_eval)


@lru_cache(maxsize=64)
def _rebuilt(recipe: str, group: GroupLike) -> Layout:
    seq_len, kind, argument, _ = _parsed(recipe)
    return Layout(seq_len, kind, argument, GroupRef(group))


@constant_while_tracing
def _traced_held(recipe: str) -> Ranges:
    return layout_from_recipe(recipe)._find_held()


def placement_in(layout: Layout, group: Group, name: str) -> Placement:
    """The placement of a layout that was passed as the argument `name` of a call on `group`."""
    if not isinstance(layout, Layout):
        raise TypeError(f"{name} must be a Layout, such as Layout.contiguous(seq_len), or None; got {type(layout)}")
    require_same_ranks(f"the module and its {name}", group, layout._group.resolve())
    return _place(layout._kind, layout._argument, group.size)


def require_same_ranks(subject: str, a: Group, b: Group) -> None:
    if a.members is not b.members and a.global_ranks() != b.global_ranks():
        raise ValueError(
            f"{subject} must be built with the same group; got ranks {a.global_ranks()} and {b.global_ranks()}"
        )


_PLACERS: dict[str, Callable[[Any, int], Placement]] = {
    "contiguous": placement.contiguous,
    "zigzag": placement.zigzag,
    "replicated": placement.replicated,
    "from_lengths": placement.from_lengths,
    "from_ranges": placement.from_ranges,
    "balanced": balance.balanced,
    "balanced_by_work": balance.balanced_by_work,
}


@lru_cache(maxsize=256)
def _place(kind: str, argument: Any, size: int) -> Placement:
    Limit.RANKS.check(size)
    if kind == "concat":
        return placement.concat([_place(segment, value, size) for segment, value in argument])
    return _PLACERS[kind](argument, size)


def _describe(kind: str, argument: Any) -> str:
    if kind == "balanced_by_work":
        return f"Layout.balanced(a Mask of {sum(tokens for tokens, _ in argument)} queries)"
    text = ", ".join(_describe(*recipe) for recipe in argument) if kind == "concat" else repr(argument)
    return f"Layout.{kind}({text if len(text) <= 200 else text[:200] + ' ...'})"


def _check_length(x: Tensor, dim: int, expected: int, expectation: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor; got {type(x)}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim={dim} is out of range for shape {tuple(x.shape)}; pass the tokens' dimension")
    if x.shape[dim] != expected:
        raise ValueError(
            f"{expectation}, {expected} tokens in this layout, but x has {x.shape[dim]} along dim={dim} (shape "
            f"{tuple(x.shape)}); check dim and the layout's seq_len"
        )


def _checked_ranges(ranges_per_rank: Iterable[Iterable[Sequence[int]]]) -> tuple[Ranges, ...]:
    def pair(run: Any) -> Range:
        bounds = (run.start, run.stop) if isinstance(run, range) and run.step == 1 else integers(name, run)
        if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1]:
            raise ValueError(f"{name} must be (start, stop) with 0 <= start <= stop; got {run!r}")
        return bounds[0], bounds[1]

    name = "each range in ranges_per_rank"
    given = [list(ranges) for ranges in ranges_per_rank]
    Limit.RANGES.check(sum(map(len, given)))
    checked = tuple(tuple(run for run in map(pair, ranges) if run[0] < run[1]) for ranges in given)
    for rank, ranges in enumerate(checked):
        if list(ranges) != sorted(ranges):
            raise ValueError(f"ranges_per_rank[{rank}] must be in increasing order; got {list(ranges)}")
    for (_, stop), (start, _) in pairwise([(0, 0), *sorted(run for ranges in checked for run in ranges)]):
        if start != stop:
            fault = f"token {stop} is on no rank" if start > stop else f"token {start} is held twice (an overlap)"
            raise ValueError(f"ranges_per_rank must cover each token exactly once, but {fault}")
    return checked
