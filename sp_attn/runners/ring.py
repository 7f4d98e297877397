"""One wave's attention, stage by stage. Each stage's K/V travel while the stage before computes."""

from typing import NamedTuple

from torch import Tensor

from sp_attn.comm.group import Group, Transfer
from sp_attn.comm.tokens import take
from sp_attn.kernels.merge import finite
from sp_attn.runners.exchange import Exchange
from sp_attn.runners.program import BoundStage, BoundWave
from sp_attn.runners.sums import SoftmaxSum, Sum, rows_of


class Shared(NamedTuple):
    """What all waves of a call have in common."""

    group: Group
    key_mask: Tensor | None  # [batch, 1 or heads, all keys]
    sinks: Tensor | None  # [heads]


class Attended(NamedTuple):
    """A wave's inputs and results, as its backward needs them."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor


class Feed:
    """The K/V of a wave's stages, in order. Building it starts the first transfer, and taking a received block
    starts the next, so two are alive at a time."""

    def __init__(self, wave: BoundWave, shared: Shared, k: Tensor, v: Tensor) -> None:
        self.wave, self.shared, self.k, self.v = wave, shared, k, v
        self._message: Tensor | None = None
        self._transfer = self._start(1)

    def take(self, index: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The stage's k, v and key mask."""
        stage, k, v, key_mask = self.wave.stages[index], self.k, self.v, self.shared.key_mask
        if stage.exchange and self._transfer:
            k, v = stage.exchange.receive(self._transfer)
            self._transfer = self._start(index + 1)
        if key_mask is not None:
            key_mask = take(key_mask[:, self.wave.heads] if key_mask.shape[1] > 1 else key_mask, stage.keys, 2)
        return k, v, key_mask

    def _start(self, index: int) -> Transfer | None:
        stages = self.wave.stages
        if index == len(stages) or (exchange := stages[index].exchange) is None:
            return None
        message = exchange.pack((self.k, self.v)) if self._message is None else self._message
        self._message = message if stages[index].resent else None
        return exchange.send(self.shared.group, message)


def forward(feed: Feed, q: Tensor) -> Attended:
    wave, sinks = feed.wave, feed.shared.sinks
    total = SoftmaxSum(q, feed.v.shape[3], wave.calls + (sinks is not None), wave.depth + (sinks is not None))
    for index, stage in enumerate(wave.stages):
        _attend(stage, total, q, *feed.take(index))
    if sinks is not None:
        total.add_sinks(sinks[wave.heads])
    return Attended(q, feed.k, feed.v, *total.result())


def _attend(stage: BoundStage, total: SoftmaxSum, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
    for kernel, rows, keys in stage.forward:
        mask = None if key_mask is None else key_mask[:, :, keys]
        total.add(rows, *kernel.forward(rows_of(q, rows), rows_of(k, keys), rows_of(v, keys), mask))


class Backward:
    """Queues a wave's backward. It adds to `dk` and `dv` what this rank's and other teams' queries give them."""

    def __init__(self, feed: Feed, attended: Attended, dout: Tensor, dk: Sum, dv: Sum) -> None:
        self.dq, self.dk, self.dv = Sum(attended.q), dk, dv
        self._returning: list[tuple[Exchange, Transfer]] = []
        by_row = dout, attended.q, attended.out, finite(attended.lse)
        for index, stage in enumerate(feed.wave.stages):
            self._attend(stage, feed.shared.group, *by_row, *feed.take(index))
            self.settle(leave=1)  # the one before travelled while this stage computed

    def settle(self, leave: int = 0) -> None:
        """Add the gradients that other teams sent back. `dk` and `dv` are whole only after this."""
        while len(self._returning) > leave:
            exchange, transfer = self._returning.pop(0)
            if exchange.route.sends:
                exchange.receive_back(transfer, (self.dk.buffer(), self.dv.buffer()), add=(True, True))
            else:
                transfer.wait()

    def _attend(
        self,
        stage: BoundStage,
        group: Group,
        dout: Tensor,
        q: Tensor,
        out: Tensor,
        lse: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
    ) -> None:
        dk, dv = (Sum(k), Sum(v)) if stage.exchange else (self.dk, self.dv)
        for kernel, rows, keys in stage.backward:
            parts = kernel.backward(
                *(rows_of(dout, rows), rows_of(q, rows), rows_of(k, keys), rows_of(v, keys), rows_of(out, rows)),
                rows_of(lse, rows, 2),
                None if key_mask is None else key_mask[:, :, keys],
            )
            for total, where, part in zip((self.dq, dk, dv), (rows, keys, keys), parts, strict=True):
                total.add(where, part)
        if stage.exchange:
            self._returning.append((stage.exchange, stage.exchange.send_back(group, (dk.result(), dv.result()))))


def sink_gradient(sinks: Tensor, attended: Attended, dout: Tensor) -> Tensor:
    """Of the wave's own `sinks` [heads]: a sink's weight in a row is taken from that row's output."""
    lse = finite(attended.lse)
    taken = (dout.to(lse.dtype) * attended.out).sum(3).transpose(1, 2)  # [batch, heads, rows]
    return -((sinks.to(lse.dtype).unsqueeze(1) - lse).exp() * taken).sum((0, 2))
