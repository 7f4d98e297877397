"""`SPAttention`: validate a call, agree on it with the other ranks, look up its plan and run it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sp_attn import placement
from sp_attn.comm import agreement, tokens
from sp_attn.comm.group import Group, GroupLike, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.explanation import Explanation, explain
from sp_attn.layout import Layout
from sp_attn.links import Links
from sp_attn.options import Options, flag, positive
from sp_attn.planning import prepare
from sp_attn.request import Arguments, Request, agreed_fields, describe
from sp_attn.runners.autograd import run
from sp_attn.skip_softmax import SkipSoftmax


class SPAttention(torch.nn.Module):
    """Attention over a sequence that is sharded across the ranks of `group`.

    A call returns this rank's rows of single-device attention, or raises on every rank.
    docs/interface.md describes each argument.
    """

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
        skip_softmax: SkipSoftmax | None = None,
        sparse: None = None,
        deterministic: bool = False,
        check: bool = True,
        timeout: float | None = None,
        links: Links | None = None,
    ) -> None:
        super().__init__()
        if sparse is not None:
            raise UnsupportedError("sparse is not available in this release; leave it None for dense attention")
        self._group = GroupRef(group)
        self._options = Options(
            *(strategy, ulysses_degree, backend, causal, window_size, softmax_scale, softcap, skip_softmax),
            *(deterministic, Links() if links is None else links),
        )
        self._options.check_for(self._group.known_size())
        self._check = flag("check", check)
        self._timeout = None if timeout is None else positive("timeout", timeout, "in seconds, or None for the group's")

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout | None = None,
        *,
        kv_layout: Layout | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Iterable[int] | Tensor | None = None,
        sinks: Tensor | None = None,
        gate: Tensor | None = None,
        cache: None = None,
        timestep: float | Tensor | None = None,
        tag: Any = None,
        return_lse: bool = False,
    ) -> Any:
        """q, k and v are [batch, local tokens, heads, head_dim]. Returns `out`, or `(out, lse)`."""
        q, k, v = _autocast(q, k, v)
        call = Arguments(
            q, k, v, layout, kv_layout, key_mask, cu_seqlens, sinks, gate, cache, timestep, tag, return_lse
        )
        group = self._group.resolve()
        request = self._request(group, call, check=self._check or tag is not None)
        program, problem, _ = prepare(request, group.rank)
        if key_mask is not None:  # a byte per key: cheaper to share once than to send along with each block
            key_mask = tokens.gather(key_mask if key_mask.ndim == 3 else key_mask.unsqueeze(1), problem.keys, group, 2)
        out, lse = run(program, group, q, k, v, key_mask, sinks, return_lse)
        return out if lse is None else (out, lse.float())

    def explain(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, **arguments: Any) -> Explanation:
        """The plan for the same call. With a layout, one rank may ask alone; without one, all must."""
        group = self._group.resolve()
        request = self._request(group, Arguments(*_autocast(q, k, v), layout, **arguments), check=False)
        return explain(request, group.rank)

    def _request(self, group: Group, call: Arguments, check: bool) -> Request:
        meets = group.size > 1 and (check or call.layout is None)
        try:
            request = describe(self._options, group, call)
            fields = agreed_fields(request, call) if meets and check else {}
        except Exception as error:
            if meets:
                agreement.report_failure(group, error, self._timeout)
            raise
        if call.layout is not None:
            if meets:
                agreement.agree(group, fields, None, self._timeout)
            return request
        mine = call.q.shape[1], call.k.shape[1]
        rows, keys = zip(*(agreement.agree(group, fields, mine, self._timeout) if meets else [mine]), strict=True)
        return request._replace(
            queries=placement.from_lengths(rows, group.size),
            keys=request.keys or placement.from_lengths(keys, group.size),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENT_NAMES:  # it would be accepted and have no effect
            raise AttributeError(f"{name} is fixed when an SPAttention is built; build another, which is cheap")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        options = self._options
        return f"strategy={options.strategy!r}, backend={options.backend!r}, causal={options.causal}"


_ARGUMENT_NAMES = frozenset(("group", *(SPAttention.__init__.__kwdefaults__ or ())))


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Follow autocast as PyTorch's own attention does. Anything invalid is left for `describe` to name."""
    device = q.device.type if isinstance(q, Tensor) else "cpu"
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return q, k, v

    def cast(x: Tensor) -> Tensor:
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(device)) if eligible else x

    return cast(q), cast(k), cast(v)
