"""What a layer gets in place of its attention mask."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.current import current
from sp_attn.integrations.transformers.patterns import Pattern, pattern_of

READS_ITS_MASK = (
    "it computes with the attention mask itself, where we need it to pass the mask on to Transformers' attention "
    "interface"
)


class LayerMask:
    """It reaches the layer also when checkpointing recomputes that."""

    def __init__(self, pattern: Pattern, step: Any, padding: Tensor | None = None) -> None:
        self.pattern = pattern
        self.step = step  # or the probe
        self.padding = padding  # the 2-D mask that it was made from

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 slices its masks to the queries whose logits are wanted. We ask its decoder for all."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise UnsupportedError(READS_ITS_MASK)
        return self


@torch.compiler.disable
def describe_mask(*, mask_function: Callable[..., Any], attention_mask: Tensor | None = None, **_: Any) -> LayerMask:
    """The other arguments describe this rank's shard. Padding and documents come from the `Step`, which saw all."""
    step = current()
    ready = getattr(step, "ready_masks", None)
    if ready is not None and None in ready.masks:  # the stock code returns a finished mask as it is
        return LayerMask(ready.masks[None].pattern, step)
    return LayerMask(pattern_of(mask_function), step, attention_mask)


class ReadyMasks(NamedTuple):
    """Masks that a model made for the whole sequence before it called its decoder, as Gemma 3 does for images."""

    masks: dict[str | None, LayerMask]  # by layer type, or under None one for all layers

    @classmethod
    def of(cls, argument: Any) -> Self | None:
        """From a decoder's `attention_mask`, if that holds such masks."""
        masks = argument if isinstance(argument, dict) else {None: argument}
        return cls(masks) if masks and all(isinstance(mask, LayerMask) for mask in masks.values()) else None

    @property
    def padding(self) -> Tensor | None:
        return next(iter(self.masks.values())).padding

    @property
    def spans(self) -> Tensor | None:
        return next((mask.pattern.spans for mask in self.masks.values() if mask.pattern.spans is not None), None)

    @property
    def is_causal(self) -> bool:
        return all(mask.pattern.causal for mask in self.masks.values())

    def for_step(self, step: Any, local_padding: Tensor) -> Any:
        """The decoder's argument. It would take a lone mask for a tensor, so that reaches it in `describe_mask`."""
        if None in self.masks:
            return local_padding
        return {kind: LayerMask(mask.pattern, step) for kind, mask in self.masks.items()}
