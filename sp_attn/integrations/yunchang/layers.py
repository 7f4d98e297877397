"""yunchang's attention layers. They take their options at each call, where `SPAttention` takes them when built."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sp_attn.attention import SPAttention
from sp_attn.comm import agreement
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.yunchang.kernels import AttnType, backend_for
from sp_attn.integrations.yunchang.ranks import Grid, current_grid, layout_on
from sp_attn.integrations.yunchang.shards import EXTRACT_FUNC_DICT, refuse_stripes
from sp_attn.support.checks import flag, integers


class _Layer(torch.nn.Module):
    def __init__(self, ranks: Grid | GroupRef, ring_impl_type: str, attn_type: AttnType, use_sync: bool) -> None:
        """A bare group is all Ulysses. It may not exist yet, so its size is looked up at each call."""
        super().__init__()
        if ring_impl_type == "strip":
            refuse_stripes()
        if ring_impl_type not in EXTRACT_FUNC_DICT:
            raise ValueError(f"unknown ring_impl_type {ring_impl_type!r}; use 'basic' or 'zigzag'")
        self._ranks, self._zigzag = ranks, ring_impl_type == "zigzag"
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
        """Tensors are [batch, local tokens, heads, head_dim], with as many tokens on every rank."""
        grid = self._grid()
        with self._errors_shared():
            _refuse_options(dropout_p, alibi_slopes, return_attn_probs, args)
            attention = _attention_on(
                grid,
                backend=self._backend,
                causal=causal,
                window_size=integers("window_size", window_size),
                softmax_scale=softmax_scale,
                softcap=softcap,
                deterministic=deterministic,
            )
            layout = layout_on(grid, self._zigzag, _tokens("query", query))
            kv_layout = layout_on(grid, self._zigzag, _tokens("key", key))
        if grid.is_transposed and not self._zigzag and (causal or tuple(window_size) != (-1, -1)):
            warnings.warn(
                "with use_ulysses_low=False, yunchang's 'basic' layer and its extract function order the ranks "
                "differently. This layer follows the function: rank i must hold chunk i. See docs/yunchang.md.",
                stacklevel=1,
            )
        out = attention(query, key, value, layout, kv_layout=None if kv_layout == layout else kv_layout)
        if self._use_sync and not out.is_cpu:
            torch.accelerator.synchronize(out.device)
        return out

    def _grid(self) -> Grid:
        if isinstance(self._ranks, Grid):
            return self._ranks
        size = self._ranks.resolve().size
        return Grid(self._ranks, size, 1, True, tuple(range(size)))

    @contextmanager
    def _errors_shared(self) -> Iterator[None]:
        """The other ranks would wait in the attention's check for one that raised before it."""
        try:
            yield
        except Exception as error:
            if (group := self._grid().group.resolve()).size > 1:
                agreement.report_failure(group, error, None)
            raise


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
        if attn_processor is not None:
            raise UnsupportedError("attn_processor belongs to sparse SageAttention, which is not offered; drop it")
        super().__init__(current_grid(), ring_impl_type, attn_type, use_sync)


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
        with self._errors_shared():
            if not isinstance(qkv, Tensor) or qkv.ndim != 5 or qkv.shape[2] != 3:
                raise ValueError(f"qkv must be a tensor [batch, tokens, 3, heads, head_dim]; got {_described(qkv)}")
        q, k, v = qkv.unbind(2)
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


@lru_cache(maxsize=32, typed=True)
def _attention_on(grid: Grid, **options: Any) -> SPAttention:
    return SPAttention(grid.group.group, strategy="hybrid", ulysses_degree=grid.ulysses, **options)


def _check_dimensions(scatter_idx: int, gather_idx: int, heads: int) -> None:
    if (scatter_idx, gather_idx) != (heads, 1):
        raise UnsupportedError(
            f"heads must be at scatter_idx={heads} and tokens at gather_idx=1; got {scatter_idx} and {gather_idx}. "
            "Transpose the inputs, which copies nothing."
        )


def _refuse_options(dropout_p: float, alibi_slopes: Tensor | None, return_attn_probs: bool, args: tuple) -> None:
    if dropout_p != 0:
        raise UnsupportedError(f"attention dropout is not offered; pass dropout_p=0.0, not {dropout_p!r}")
    if alibi_slopes is not None:
        raise UnsupportedError("alibi_slopes is not offered, nor any other additive bias; pass None")
    if return_attn_probs:
        raise UnsupportedError(
            "return_attn_probs=True is not offered, and yunchang's layers return the output alone with it too; drop "
            "it. For the LSE, call sp_attn.SPAttention with return_lse=True."
        )
    if args:
        raise TypeError(f"got {len(args)} argument(s) after return_attn_probs, which yunchang never reads; drop them")


def _tokens(name: str, x: Tensor) -> int:
    if not isinstance(x, Tensor) or x.ndim != 4:
        raise ValueError(f"{name} must be a tensor [batch, tokens, heads, head_dim]; got {_described(x)}")
    return x.shape[1]


def _described(x: Any) -> str:
    return f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else str(type(x))
