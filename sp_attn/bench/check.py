"""Compare a rank's results with single-device SDPA on sampled queries, never building tokens x tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sp_attn import Quantization
from sp_attn.bench.workloads import Workload

SAMPLED_QUERIES = 512
# Several times one token's rounding error in each dtype; a lost or misplaced block gives 0.1 or more.
ERROR_LIMITS = {"bf16": 3e-2, "fp16": 4e-3, "fp32": 1e-4}
# In 8 bits, rounding gives a token about 0.01 with an INT8 exchange alone, and up to 0.07 otherwise.
_INT8_EXCHANGE_LIMIT, _EIGHT_BIT_LIMIT = 3e-2, 1e-1


def error_limit(workload: Workload, quantization: Quantization | None) -> float:
    if quantization is None:
        return ERROR_LIMITS[workload.dtype]
    return _INT8_EXCHANGE_LIMIT if quantization == Quantization(exchange="int8") else _EIGHT_BIT_LIMIT


class Reference:
    """SDPA in a wider dtype on the whole keys and values, for queries spread over the sequence.

    `inputs` is what to feed the attention under test. Its output gradient is zero outside the sampled
    queries, so dk and dv depend on those alone and every key's gradient can be checked.
    """

    def __init__(self, workload: Workload, inputs: Sequence[Tensor]) -> None:
        q, k, v, *dout = inputs
        rows = _sample_queries(workload.tokens).to(q.device)
        sparse_dout = [torch.zeros_like(x).index_copy_(1, rows, x[:, rows]) for x in dout]
        self.inputs = [q, k, v, *sparse_dout]

        wide = torch.float64 if q.dtype == torch.float32 else torch.float32
        visible = _visible_keys(workload, rows)
        results = _sdpa_by_head(visible, wide, q[:, rows], k, v, dout[0][:, rows] if dout else None)
        keys = torch.arange(workload.tokens, device=q.device)
        self._expected = list(zip(results, (rows, rows, keys, keys), strict=False))  # out, dq, dk, dv

    def error(self, results: Sequence[Tensor], positions: Tensor) -> float:
        """The worst token's relative error in (out,) or (out, dq, dk, dv), which hold `positions`."""
        worst = 0.0
        for result, (expected, known) in zip(results, self._expected, strict=True):
            if not result.isfinite().all():
                return math.inf
            positions = positions.to(known.device)
            held = torch.isin(known, positions)
            if held.any():
                difference = result[:, torch.searchsorted(positions, known[held])] - expected[:, held]
                norms = expected.flatten(2).norm(dim=2)  # [batch, tokens]
                # The mean keeps tokens whose exact value is zero from dividing by it.
                scale = norms[:, held].clamp(min=norms.mean().item() or 1.0)
                worst = max(worst, (difference.flatten(2).norm(dim=2) / scale).max().item())
        return worst


def _sample_queries(tokens: int) -> Tensor:
    """The first, the last, and one at random from each of equal stretches between them."""
    if tokens <= SAMPLED_QUERIES:
        return torch.arange(tokens)
    edges = torch.arange(SAMPLED_QUERIES + 1) * tokens // SAMPLED_QUERIES
    draws = torch.randint(tokens, (SAMPLED_QUERIES,), generator=torch.Generator().manual_seed(0))
    rows = edges[:-1] + draws % edges.diff()
    rows[0], rows[-1] = 0, tokens - 1
    return rows


def _visible_keys(workload: Workload, rows: Tensor) -> Tensor:
    """Bool [rows, tokens]."""
    keys = torch.arange(workload.tokens, device=rows.device)
    reach = workload.tokens if workload.window is None else workload.window
    queries = rows[:, None]
    visible = (keys >= queries - reach) & (keys <= queries + (0 if workload.causal else reach))
    if workload.cu_seqlens is not None:
        document = torch.bucketize(keys, torch.tensor(workload.cu_seqlens, device=rows.device), right=True)
        visible &= document[queries] == document
    return visible


def _sdpa_by_head(
    visible: Tensor, wide: torch.dtype, q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None
) -> list[Tensor]:
    """[out] or [out, dq, dk, dv]. One head at a time, which bounds the scores' memory."""
    out = torch.empty_like(q, dtype=wide)
    gradients = [] if dout is None else [torch.zeros_like(x, dtype=wide) for x in (q, k, v)]
    for head in range(q.shape[2]):
        kv_head = head * k.shape[2] // q.shape[2]
        heads = (head, kv_head, kv_head)
        leaves = [
            x[:, None, :, index].to(wide).requires_grad_(dout is not None)  # [batch, 1, tokens, head_dim]
            for x, index in zip((q, k, v), heads, strict=True)
        ]
        head_out = scaled_dot_product_attention(leaves[0], leaves[1], leaves[2], attn_mask=visible)[:, 0]
        out[:, :, head] = head_out.detach()
        if dout is not None:
            parts = torch.autograd.grad(head_out, leaves, dout[:, :, head].to(wide))
            for gradient, index, part in zip(gradients, heads, parts, strict=True):
                gradient[:, :, index] += part[:, 0]
    return [out, *gradients]
