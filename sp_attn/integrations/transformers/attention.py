"""Our entry in the attention registry of Transformers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from sp_attn import ShardedKVCache, kv_cache
from sp_attn.cache_storage.growing import Contents
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers import latent, masks
from sp_attn.integrations.transformers.current import Trial, current_step
from sp_attn.integrations.transformers.layer_mask import LayerMask, describe_mask
from sp_attn.integrations.transformers.patterns import Pattern
from sp_attn.integrations.transformers.state import IMPLEMENTATION, Scoring
from sp_attn.layout import placement_in


def register() -> str:
    """Only models whose config has the returned name are affected."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    return IMPLEMENTATION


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
    call = _Call(step, pattern, Scoring(scaling, softcap, dropout), s_aux)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    cache = step.next_cache(pattern) if step.fills_cache else None
    if latent.is_deferred(module):
        return call.on_latent(module, q, k, v, cache), None
    return call.on_keys(q, k, v, cache), None


class _Call(NamedTuple):
    """One layer's attention in one forward. Tensors are [batch, local tokens, heads, dim]."""

    step: Any
    pattern: Pattern
    scoring: Scoring
    sinks: Tensor | None

    def on_keys(self, q: Tensor, k: Tensor, v: Tensor, cache: ShardedKVCache | None) -> Tensor:
        step, pattern = self.step, self.pattern
        if masks.needs_masks(pattern, step):
            return self._under_masks(q, k, v, cache)
        attention = step.state.attention(pattern.causal, pattern.before, pattern.after, self.scoring)
        key_mask, layout, shape = step.key_mask, step.layout, q.shape
        if step.joined_layout is not None:
            q, k, v = (x.flatten(0, 1).unsqueeze(0) for x in (q, k, v))
            key_mask, layout = None if key_mask is None else key_mask.reshape(1, -1), step.joined_layout
        out = attention(q, k, v, layout, key_mask=key_mask, cu_seqlens=step.cu_seqlens, sinks=self.sinks, cache=cache)
        return out.reshape(*shape[:2], *out.shape[2:])

    @torch.compiler.disable
    def on_latent(
        self, module: Any, q: Tensor, compressed: Tensor, rotary: Tensor, cache: ShardedKVCache | None
    ) -> Tensor:
        """The cache holds the latent in place of keys, and the rotary part in place of values."""
        step, pattern = self.step, self.pattern
        if self._may_trade_heads() and latent.is_fewer_bytes(module, q, compressed, rotary, step.state.group):
            alone = step.state.attention(pattern.causal, pattern.before, pattern.after, self.scoring, is_alone=True)
            out = latent.attend_by_heads(module, alone, (q, compressed, rotary), step)
        else:
            expanded = latent.expanded_cache(module, cache, step) if step.past and cache is not None else None
            out = self.on_keys(q, *latent.expand(module, compressed, rotary), expanded)
        self._append(cache, compressed, rotary)
        return out

    def _may_trade_heads(self) -> bool:
        """Only in a plain first call, and only where the caller has left the strategy to us."""
        step = self.step
        if step.state.rounds_exchange:  # only `SPAttention` sends tensors in 8 bits
            return False
        is_plain = self.sinks is None and not self.scoring.dropout and not masks.needs_masks(self.pattern, step)
        return is_plain and step.is_split and not step.past and step.joined_layout is None and step.state.is_automatic

    @torch.compiler.disable
    def _under_masks(self, q: Tensor, k: Tensor, v: Tensor, cache: ShardedKVCache | None) -> Tensor:
        """A call takes one mask for all its rows, so rows with other masks get other calls."""
        step = self.step
        attention = step.state.attention(False, self.pattern.before, None, self.scoring)
        runs = step.table(masks.masks_for, self.pattern)
        outputs = []
        for rows, mask in runs:
            part = cache
            if len(runs) > 1:
                part = self._rows_of(cache, rows) if step.past and cache is not None else None
            key_mask = None if step.key_mask is None else step.key_mask[rows]
            tensors = q[rows], k[rows], v[rows]
            outputs.append(attention(*tensors, step.layout, mask=mask, key_mask=key_mask, sinks=self.sinks, cache=part))
        if len(runs) == 1:
            return outputs[0]
        self._append(cache, k, v)
        return torch.cat(outputs)

    def _rows_of(self, cache: ShardedKVCache, rows: slice) -> ShardedKVCache:
        def cut(held: Contents) -> Contents:
            return held._replace(**{name: buffer[rows] for name, buffer in held.buffers().items()})

        return kv_cache.view(cache, self.step.state.group.resolve(), cut)

    def _append(self, cache: ShardedKVCache | None, k: Tensor, v: Tensor) -> None:
        if cache is not None:
            group = self.step.state.group.resolve()
            kv_cache.append(cache, group, placement_in(self.step.layout, group, "layout"), k, v, self.step.key_mask)
