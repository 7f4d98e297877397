"""Splitting a model without a plan: its blocks are given `Split` tensors, which follow the tokens through its code."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sp_attn import UnsupportedError
from sp_attn.comm import tokens
from sp_attn.integrations.diffusers import authorship, internals
from sp_attn.integrations.diffusers.families import Family, Way
from sp_attn.integrations.diffusers.step import CurrentStep
from sp_attn.integrations.diffusers.tracking import attention as attention  # it adds a rule
from sp_attn.integrations.diffusers.tracking.rules import even_share
from sp_attn.integrations.diffusers.tracking.tensor import Share, Split, whole
from sp_attn.integrations.diffusers.wrapping import uncompiled


class Tracking:
    """The hooks on a model's blocks, and on the layers in them that take each token alone."""

    def __init__(self, family: Family, current: CurrentStep) -> None:
        self._family, self._current = family, current
        self._hooked: Any = None
        self._handles: list[RemovableHandle] = []

    def attach(self, model: nn.Module, modules: dict[str, nn.Module]) -> None:
        """Called before each forward, since adapters and patches may come at any time."""
        foreign = authorship.foreign_modules(modules)
        if self._hooked == (modules, foreign):
            return
        self.detach()
        blocks = self._family.blocks_in(model)
        if not blocks:
            raise UnsupportedError(f"{type(model).__name__} has no blocks in {' or '.join(self._family.blocks)}")
        for block in map(internals.unwrapped, blocks):
            entry = _BlockEntry(block, self._family, self._current)
            self._handles.append(block.register_forward_pre_hook(entry.split, with_kwargs=True))
            for layer in authorship.token_wise_layers(block):
                plain = _PlainInside()
                self._handles.append(layer.register_forward_pre_hook(plain.before, prepend=True))
                self._handles.append(layer.register_forward_hook(plain.after))
        self._hooked = modules, foreign

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked = None


class _BlockEntry:
    """Splits a block's first argument if it is whole: at the first block, or after code that had to gather them."""

    def __init__(self, block: nn.Module, family: Family, current: CurrentStep) -> None:
        self._dim, self._current = family.token_dim, current
        self._name = internals.positional_names(block)[0]

    @uncompiled
    def split(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if self._name in kwargs:
            return args, {**kwargs, self._name: self._split(kwargs[self._name])}
        return (self._split(args[0]), *args[1:]), kwargs

    def _split(self, x: Tensor) -> Tensor:
        step = self._current.running()
        if step.way is not Way.TRACKED or isinstance(x, Split):
            return x
        ranks = step.ranks
        if x.shape[self._dim] < max(ranks.group.size, 2):
            return x
        share = even_share(x, self._dim, ranks)
        return Split(tokens.take(whole(x), share.placement.held(ranks.group.rank), self._dim), share)


class _PlainInside:
    """Gives a layer this rank's tokens as a plain tensor. That is quicker, and quantized layers need it."""

    def __init__(self) -> None:
        self._share: Share | None = None

    @uncompiled
    def before(self, layer: nn.Module, args: tuple) -> tuple:
        x = args[0] if len(args) == 1 else None
        if isinstance(x, Split) and x.share.dim < x.ndim - 1:
            self._share = x.share
            return (x.local,)
        self._share = None
        return args

    @uncompiled
    def after(self, layer: nn.Module, args: tuple, output: Tensor) -> Tensor:
        share, self._share = self._share, None
        return output if share is None else Split(output, share)
