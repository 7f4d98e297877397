"""The way that suits any model: every rank runs all of it, but only its share of each attention call's queries."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sp_attn.integrations.diffusers.families import Way
from sp_attn.integrations.diffusers.step import CurrentStep, Step
from sp_attn.integrations.diffusers.tracking.attention import split_attention
from sp_attn.integrations.diffusers.tracking.rules import even_share
from sp_attn.integrations.diffusers.tracking.tensor import Split, whole
from sp_attn.integrations.diffusers.wrapping import Around, uncompiled


class AttentionOnly:
    def __init__(self, current: CurrentStep) -> None:
        self._current = current
        self._is_inside = False
        self._may_warn = True

    def attach(self, model: nn.Module) -> list[Around]:
        """Blocks are wrapped too, since checkpointing runs them again outside the model's forward."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        blocks = {block: None for blocks in lists for block in blocks if any(True for _ in block.children())}
        return [Around(module, "forward", self._run) for module in (model, *blocks)]

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or (step := self._current.running()).way is Way.WHOLE:
            return forward(*args, **kwargs)
        self._is_inside = True
        try:
            with _SplittingAttention(step):
                return forward(*args, **kwargs)
        finally:
            self._is_inside = False

    def warn_if_nothing_was_split(self, model: nn.Module, step: Step) -> None:
        """Of the first forward only, since a cache may leave attention out of later ones."""
        if self._may_warn and not step.split_attention:
            warnings.warn(
                f"{type(model).__name__} ran whole on every rank, so more ranks do not make it faster: it did not call "
                "scaled_dot_product_attention for self-attention with a token or more per rank",
                stacklevel=1,
            )
        self._may_warn = False


class _SplittingAttention(TorchFunctionMode):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    @uncompiled
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        ranks = self._step.ranks
        # Gathering the result of attention to a short text would take longer than computing all of it.
        if not (query.ndim == key.ndim == value.ndim == 4 and ranks.group.size <= query.shape[2] <= key.shape[2]):
            return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
        self._step.split_attention = True
        share = even_share(query, 2, ranks)
        return whole(split_attention(ranks, ranks.attend, Split(share.of(query), share), key, value, *args, **kwargs))
