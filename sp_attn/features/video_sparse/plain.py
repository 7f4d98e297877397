"""Video Sparse Attention in plain PyTorch, on any device.

It takes one head at a time, so that no head's result depends on the others, and one tile of queries at a
time, so that the logits in memory are those of its kept tiles.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from sp_attn.kernels.sparse.tiling import Tiling
from sp_attn.support.dtypes import accumulation_dtype


class _Side:
    """Moves one head's queries, or keys, between [tokens, dim] and [tiles, slots, dim]."""

    def __init__(self, tiling: Tiling, length: int) -> None:
        self.sizes = tiling.sizes[:, None]
        self.padding = torch.arange(tiling.tokens.shape[1], device=self.sizes.device) >= self.sizes
        self._length = length
        self._sources = tiling.tokens.long().masked_fill(self.padding, 0)
        self._targets = self._sources.masked_fill(self.padding, length)  # a spare row

    def tile(self, x: Tensor) -> Tensor:
        return x[self._sources].masked_fill_(self.padding[..., None], 0).to(accumulation_dtype(x.dtype))

    def untile(self, tiled: Tensor) -> Tensor:
        return tiled.new_zeros(self._length + 1, tiled.shape[2]).index_put_((self._targets,), tiled)[:-1]

    def pool(self, tiled: Tensor, dtype: torch.dtype) -> Tensor:
        return (tiled.sum(1) / self.sizes).to(dtype).to(tiled.dtype)

    def unpool(self, dmeans: Tensor) -> Tensor:
        return (dmeans / self.sizes)[:, None]


class _Head:
    """What the forward and the backward both derive from one head's q, k and v."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, queries: _Side, keys: _Side, topk: int, scale: float) -> None:
        self.q, self.k, self.v = queries.tile(q), keys.tile(k), keys.tile(v)
        self.q_means = queries.pool(self.q, q.dtype)
        self.k_means, self.v_means = keys.pool(self.k, q.dtype), keys.pool(self.v, q.dtype)
        dots = self.q_means @ self.k_means.T
        self.coarse_weights = (dots * scale).softmax(1)
        self.coarse = self.coarse_weights @ self.v_means
        scores = dots.to(q.dtype) * scale  # rounded twice, which decides what ties
        self._kept = scores.argsort(dim=1, descending=True, stable=True)[:, :topk]
        self._padding, self._scale = keys.padding, scale

    def query_tiles(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """For each: its index, its kept tiles, their keys and values in a row, and its logits."""
        for tile, kept in enumerate(self._kept):
            k, v = self.k[kept].flatten(0, 1), self.v[kept].flatten(0, 1)
            logits = (self.q[tile] @ k.T).mul_(self._scale).masked_fill_(self._padding[kept].flatten(), -torch.inf)
            yield tile, kept, k, v, logits


class PlainSparseAttention:
    """Tensors are [batch, tokens, heads, dim], and `tilings` those of the queries and of the keys."""

    def __init__(self, topk: int, scale: float) -> None:
        self._topk, self._scale = topk, scale

    def _heads(self, q: Tensor, k: Tensor, v: Tensor, queries: _Side, keys: _Side) -> Iterator[tuple]:
        """Each head with its index into q, and into k and v."""
        group = q.shape[2] // k.shape[2]
        for batch, head in product(range(q.shape[0]), range(q.shape[2])):
            at, kv_at = (batch, slice(None), head), (batch, slice(None), head // group)
            yield at, kv_at, _Head(q[at], k[kv_at], v[kv_at], queries, keys, self._topk, self._scale)

    def forward(
        self, tilings: tuple[Tiling, Tiling], q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the fine branch's output and LSE."""
        queries, keys = _Side(tilings[0], q.shape[1]), _Side(tilings[1], k.shape[1])
        out, fine = q.new_empty(q.shape), q.new_empty(q.shape)
        lse = q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=accumulation_dtype(q.dtype))
        with torch.autocast(q.device.type, enabled=False):
            for at, _, head in self._heads(q, k, v, queries, keys):
                head_fine, head_lse = torch.empty_like(head.q), torch.empty_like(head.q[..., :1])
                for tile, _, _, values, logits in head.query_tiles():
                    head_lse[tile] = logits.logsumexp(1, keepdim=True)
                    head_fine[tile] = logits.softmax(1) @ values
                coarse = head.coarse[:, None] if gate is None else head.coarse[:, None] * queries.tile(gate[at])
                out[at], fine[at] = queries.untile(head_fine + coarse), queries.untile(head_fine)
                lse.mT[at] = queries.untile(head_lse)[:, 0]
        return out, fine, lse

    def backward(
        self,
        tilings: tuple[Tiling, Tiling],
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None,
        fine: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        queries, keys = _Side(tilings[0], q.shape[1]), _Side(tilings[1], k.shape[1])
        dq, dk, dv = q.new_empty(q.shape), lse.new_zeros(k.shape), lse.new_zeros(v.shape)
        dgate = None if gate is None else q.new_empty(q.shape)
        with torch.autocast(q.device.type, enabled=False):
            for at, kv_at, head in self._heads(q, k, v, queries, keys):
                head_dout = dcoarse = queries.tile(dout[at])
                if gate is not None and dgate is not None:
                    dgate[at] = queries.untile(head_dout * head.coarse[:, None])
                    dcoarse = head_dout * queries.tile(gate[at])
                dq_means, dk_means, dv_means = self._gradients(
                    dcoarse.sum(1), head.q_means, head.k_means, head.v_means, head.coarse, head.coarse_weights
                )
                head_dq = queries.unpool(dq_means).expand_as(head.q).clone()
                head_dk, head_dv = (keys.unpool(x).expand_as(head.k).clone() for x in (dk_means, dv_means))

                head_fine = queries.tile(fine[at])
                head_lse = queries.tile(lse.mT[at][:, None]).masked_fill_(queries.padding[..., None], torch.inf)
                for tile, kept, kept_k, kept_v, logits in head.query_tiles():
                    weights = logits.sub_(head_lse[tile]).exp_()
                    tile_dq, kept_dk, kept_dv = self._gradients(
                        head_dout[tile], head.q[tile], kept_k, kept_v, head_fine[tile], weights
                    )
                    head_dq[tile] += tile_dq
                    head_dk[kept] += kept_dk.unflatten(0, (len(kept), -1))
                    head_dv[kept] += kept_dv.unflatten(0, (len(kept), -1))
                dq[at] = queries.untile(head_dq)
                dk[kv_at] += keys.untile(head_dk)
                dv[kv_at] += keys.untile(head_dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dgate

    def _gradients(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv of softmax attention between matrices."""
        ddots = (dout @ v.T).sub_((dout * out).sum(1, keepdim=True)).mul_(weights).mul_(self._scale)
        return ddots @ k, ddots.T @ q, weights.T @ dout
