"""The host side: allocate the results and launch the kernels over given tiles."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sp_attn.kernels.attention.backward import dkdv_kernel, dq_kernel
from sp_attn.kernels.attention.bands import BandTiles
from sp_attn.kernels.attention.configs import Launch, Variant, choose_launches, choose_listed_launches
from sp_attn.kernels.attention.forward import forward_kernel
from sp_attn.kernels.attention.operands import Strided, described, padded, strided
from sp_attn.kernels.attention.pairs import tables_of
from sp_attn.kernels.attention.results import GatedOutput, PooledGradient
from sp_attn.kernels.attention.scores import LARGE_SOFTCAP, logit_factors
from sp_attn.kernels.attention.walk import TileLists
from sp_attn.kernels.pairs import Pairs
from sp_attn.support.devices import arch_of


def mask_arguments(key_mask: Tensor | None) -> tuple[Tensor | None, int, int]:
    if key_mask is None:
        return None, 0, 0
    return key_mask, key_mask.stride(0), key_mask.stride(1) if key_mask.shape[1] > 1 else 0


class AttentionKernels:
    """The three kernels, set up for a device. Tensors are [batch, tokens, heads, dim] with a dense last dimension.

    They walk `BandTiles`, or with `slots` the `TileLists` of video tiles that have so many.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        dims: tuple[int, int],
        scale: float,
        softcap: float = 0.0,
        slots: int = 0,
    ) -> None:
        arch, width = arch_of(device), sum(map(padded.fn, dims))
        self._bulk_copies = arch in (None, 90, 100)
        self.launches = (
            choose_listed_launches(arch, dtype, width, slots) if slots else choose_launches(arch, dtype, width)
        )
        self._scale = float(scale)
        self._factors = logit_factors(self._scale, softcap)
        exact_tanh = abs(softcap) > (0 if dtype == torch.float32 else LARGE_SOFTCAP)
        options = (*dims, bool(softcap), exact_tanh, self._factors[0] < 0, slots, arch is None)
        self._variants = {x: Variant(x.owned, x.walked, x.resident, x.fixed_peak, *options) for x in self.launches}

    def _input(self, x: Tensor, tile: int, masked: bool = False) -> TensorDescriptor | Strided:
        """A bulk copy cannot leave out masked tokens, whose NaN would survive a weight of zero."""
        return described(x, tile) if self._bulk_copies and not masked else strided(x)

    def _run(self, kernel: Any, launch: Launch, owner: Tensor, *arguments: Any) -> None:
        batch, tokens, heads, _ = owner.shape
        grid = (batch * heads * -(-tokens // launch.owned),)
        with torch.cuda.device(owner.get_device()):  # does nothing for the CPU's index of -1
            kernel[grid](
                *arguments,
                self._variants[launch],
                num_warps=launch.warps,
                num_stages=launch.stages,
                maxnreg=launch.registers,
            )

    def forward(
        self,
        inputs: Sequence[Tensor],
        out: Strided | GatedOutput,
        lse: Tensor,
        tiles: BandTiles | TileLists,
        key_mask: Tensor | None = None,
        pairs: Pairs | None = None,
    ) -> None:
        q, k, v = inputs
        _, rows, heads, _ = q.shape
        _, keys, kv_heads, _ = k.shape
        launch = self.launches.forward
        self._run(
            forward_kernel,
            launch,
            q,
            self._input(q, launch.owned),
            self._input(k, launch.walked),
            self._input(v, launch.walked, masked=key_mask is not None),
            out,
            lse,
            tiles,
            *mask_arguments(key_mask),
            *(rows, keys, heads, heads // kv_heads, *self._factors),
            pairs and tables_of(pairs),
        )

    def backward(
        self,
        dout: Tensor,
        inputs: Sequence[Tensor],
        out: Tensor,
        lse: Tensor,
        gradients: Sequence[Strided | PooledGradient],
        query_tiles: BandTiles | TileLists,
        key_tiles: BandTiles | TileLists,
        key_mask: Tensor | None = None,
        pairs: Pairs | None = None,
    ) -> None:
        (q, k, v), (dq, dk, dv) = inputs, gradients
        batch, rows, heads, _ = q.shape
        _, keys, kv_heads, _ = k.shape
        common = (
            *mask_arguments(key_mask),
            rows,
            keys,
            heads,
            heads // kv_heads,
            *self._factors,
            self._scale,
            pairs and tables_of(pairs),
        )

        launch = self.launches.dq
        padded_rows = -(-rows // launch.owned) * launch.owned
        stats = q.new_empty(batch, heads, 2, padded_rows, dtype=torch.float32)
        self._run(
            dq_kernel,
            launch,
            q,
            self._input(q, launch.owned),
            self._input(k, launch.walked, masked=key_mask is not None),
            self._input(v, launch.walked),
            self._input(dout, launch.owned),
            strided(out),
            dq,
            *(lse, *lse.stride()),
            *(stats, padded_rows),
            query_tiles,
            *common,
        )
        launch = self.launches.dkdv
        self._run(
            dkdv_kernel,
            launch,
            k,
            self._input(q, launch.walked),
            self._input(k, launch.owned),
            self._input(v, launch.owned),
            self._input(dout, launch.walked),
            dk,
            dv,
            *(stats, padded_rows),
            key_tiles,
            *common,
        )


class TiledAttention:
    """Attention over fixed tiles. Tensors are [batch, tokens, heads, dim] with a dense last dimension.

    `query_tiles(size)` and `key_tiles(size)` say what each tile of that many tokens walks.
    """

    def __init__(
        self,
        query_tiles: Callable[[int], BandTiles],
        key_tiles: Callable[[int], BandTiles],
        device: torch.device,
        dtype: torch.dtype,
        dims: tuple[int, int],
        scale: float,
        softcap: float,
    ) -> None:
        self._kernels = AttentionKernels(device, dtype, dims, scale, softcap)
        forward, dq, dkdv = self._kernels.launches
        by_size = {size: query_tiles(size) for size in {forward.owned, dq.owned}}
        self._forward_tiles = by_size[forward.owned]
        self._backward_tiles = by_size[dq.owned], key_tiles(dkdv.owned)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, pairs: Pairs | None = None
    ) -> tuple[Tensor, Tensor]:
        batch, rows, heads, _ = q.shape
        out = q.new_empty(batch, rows, heads, v.shape[3])
        lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
        self._kernels.forward((q, k, v), strided(out), lse, self._forward_tiles, key_mask, pairs)
        return out, lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        key_mask: Tensor | None,
        pairs: Pairs | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        gradients = strided(dq), strided(dk), strided(dv)
        self._kernels.backward(dout, (q, k, v), out, lse, gradients, *self._backward_tiles, key_mask, pairs)
        return dq, dk, dv
