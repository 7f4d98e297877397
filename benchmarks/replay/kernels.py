"""The vendor kernels given to the peers and to the single-GPU run, called without sp_attn.

On the CPU, PyTorch's CPU flash kernel stands in for both, so that the wiring can be tested there.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@cache
def _fa3_entry() -> Callable[..., Any]:
    for module in ("flash_attn_interface", "fa3_fwd_interface"):
        try:
            return importlib.import_module(module)._flash_attn_forward
        except ModuleNotFoundError:
            continue
    raise ModuleNotFoundError("FlashAttention-3 is not installed: pip install fa3-fwd")


def fa3_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """[batch, tokens, heads, head_dim] -> out in that order, LSE [batch, heads, tokens]."""
    if not q.is_cuda:
        return cudnn_forward_tokens_first(q, k, v, causal)
    out, lse, *_ = _fa3_entry()(q, k, v, softmax_scale=q.shape[-1] ** -0.5, causal=causal)
    return out, lse


def fa3_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A few queries, with the keys split among the SMs as FA3 sees fit; on a GPU only."""
    return _fa3_entry()(q, k, v, softmax_scale=q.shape[-1] ** -0.5, num_splits=0)[0]


def fa3_packed_forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, causal: bool) -> Tensor:
    """[tokens, heads, head_dim]; on a GPU only."""
    return _fa3_entry()(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=q.shape[-1] ** -0.5,
        causal=causal,
    )[0]


def cudnn_forward(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    """[batch, heads, tokens, head_dim] -> out in that order, LSE [batch, heads, tokens] (x 1 on a GPU)."""
    if not query.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal)
    return aten._scaled_dot_product_cudnn_attention.default(query, key, value, None, True, 0.0, is_causal)[:2]


def cudnn_forward_tokens_first(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """`cudnn_forward` for [batch, tokens, heads, head_dim]."""
    out, lse = cudnn_forward(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal)
    return out.transpose(1, 2), lse


@cache
def _unused_dropout_state(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device=device)


def cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, tokens, head_dim] -> dq, dk, dv in that order. PyTorch's ring passes these names."""
    if not query.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad_out, query, key, value, out, logsumexp, 0.0, is_causal
        )
    state = _unused_dropout_state(query.device)
    return aten._scaled_dot_product_cudnn_attention_backward.default(
        grad_out,
        query,
        key,
        value,
        out,
        logsumexp.contiguous().view(*query.shape[:3], 1),
        philox_seed=state,
        philox_offset=state,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=query.shape[2],
        max_k=key.shape[2],
        dropout_p=0.0,
        is_causal=is_causal,
    )


def cudnn_backward_tokens_first(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> list[Tensor]:
    """`cudnn_backward` for [batch, tokens, heads, head_dim]."""
    dout, q, k, v, out = (x.transpose(1, 2) for x in (dout, q, k, v, out))
    return [gradient.transpose(1, 2) for gradient in cudnn_backward(dout, q, k, v, out, lse, causal)]
