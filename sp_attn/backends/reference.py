"""Attention as plain maths, in fp32 or better, on any device. Slow, and able to do everything."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_attn.backends.base import EIGHT_BIT_FEATURES, FLOAT_DTYPES, Backend, Capabilities, Feature, Kernel, KernelParams
from sp_attn.backends.chunked import ChunkedKernel, sum_repeated_heads
from sp_attn.backends.skip_rule import drop_tiles
from sp_attn.kernels.merge import finite
from sp_attn.kernels.rounding.formats import TILE_KEYS, TOP_WEIGHT, shifts_of, values_of
from sp_attn.plan.geometry.blocks import Block, BlockRules
from sp_attn.support.dtypes import accumulation_dtype


class ReferenceKernel(ChunkedKernel):
    def _forward_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = map(self._heads_first, (q, k, v))
        scores = self._scores(q, k).masked_fill(~visible, -torch.inf)
        if self.params.skip_threshold:
            # A chunk holds whole query tiles and, as there is no window, starts at key 0.
            scores = drop_tiles(scores, self.params.skip_threshold)
        # Weights come from the difference to the largest score, not to the LSE, whose rounding would scale them.
        top = finite(scores.amax(3, keepdim=True))
        weights = (scores - top).exp()
        total = weights.sum(3, keepdim=True)  # 1 or more, or 0 in a row that sees nothing
        return (self._weighted(weights, v, kept) / total.clamp(min=1)).transpose(1, 2), (top + total.log()).squeeze(3)

    def _backward_chunk(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        visible: Tensor,
        kept: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        kv_heads = k.shape[2]
        dout, q, k, v, out = map(self._heads_first, (dout, q, k, v, out))
        scores = self._scores(q, k)
        weights = (scores - lse.unsqueeze(3)).masked_fill(~visible, -torch.inf).exp()
        dweights = self._dropped(dout @ v.mT, kept)
        dscores = weights * (dweights - (dout * out).sum(3, keepdim=True)) * self.params.scale
        if self.params.softcap:
            dscores *= 1 - (scores / self.params.softcap).square()
        weights = self._dropped(weights, kept)
        dq, dk, dv = (x.transpose(1, 2) for x in (dscores @ k, dscores.mT @ q, weights.mT @ dout))
        return dq, sum_repeated_heads(dk, kv_heads), sum_repeated_heads(dv, kv_heads)

    def _weighted(self, weights: Tensor, v: Tensor, kept: Tensor | None) -> Tensor:
        return self._dropped(weights, kept) @ v

    def _dropped(self, x: Tensor, kept: Tensor | None) -> Tensor:
        return x if self.pairs is None or kept is None else x * kept * self.pairs.gain

    def _heads_first(self, x: Tensor) -> Tensor:
        """[batch, query heads, tokens, dim], in the working precision."""
        x = x.transpose(1, 2).to(accumulation_dtype(x.dtype))
        return x.repeat_interleave(self.params.heads // x.shape[1], dim=1)

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores, softcap = q @ k.mT * self.params.scale, self.params.softcap
        return (scores / softcap).tanh() * softcap if softcap else scores


class RoundedReferenceKernel(ReferenceKernel):
    """Imitates an 8-bit kernel: it reads the same rounded q, k and v, and rounds the weights to FP8. Sums are exact."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        rounding, dtype = self.params.rounding, self.params.dtype
        assert rounding is not None
        queries, keys, values = (values_of(x, rounding.row(name)) for name, x in zip("qkv", (q, k, v), strict=True))
        if self.head_scales:
            q_scale, k_scale = self.head_scales
            keys *= (q_scale * k_scale)[:, None, :, None]
        if rounding.has_softcap:  # one more channel adds each row's shift to its scores
            queries = torch.cat([queries, shifts_of(q, rounding.row("q"))], 3)
            keys = pad(keys, (0, 1), value=1)
        out, lse = super().forward(queries, keys, values, key_mask)
        return out.to(dtype), lse.to(accumulation_dtype(dtype))

    def _weighted(self, weights: Tensor, v: Tensor, kept: Tensor | None) -> Tensor:
        """Each tile of keys has its largest weight near the top of FP8's range."""
        keys = weights.shape[3]
        tiles = pad(weights, (0, -keys % TILE_KEYS)).unflatten(3, (-1, TILE_KEYS))
        unit = (tiles.amax(4, keepdim=True) / TOP_WEIGHT).clamp(min=torch.finfo(tiles.dtype).tiny)
        rounded = tiles.div_(unit).to(torch.float8_e4m3fn).float().mul_(unit)
        return rounded.flatten(3)[..., :keys] @ v


def _kernel(blocks: tuple[Block, ...], params: KernelParams) -> Kernel:
    return (RoundedReferenceKernel if params.is_rounded else ReferenceKernel)(blocks, params)


BACKENDS = (
    Backend(
        name="reference",
        label="plain maths",
        capabilities=Capabilities(
            devices=("cpu", "cuda", "npu"),
            dtypes=FLOAT_DTYPES,
            features=Feature.WINDOW
            | Feature.SOFTCAP
            | Feature.KEY_MASK
            | Feature.BANDED_KEY_MASK
            | Feature.PATTERN
            | Feature.DROPOUT
            | Feature.SKIP_SOFTMAX
            | Feature.VIDEO_SPARSE
            | Feature.BACKWARD
            | Feature.DETERMINISTIC_BACKWARD
            | EIGHT_BIT_FEATURES,
            rules=BlockRules("single"),
            mixed_head_dims=None,
        ),
        kernel=_kernel,
        ran_on="CPU, H100",
    ),
)
