"""One wave of video sparse attention. Its heads have all their tokens, so there is nothing to feed or merge."""

from torch import Tensor

from sp_attn.runtime.ring import Attended, Feed
from sp_attn.runtime.sums import Sum
from sp_attn.support.dtypes import accumulation_dtype


def forward(feed: Feed, kept: list[Attended] | None, q: Tensor, gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if kernel := feed.wave.sparse:
        out, fine, lse = kernel.forward(q, feed.k, feed.v, gate)
    else:  # no heads in this wave, or no batch
        out, fine = q.new_empty(q.shape), q.new_empty(q.shape)
        lse = q.new_empty(q.transpose(1, 2).shape[:3], dtype=accumulation_dtype(q.dtype))
    if kept is not None:
        kept.append(Attended(q, feed.k, feed.v, fine, lse, gate))
    return out, lse


class Backward:
    """As `ring.Backward`."""

    def __init__(self, feed: Feed, attended: Attended, dout: Tensor, dk: Sum, dv: Sum) -> None:
        q, k, v, fine, lse, gate = attended
        self.dq, self.dk, self.dv, self.dgate = Sum(q), dk, dv, gate
        if kernel := feed.wave.sparse:
            *parts, self.dgate = kernel.backward(dout, q, k, v, gate, fine, lse)
            for total, part in zip((self.dq, dk, dv), parts, strict=True):
                total.add(slice(0, q.shape[1]), part)

    def settle(self) -> None:
        """Nothing is on its way."""
