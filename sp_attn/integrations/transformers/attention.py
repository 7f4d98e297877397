"""Our entries in the attention and mask registries of Transformers."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.state import IMPLEMENTATION
from sp_attn.integrations.transformers.step import Step


class LayerMask:
    """Reaches a layer in place of its mask. Some models state their window nowhere else."""

    def __init__(self, window: int | None) -> None:
        self.window = window


def register() -> str:
    """Only models whose config has the returned name are affected."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    return IMPLEMENTATION


def describe_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> LayerMask:
    """The other arguments describe this rank's shard. Padding and documents come from the `Step`, which saw all."""
    if use_vmap:  # how Transformers marks a mask with an overlay
        raise UnsupportedError("the model adds a pattern of its own to the causal mask; only windows are supported")
    return LayerMask(local_size)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    sp_attn_step: Step | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, local tokens, head_dim], and returns [batch, local tokens, heads, head_dim]."""
    step = sp_attn_step
    if step is None:
        raise RuntimeError(
            f"this model's config names the attention implementation {IMPLEMENTATION!r}, but the call did not come "
            "through a parallelized model. Call parallelize(model), or model.set_attn_implementation('eager') to run "
            "it alone."
        )
    if dropout:
        raise UnsupportedError(
            f"attention dropout ({dropout}) cannot be drawn as one device would draw it. Load the model with "
            "attention_dropout=0.0, or call model.eval()."
        )
    if not module.is_causal or not isinstance(attention_mask, LayerMask):
        raise UnsupportedError("this layer is bidirectional or has a mask of its own; parallelize needs causal layers")
    attention = step.state.attention(attention_mask.window, scaling, softcap)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    key_mask, layout = step.key_mask, step.layout
    if step.joined_layout is not None:
        q, k, v = (x.flatten(0, 1).unsqueeze(0) for x in (q, k, v))
        key_mask, layout = None if key_mask is None else key_mask.reshape(1, -1), step.joined_layout
    cache = step.cache.layers[module.layer_idx].shards if step.fills_cache else None
    out = attention(q, k, v, layout, key_mask=key_mask, cu_seqlens=step.cu_seqlens, sinks=s_aux, cache=cache)
    return out.reshape(query.shape[0], query.shape[2], *out.shape[2:]), None
