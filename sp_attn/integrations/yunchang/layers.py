"""yunchang's attention layers. They take their options at each call, where `SPAttention` takes them when built."""

import warnings
from typing import Any

import torch
from torch import Tensor

from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.ring_flash_attn.calls import BATCHED, attention_for, errors_shared, unpacked
from sp_attn.integrations.ring_flash_attn.stripes import Stripes, attend_to_stripes
from sp_attn.integrations.yunchang.kernels import AttnType, backend_for, refuse_processor
from sp_attn.integrations.yunchang.ranks import Grid, current_grid, layout_on
from sp_attn.integrations.yunchang.shards import EXTRACT_FUNC_DICT
from sp_attn.support.checks import flag


class _Layer(torch.nn.Module):
    _striped = False  # a layer that an earlier release pickled does not have it

    def __init__(self, ranks: Grid | GroupRef, ring_impl_type: str, attn_type: AttnType, use_sync: bool) -> None:
        """A bare group is all Ulysses. It may not exist yet, so its size is looked up at each call."""
        super().__init__()
        if ring_impl_type not in EXTRACT_FUNC_DICT:
            raise ValueError(f"unknown ring_impl_type {ring_impl_type!r}; use 'basic', 'zigzag' or 'strip'")
        self._ranks, self._zigzag = ranks, ring_impl_type == "zigzag"
        self._striped = ring_impl_type == "strip"
        self._backend, self._use_sync = backend_for(attn_type, ring_impl_type), flag("use_sync", use_sync)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        *args: Any,
    ) -> Tensor:
        """Tensors are [batch, local tokens, heads, head_dim], with as many tokens on every rank.

        As in yunchang, the result is the output alone, whatever `return_attn_probs` is.
        """
        grid = self._grid()
        with errors_shared(grid.group):
            flag("return_attn_probs", return_attn_probs)
            if args:
                raise TypeError(f"got {len(args)} argument(s) after return_attn_probs, which none reads; drop them")
            attention = attention_for(
                grid.group,
                strategy="hybrid",
                ulysses_degree=grid.ulysses,
                backend=self._backend,
                dropout_p=dropout_p,
                softmax_scale=softmax_scale,
                causal=causal,
                window_size=window_size,
                softcap=softcap,
                alibi_slopes=alibi_slopes,
                deterministic=deterministic,
            )
            for name, x in {"query": query, "key": key, "value": value}.items():
                unpacked(name, x, BATCHED)
            layout = layout_on(grid, self._zigzag, query.shape[1])
            kv_layout = layout_on(grid, self._zigzag, key.shape[1])
        if grid.is_transposed and not self._zigzag and (causal or tuple(window_size) != (-1, -1)):
            warnings.warn(
                "with use_ulysses_low=False, yunchang's 'basic' and 'strip' layers and their extract functions order "
                "the ranks differently. This layer follows the function: rank i must hold chunk i. See "
                "docs/yunchang.md.",
                stacklevel=1,
            )
        if self._striped and grid.ring > 1:  # a single stripe is the sequence in order
            out, _ = attend_to_stripes(attention, Stripes(grid.group, grid.ring, grid.seats), query, key, value)
        else:
            out = attention(query, key, value, layout, kv_layout=None if kv_layout == layout else kv_layout)
        if self._use_sync and not out.is_cpu:
            torch.accelerator.synchronize(out.device)
        return out

    def _grid(self) -> Grid:
        if isinstance(self._ranks, Grid):
            return self._ranks
        size = self._ranks.resolve().size
        return Grid(self._ranks, size, 1, True, tuple(range(size)))


class LongContextAttention(_Layer):
    """Ulysses x ring attention, on the ranks that `set_seq_parallel_pg` last arranged."""

    def __init__(
        self,
        scatter_idx: int = 2,
        gather_idx: int = 1,
        ring_impl_type: str = "basic",
        use_pack_qkv: bool = False,
        use_sync: bool = False,
        attn_type: AttnType = AttnType.FA,
        attn_processor: torch.nn.Module | None = None,
    ) -> None:
        _check_dimensions(scatter_idx, gather_idx, heads=2)
        flag("use_pack_qkv", use_pack_qkv)  # it allows one message for q, k and v; here they always share one
        refuse_processor(attn_processor)
        super().__init__(current_grid(), ring_impl_type, attn_type, use_sync)


class AsyncLongContextAttention(LongContextAttention):
    """The same layer: every one here overlaps its exchanges with compute."""

    def __init__(self, scatter_idx: int = 2, gather_idx: int = 1, ring_impl_type: str = "basic") -> None:
        super().__init__(scatter_idx, gather_idx, ring_impl_type)


class LongContextAttentionQKVPacked(_Layer):
    """`LongContextAttention` of one tensor, [batch, local tokens, 3, heads, head_dim]."""

    def __init__(
        self,
        scatter_idx: int = 3,
        gather_idx: int = 1,
        ring_impl_type: str = "basic",
        use_sync: bool = False,
        attn_type: AttnType = AttnType.FA,
    ) -> None:
        _check_dimensions(scatter_idx, gather_idx, heads=3)
        super().__init__(current_grid(), ring_impl_type, attn_type, use_sync)

    def forward(  # type: ignore[override]
        self,
        qkv: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        *args: Any,
    ) -> Tensor:
        with errors_shared(self._grid().group):
            q, k, v = unpacked("qkv", qkv, BATCHED, 3)
        options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
        return super().forward(q, k, v, *options, *args)


class UlyssesAttention(_Layer):
    """Ulysses attention on a group, whose ranks hold consecutive chunks. It needs no `set_seq_parallel_pg`."""

    def __init__(
        self,
        sequence_process_group: GroupLike = None,
        scatter_idx: int = 2,
        gather_idx: int = 1,
        use_sync: bool = False,
        attn_type: AttnType = AttnType.FA,
    ) -> None:
        _check_dimensions(scatter_idx, gather_idx, heads=2)
        super().__init__(GroupRef(sequence_process_group), "basic", attn_type, use_sync)


def _check_dimensions(scatter_idx: int, gather_idx: int, heads: int) -> None:
    if (scatter_idx, gather_idx) != (heads, 1):
        raise UnsupportedError(
            f"heads must be at scatter_idx={heads} and tokens at gather_idx=1; got {scatter_idx} and {gather_idx}. "
            "Transpose the inputs, which copies nothing."
        )
