"""The host side of the forward in 8 bits."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sp_attn.kernels.attention.bands import BandTiles
from sp_attn.kernels.attention.configs import Variant, choose_rounded_launch
from sp_attn.kernels.attention.forward_rounded import arrange_kernel, padded_bytes, rounded_forward_kernel
from sp_attn.kernels.attention.launch import mask_arguments
from sp_attn.kernels.attention.operands import Strided, strided
from sp_attn.kernels.attention.pairs import tables_of
from sp_attn.kernels.attention.scores import LARGE_SOFTCAP, logit_factors
from sp_attn.kernels.pairs import Pairs
from sp_attn.kernels.rounding.casts import dtype_for
from sp_attn.kernels.rounding.formats import shifts_of, word_of
from sp_attn.plan.rounding import WORD, Rounding
from sp_attn.support.devices import arch_of


class RoundedAttention:
    """Attention over fixed tiles, on tensors in the rows of `rounding`. The output lacks V's scale."""

    def __init__(
        self,
        query_tiles: Callable[[int], BandTiles],
        device: torch.device,
        dtype: torch.dtype,
        rounding: Rounding,
        scale: float,
        softcap: float,
    ) -> None:
        arch, dims = arch_of(device), (rounding.head_dim, rounding.value_dim)
        self._dtype = dtype
        self._q_row, self._k_row = rounding.row("q"), rounding.row("k")
        self._launch = launch = choose_rounded_launch(arch, sum(map(padded_bytes.fn, dims)))
        self._tiles = query_tiles(launch.owned)
        self._factors = logit_factors(scale, softcap)
        options = (*dims, bool(softcap), softcap > LARGE_SOFTCAP, False, 0, arch is None)
        self._variant = Variant(launch.owned, launch.walked, launch.resident, launch.fixed_peak, *options)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        head_scales: tuple[Tensor, Tensor] | None,
        pairs: Pairs | None = None,
    ) -> tuple[Tensor, Tensor]:
        (batch, rows, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        if head_scales is None:
            q_scales, k_scales = strided(word_of(q, self._q_row.tail_at)), word_of(k, self._k_row.tail_at)
        else:
            q_scales, k_scales = None, (head_scales[0] * head_scales[1])[:, None, :, None].expand(-1, keys, -1, -1)
        out = q.new_empty(batch, rows, heads, self._variant.value_dim, dtype=self._dtype)
        lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
        launch = self._launch
        with torch.cuda.device(q.get_device()):  # does nothing for the CPU's index of -1
            rounded_forward_kernel[(batch * heads * -(-rows // launch.owned),)](
                _in_words(q.view(dtype_for(self._q_row.format))),
                q_scales,
                strided(shifts_of(q, self._q_row)) if self._q_row.has_shift else None,
                *self._arranged(k, v, k_scales),
                strided(out),
                lse,
                self._tiles,
                *mask_arguments(key_mask),
                *(rows, keys, heads, heads // kv_heads, *self._factors),
                pairs and tables_of(pairs),
                self._variant,
                num_warps=launch.warps,
                num_stages=launch.stages,
            )
        return out, lse

    def _arranged(self, k: Tensor, v: Tensor, scales: Tensor) -> tuple[TensorDescriptor, TensorDescriptor, Tensor]:
        batch, keys, kv_heads, _ = k.shape
        variant, sequences = self._variant, batch * kv_heads
        tile, tiles = variant.walked, -(-keys // variant.walked)
        k_width, v_width = padded_bytes.fn(variant.head_dim), padded_bytes.fn(variant.value_dim)
        dense_k = k.new_empty(sequences, tiles * tile, k_width)
        transposed_v = v.new_empty(sequences, v_width, tiles * tile)
        dense_scales = k.new_empty(sequences, tiles * tile, dtype=torch.float32)
        arrange_kernel[(sequences * tiles,)](
            *(_in_words(k), _in_words(v), strided(scales)),
            *(dense_k, transposed_v, dense_scales),
            *(keys, kv_heads, tiles, variant),
            num_warps=8,
        )
        return (
            TensorDescriptor.from_tensor(dense_k.view(dtype_for(self._k_row.format)), [1, tile, k_width]),
            TensorDescriptor.from_tensor(transposed_v.view(dtype_for("fp8")), [1, v_width, tile]),
            dense_scales,
        )


def _in_words(x: Tensor) -> Strided:
    return Strided(x, *(stride // WORD for stride in x.stride()[:3]))
