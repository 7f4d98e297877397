"""Our entries in the attention and mask registries of Transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.current import Trial, current, current_step
from sp_attn.integrations.transformers.patterns import Pattern, pattern_of
from sp_attn.integrations.transformers.state import IMPLEMENTATION


class LayerMask:
    """Reaches a layer in place of its mask, also when checkpointing recomputes the layer."""

    def __init__(self, pattern: Pattern, step: Any) -> None:
        self.pattern = pattern
        self.step = step  # or the probe


def register() -> str:
    """Only models whose config has the returned name are affected."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    return IMPLEMENTATION


@torch.compiler.disable
def describe_mask(*, mask_function: Callable[..., Any], **_: Any) -> LayerMask:
    """The other arguments describe this rank's shard. Padding and documents come from the `Step`, which saw all."""
    return LayerMask(pattern_of(mask_function), current())


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, local tokens, head_dim], and returns [batch, local tokens, heads, head_dim]."""
    if not isinstance(attention_mask, LayerMask) or attention_mask.step is None:
        current_step()  # names the cause if the model is not parallelized
        raise UnsupportedError("this attention layer has a mask of its own, or none, which we cannot follow")
    step, pattern = attention_mask.step, attention_mask.pattern
    if isinstance(step, Trial):
        return attention_mask.step.attend(module, query, key, value, pattern, others), None
    if pattern.chunk is not None or pattern.spans is not None:
        raise UnsupportedError("this layer attends in chunks or image spans; only windows are supported")
    attention = step.state.attention(pattern.causal, pattern.before, pattern.after, scaling, softcap, dropout)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    key_mask, layout = step.key_mask, step.layout
    if step.joined_layout is not None:
        q, k, v = (x.flatten(0, 1).unsqueeze(0) for x in (q, k, v))
        key_mask, layout = None if key_mask is None else key_mask.reshape(1, -1), step.joined_layout
    cache = step.next_cache(pattern.before) if step.fills_cache else None
    out = attention(q, k, v, layout, key_mask=key_mask, cu_seqlens=step.cu_seqlens, sinks=s_aux, cache=cache)
    return out.reshape(query.shape[0], query.shape[2], *out.shape[2:]), None
