"""The host side of the forward in 8 bits."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sp_attn.kernels.attention.arrange import arrange, in_words, padded_bytes
from sp_attn.kernels.attention.bands import BandTiles
from sp_attn.kernels.attention.configs import Variant, choose_rounded_launch
from sp_attn.kernels.attention.forward_rounded import rounded_forward_kernel
from sp_attn.kernels.attention.launch import mask_arguments
from sp_attn.kernels.attention.operands import strided
from sp_attn.kernels.attention.pairs import tables_of
from sp_attn.kernels.attention.scores import LARGE_SOFTCAP, logit_factors
from sp_attn.kernels.pairs import Pairs
from sp_attn.kernels.rounding.casts import dtype_for
from sp_attn.kernels.rounding.formats import shifts_of
from sp_attn.plan.rounding import Rounding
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
        self._rounding, self._q_row = rounding, rounding.row("q")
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
        row_scales, dense_k, transposed_v, key_scales = arrange(q, k, v, head_scales, self._rounding, interleaved=False)
        dense_k = dense_k.flatten(0, 1).view(dtype_for(self._q_row.format))
        transposed_v = transposed_v.flatten(0, 1).view(dtype_for("fp8"))
        out = q.new_empty(batch, rows, heads, self._variant.value_dim, dtype=self._dtype)
        lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
        launch = self._launch
        with torch.cuda.device(q.get_device()):  # does nothing for the CPU's index of -1
            rounded_forward_kernel[(batch * heads * -(-rows // launch.owned),)](
                in_words(q.view(dtype_for(self._q_row.format))),
                None if row_scales is None else strided(row_scales),
                strided(shifts_of(q, self._q_row)) if self._q_row.has_shift else None,
                TensorDescriptor.from_tensor(dense_k, [1, launch.walked, dense_k.shape[2]]),
                TensorDescriptor.from_tensor(transposed_v, [1, transposed_v.shape[1], launch.walked]),
                key_scales,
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
