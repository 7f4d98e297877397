"""The host side: allocate the results and launch the kernels. Tensors are [batch, tokens, heads, dim]."""

import math
from ctypes import Structure, c_float, c_void_p
from functools import cache

import torch
from torch import Tensor

from sp_attn.kernels.attention.bands import Bands
from sp_attn.kernels.hopper import arguments
from sp_attn.kernels.hopper.arguments import band_tiles, mapped, output, strided
from sp_attn.kernels.hopper.backward_jobs import Division
from sp_attn.kernels.hopper.variants import SHARED_BYTES, WARPGROUP, Variant, compiled
from sp_attn.support.cuda_driver import Function, Gpu, gpu_of

_LOG2_E = math.log2(math.e)
_PIECE = 64 * 64  # see sums.cuh
_HELPER_THREADS = {"hopper_prepare": 256, "hopper_finish": WARPGROUP}


@cache
def _function(gpu: Gpu, variant: Variant, name: str) -> Function:
    if name in _HELPER_THREADS:
        return Function(gpu, compiled(variant).code, name, _HELPER_THREADS[name])
    return Function(gpu, compiled(variant).code, name, variant.threads, SHARED_BYTES)


def _sizes(q: Tensor, k: Tensor) -> arguments.Sizes:
    return arguments.Sizes(q.shape[0], q.shape[1], k.shape[1], q.shape[2], k.shape[2])


class Forward:
    def __init__(self, variant: Variant, bands: Bands, device: torch.device, scale: float, processors: int) -> None:
        self._variant = variant
        self._gpu = gpu_of(device.index)
        self._function = _function(self._gpu, variant, "hopper_forward")
        self._tiles = bands.query_tiles(variant.owned)
        self._tiles_argument = band_tiles(self._tiles)
        self._gain = scale * _LOG2_E
        self._most_blocks = processors

    def in_16_bits(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        owned, walked = self._variant.owned, self._variant.walked
        with self._gpu:
            inputs = arguments.ForwardInputs(mapped(q, owned), mapped(k, walked), mapped(v, walked), self._gain)
            return self._launch(inputs, q, k)

    def in_8_bits(
        self, q: Tensor, k: Tensor, v: Tensor, head_scales: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """On bytes, in the rows of the variant's rounding. The output lacks V's scale."""
        from sp_attn.kernels.attention.arrange import arrange  # only this needs Triton

        rounding = self._variant.rounding
        assert rounding is not None
        row_scales, k, transposed_v, key_scales = arrange(q, k, v, head_scales, rounding, interleaved=True)
        k, transposed_v = k.transpose(1, 2), transposed_v.transpose(1, 2)
        with self._gpu:
            inputs = arguments.RoundedInputs(
                mapped(k, self._variant.walked),
                mapped(transposed_v, self._variant.value_width),
                key_scales.data_ptr(),
                strided(q.view(torch.int32)),
                arguments.Strided() if row_scales is None else strided(row_scales),
                *(q.shape[1], k.shape[1], k.shape[2], self._gain),
            )
            return self._launch(inputs, q, k)

    def _launch(self, inputs: Structure, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        batch, rows, heads, _ = q.shape
        out = q.new_empty(batch, rows, heads, self._variant.value_dim, dtype=self._variant.dtype)
        lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
        jobs_taken = q.new_zeros(1, dtype=torch.int32)
        self._function.launch(
            min(batch * heads * len(self._tiles.runs), self._most_blocks),
            *(inputs, output(out), c_void_p(lse.data_ptr())),
            *(self._tiles_argument, _sizes(q, k), c_void_p(jobs_taken.data_ptr())),
        )
        return out, lse


class Backward:
    def __init__(self, variant: Variant, bands: Bands, device: torch.device, scale: float, division: Division) -> None:
        self._variant = variant
        self._gpu = gpu_of(device.index)
        self._prepare, self._walk, self._finish = (
            _function(self._gpu, variant, name) for name in ("hopper_prepare", "hopper_backward", "hopper_finish")
        )
        self._bands, self._tiles = bands, bands.key_tiles(variant.owned)
        self._row_bounds = [c_void_p(table.data_ptr()) for table in bands.of_rows]
        self._tiles_argument = band_tiles(self._tiles)
        self._division = division
        self._scale = scale

    def run(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        owned, walked = self._variant.owned, self._variant.walked
        sizes = _sizes(q, k)
        query_tiles, key_tiles = -(-sizes.rows // walked), len(self._tiles.runs)
        members, parts = self._division
        jobs_per_tile = sizes.heads // sizes.kv_heads // members * parts
        dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)

        statistics = lse.new_empty(sizes.batch, sizes.heads, query_tiles, 2, walked)
        dq_sums = lse.new_empty(sizes.batch, sizes.heads, 2 * query_tiles, _PIECE)
        summed = [(dq_sums, dq, self._scale)]
        gradients = arguments.Gradients(dq=_sums(dq_sums), dk=output(dk), dv=output(dv))
        if jobs_per_tile > 1:
            pieces = key_tiles * owned * self._variant.value_width // _PIECE
            dk_sums, dv_sums = lse.new_zeros(2, sizes.batch, sizes.kv_heads, pieces, _PIECE)
            gradients.dk_sums, gradients.dv_sums = _sums(dk_sums), _sums(dv_sums)
            summed += [(dk_sums, dk, self._scale), (dv_sums, dv, 1.0)]

        with self._gpu:
            self._prepare.launch(
                sizes.batch * sizes.heads * query_tiles,
                *(strided(out), strided(dout), strided(lse.mT), *self._row_bounds, sizes),
                *(c_void_p(statistics.data_ptr()), gradients.dq),
            )
            inputs = arguments.BackwardInputs(
                *(mapped(q, walked), mapped(k, owned), mapped(v, owned), mapped(dout, walked)),
                *(statistics.data_ptr(), self._scale * _LOG2_E, self._scale, members, parts),
            )
            blocks = sizes.batch * sizes.kv_heads * key_tiles * jobs_per_tile
            self._walk.launch(blocks, inputs, gradients, self._tiles_argument, sizes)
            for sums, gradient, factor in summed:
                self._finish.launch(sums.numel() // _PIECE, _sums(sums), output(gradient), c_float(factor))
        return dq, dk, dv


def _sums(x: Tensor) -> arguments.Sums:
    return arguments.Sums(x.data_ptr(), x.shape[2], x.shape[1])
