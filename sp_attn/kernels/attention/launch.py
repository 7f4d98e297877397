"""The host side: allocate the results and launch the kernels over given tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sp_attn.kernels.attention.backward import dkdv_kernel, dq_kernel
from sp_attn.kernels.attention.bands import BandTiles
from sp_attn.kernels.attention.configs import Launch, Variant, choose_launches
from sp_attn.kernels.attention.forward import forward_kernel
from sp_attn.kernels.attention.operands import Strided, described, padded, strided
from sp_attn.kernels.attention.scores import LARGE_SOFTCAP, logit_factors


def _arch(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _mask_arguments(key_mask: Tensor | None) -> tuple[Tensor | None, int, int]:
    if key_mask is None:
        return None, 0, 0
    return key_mask, key_mask.stride(0), key_mask.stride(1) if key_mask.shape[1] > 1 else 0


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
        arch = _arch(device)
        self._bulk_copies = arch in (None, 90, 100)
        self._launches = forward, dq, dkdv = choose_launches(arch, dtype, sum(map(padded.fn, dims)))
        self._query_tiles = {size: query_tiles(size) for size in {forward.owned, dq.owned}}
        self._key_tiles = key_tiles(dkdv.owned)
        self._scale = float(scale)
        self._factors = logit_factors(self._scale, softcap)
        exact_tanh = abs(softcap) > (0 if dtype == torch.float32 else LARGE_SOFTCAP)
        options = (*dims, bool(softcap), exact_tanh, self._factors[0] < 0)
        self._variants = {x: Variant(x.owned, x.walked, x.resident, x.fixed_peak, *options) for x in self._launches}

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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        batch, rows, heads, _ = q.shape
        _, keys, kv_heads, value_dim = v.shape
        launch = self._launches.forward
        out = q.new_empty(batch, rows, heads, value_dim)
        lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
        self._run(
            forward_kernel,
            launch,
            q,
            self._input(q, launch.owned),
            self._input(k, launch.walked),
            self._input(v, launch.walked, masked=key_mask is not None),
            strided(out),
            lse,
            self._query_tiles[launch.owned],
            *_mask_arguments(key_mask),
            *(rows, keys, heads, heads // kv_heads, *self._factors),
        )
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        batch, rows, heads, _ = q.shape
        _, keys, kv_heads, _ = k.shape
        common = (
            *_mask_arguments(key_mask),
            rows,
            keys,
            heads,
            heads // kv_heads,
            *self._factors,
            self._scale,
        )
        dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)

        launch = self._launches.dq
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
            strided(dq),
            *(lse, *lse.stride()),
            *(stats, padded_rows),
            self._query_tiles[launch.owned],
            *common,
        )
        launch = self._launches.dkdv
        self._run(
            dkdv_kernel,
            launch,
            k,
            self._input(q, launch.walked),
            self._input(k, launch.owned),
            self._input(v, launch.owned),
            self._input(dout, launch.walked),
            strided(dk),
            strided(dv),
            *(stats, padded_rows),
            self._key_tiles,
            *common,
        )
        return dq, dk, dv
