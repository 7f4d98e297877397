"""The flash kernels that ship inside PyTorch, for the CPU and for CUDA."""

from functools import partial

import torch
from torch import Tensor

from sp_attn.backends.base import FLASH_HEAD_DIMS, FLOAT_DTYPES, HALF_DTYPES, Backend, Capabilities, Feature, Gap
from sp_attn.backends.batch_limit import for_any_batch
from sp_attn.backends.chunked import ChunkedKernel, hide_masked, sum_repeated_heads
from sp_attn.backends.flash_family import FlashKernel, Segments
from sp_attn.backends.reference import ReferenceKernel
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, BlockRules

aten = torch.ops.aten


class CudaKernel(FlashKernel):
    def _arguments(self, q: Tensor, k: Tensor, segments: Segments | None) -> tuple[tuple, dict]:
        left, right = (None if side < 0 else side for side in self.window)
        positional = (*(segments or (None, None, q.shape[1], k.shape[1])), 0.0, self.causal)
        return positional, {"scale": self.params.scale, "window_size_left": left, "window_size_right": right}

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        positional, keywords = self._arguments(q, k, segments)
        return aten._flash_attention_forward.default(q, k, v, *positional, False, **keywords)[:2]

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        positional, keywords = self._arguments(q, k, segments)
        rng_state = q.new_empty(2, dtype=torch.uint64)  # unread without dropout
        return aten._flash_attention_backward.default(
            dout, q, k, v, out, lse, *positional, rng_state, rng_state, **keywords
        )


class CpuKernel(ChunkedKernel):
    """Full and causal blocks take one call, with the key mask broadcast over rows. The others go in chunks."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        band = self.blocks[0].band
        if band in (FULL, CAUSAL) and self.pairs is None:
            visible = None if key_mask is None else key_mask.unsqueeze(2)
            kv = hide_masked(k, key_mask), hide_masked(v, key_mask)
            out, lse = self._forward_chunk(q, *kv, visible, causal=band == CAUSAL)
        else:
            out, lse = super().forward(q, k, v, key_mask)
        # The kernel gives out 0 and LSE 0 where all scores are -inf, and where its maximum overlooks a NaN. With a
        # score of +inf, out may be 0 too. Plain maths tells these rows from those whose LSE really is 0.
        doubtful = (lse == 0) | lse.isposinf() | lse.isnan()
        if doubtful.any():
            rows = doubtful.flatten(0, 1).any(0)
            plain = ReferenceKernel(self.blocks, self.params).with_pairs(self.pairs)
            plain.forward_into(out, lse, q, k, v, key_mask, rows)
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        band = self.blocks[0].band
        if band not in (FULL, CAUSAL) or self.pairs:
            return super().backward(dout, q, k, v, out, lse, key_mask)
        visible = None if key_mask is None else key_mask.unsqueeze(2)
        dq, dk, dv = self._backward_chunk(
            dout, q, hide_masked(k, key_mask), hide_masked(v, key_mask), out, lse, visible, causal=band == CAUSAL
        )
        return dq, sum_repeated_heads(dk, k.shape[2]), sum_repeated_heads(dv, k.shape[2])

    def _forward_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, kept: Tensor | None = None, causal: bool = False
    ) -> tuple[Tensor, Tensor]:
        assert kept is None, "it declares no dropout"
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *_heads_first(q, k, v), 0.0, causal, attn_mask=_bias(visible, q), scale=self.params.scale
        )
        if visible is not None:  # the kernel reports LSE 0 for a row that sees nothing
            sees_a_key = visible.squeeze(2).cumsum(2) > 0 if causal else visible.any(3)
            lse = lse.masked_fill(~sees_a_key, -torch.inf)
        return out.transpose(1, 2), lse

    def _backward_chunk(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        visible: Tensor | None,
        kept: Tensor | None = None,
        causal: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert kept is None, "it declares no dropout"
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *_heads_first(dout, q, k, v, out),
            lse,
            0.0,
            causal,
            attn_mask=_bias(visible, q),
            scale=self.params.scale,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _bias(visible: Tensor | None, q: Tensor) -> Tensor | None:
    return None if visible is None else q.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)


def _probe_cuda(declared: Capabilities) -> Capabilities:
    if not torch.backends.cuda.is_flash_attention_available():
        raise ImportError("this build of PyTorch has no CUDA flash attention")
    return declared


_FEATURES = Feature.WINDOW | Feature.KEY_MASK | Feature.BACKWARD

BACKENDS = (
    Backend(
        name="torch",
        label="PyTorch flash (CUDA)",
        capabilities=Capabilities(
            devices=("cuda",),
            dtypes=HALF_DTYPES,
            features=_FEATURES,
            rules=BlockRules("varlen"),
            archs=range(80, 130),
            head_dims=FLASH_HEAD_DIMS,
            gaps=(Gap(Feature.BACKWARD, archs=(86, 87, 89, 120, 121), head_dims=range(200, 225, 8)),),
            follows_deterministic_switch=True,
        ),
        kernel=partial(for_any_batch, CudaKernel),
        probe=_probe_cuda,
        install="install a CUDA build of PyTorch",
        ran_on="H100",
    ),
    Backend(
        name="torch",
        label="PyTorch flash (CPU)",
        capabilities=Capabilities(
            devices=("cpu",),
            dtypes=FLOAT_DTYPES,
            features=_FEATURES | Feature.BANDED_KEY_MASK | Feature.PATTERN | Feature.DETERMINISTIC_BACKWARD,
            rules=BlockRules("single", square_causal=True),
        ),
        kernel=CpuKernel,
        ran_on="CPU",
    ),
)
