"""`SPAttention`: validate a call, agree on it with the other ranks, look up its schedule and run it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sp_attn.call.admission import Settings, admit
from sp_attn.call.cached import attend_with_cache, explain_with_cache
from sp_attn.call.deviation import Deviation, measure_deviation
from sp_attn.call.eager import attend
from sp_attn.call.explanation import Explanation, explain
from sp_attn.call.in_graph import attend_in_graph
from sp_attn.call.options import Options
from sp_attn.call.request import Arguments
from sp_attn.call.traced import recipe_of
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.features.quantization import Quantization
from sp_attn.features.skip_softmax import SkipSoftmax
from sp_attn.features.video_sparse import VideoSparse
from sp_attn.kv_cache import ShardedKVCache
from sp_attn.layout import Layout
from sp_attn.links import Links
from sp_attn.mask import Mask
from sp_attn.support.checks import flag, timeout_seconds
from sp_attn.support.dtypes import autocast_device, follow_autocast
from sp_attn.support.tracing import is_recording_a_graph


class SPAttention(torch.nn.Module):
    """Attention over a sequence that is sharded across the ranks of `group`.

    A call returns this rank's rows of single-device attention, or raises on every rank.
    docs/interface.md describes each argument.
    """

    _in_evaluation: tuple[Settings, str] | None = None  # the settings and recipe without dropout, if they differ

    def __init__(
        self,
        group: GroupLike = None,
        *,
        strategy: str = "auto",
        ulysses_degree: int | None = None,
        backend: str = "auto",
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        dropout_p: float = 0.0,
        skip_softmax: SkipSoftmax | None = None,
        sparse: VideoSparse | None = None,
        quantization: Quantization | None = None,
        deterministic: bool = False,
        check: bool = True,
        timeout: float | None = None,
        links: Links | None = None,
    ) -> None:
        super().__init__()
        reference = GroupRef(group)
        options = Options(
            *(strategy, ulysses_degree, backend, causal, window_size, softmax_scale, softcap, skip_softmax),
            *(sparse, deterministic, Links() if links is None else links, dropout_p, quantization),
        )
        options.check_for(reference.known_size())
        self._settings = Settings(reference, options, flag("check", check), timeout_seconds(timeout))
        self._recipe = recipe_of(self._settings)
        if options.dropout_p:
            without_dropout = self._settings._replace(options=replace(options, dropout_p=0.0))
            self._in_evaluation = without_dropout, recipe_of(without_dropout)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout | None = None,
        *,
        kv_layout: Layout | None = None,
        mask: Mask | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Iterable[int] | Tensor | None = None,
        sinks: Tensor | None = None,
        gate: Tensor | None = None,
        cache: ShardedKVCache | None = None,
        timestep: float | Tensor | None = None,
        tag: Any = None,
        return_lse: bool = False,
    ) -> Any:
        """q, k and v are [batch, local tokens, heads, head_dim]. Returns `out`, or `(out, lse)`."""
        if autocast := autocast_device(q):
            q, k, v, gate = follow_autocast(autocast, q, k, v, gate)
        call = Arguments(
            q, k, v, layout, kv_layout, key_mask, cu_seqlens, sinks, gate, cache, timestep, tag, return_lse, mask
        )
        settings, recipe = self._for_this_mode()
        if not (torch.compiler.is_compiling() or is_recording_a_graph()):
            out, lse = attend(settings, call) if cache is None else attend_with_cache(settings, call)
        elif cache is None:
            # Not read from dropout_p: under dynamic=True, reading a float makes the compiler trace twice.
            has_dropout = self._in_evaluation is not None and self.training
            out, lse = attend_in_graph(recipe, call, has_dropout)
        else:  # a graph cannot hold a cache
            out, lse = torch.compiler.disable(attend_with_cache)(settings, call)
        return out if lse is None else (out, lse)

    def explain(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, **arguments: Any) -> Explanation:
        """The plan for the same call. With a layout, one rank may ask alone; without one, all must."""
        call = _call_for("explain", q, k, v, layout, arguments)
        settings, _ = self._for_this_mode()
        group = settings.group.resolve()
        request = admit(settings, group, call, check=False).request
        return explain(request, group.rank) if call.cache is None else explain_with_cache(request, call, group.rank)

    def measure_error(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, **arguments: Any
    ) -> Deviation:
        """Make the same call with `quantization` and without, and say how far apart the outputs are. Collective."""
        return measure_deviation(self._for_this_mode()[0], _call_for("measure_error", q, k, v, layout, arguments))

    def _for_this_mode(self) -> tuple[Settings, str]:
        if self._in_evaluation is None or self.training:
            return self._settings, self._recipe
        return self._in_evaluation

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENT_NAMES:  # it would be accepted and have no effect
            raise AttributeError(f"{name} is fixed when an SPAttention is built; build another, which is cheap")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        options = self._settings.options
        return f"strategy={options.strategy!r}, backend={options.backend!r}, causal={options.causal}"


def _call_for(
    method: str, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None, arguments: dict[str, Any]
) -> Arguments:
    if unknown := sorted(arguments.keys() - _CALL_KEYWORDS):
        raise TypeError(f"{method}() has no argument {unknown[0]!r}; it takes a call's: {', '.join(_CALL_KEYWORDS)}")
    call = Arguments(q, k, v, layout, **arguments)
    if autocast := autocast_device(q):
        q, k, v, gate = follow_autocast(autocast, q, k, v, call.gate)
        call = call._replace(q=q, k=k, v=v, gate=gate)
    return call


_ARGUMENT_NAMES = frozenset(("group", *(SPAttention.__init__.__kwdefaults__ or ())))
_CALL_KEYWORDS = tuple(SPAttention.forward.__kwdefaults__ or ())  # read now: a user may wrap `forward` later
