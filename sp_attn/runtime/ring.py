"""One wave's attention, stage by stage. Each stage's K/V travel while the stage before computes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.comm.tokens import take
from sp_attn.comm.transfer import Transfer
from sp_attn.kernels.merge import finite
from sp_attn.runtime.exchange import Exchange
from sp_attn.runtime.lanes import TwoLanes
from sp_attn.runtime.program import BoundStage, BoundWave
from sp_attn.runtime.sums import SoftmaxSum, Sum, rows_of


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
    out: Tensor  # of video sparse attention: the fine branch's
    lse: Tensor
    gate: Tensor | None = None


class Feed:
    """The K/V of a wave's stages, in order. Building it starts the first transfer, and two are alive at a time."""

    def __init__(self, wave: BoundWave, shared: Shared, k: Tensor, v: Tensor) -> None:
        self.wave, self.shared, self.k, self.v = wave, shared, k, v
        self.message: Tensor | None = None  # kept while the next stage sends it again
        self._transfers: dict[int, Transfer] = {}
        self.start(1)

    def take(self, index: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """`receive`, with the next stage's transfer started."""
        received = self.receive(index)
        if index:
            self.start(index + 1)
        return received

    def receive(self, index: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The stage's k, v and key mask."""
        stage, k, v, key_mask = self.wave.stages[index], self.k, self.v, self.shared.key_mask
        if stage.exchange:
            k, v = stage.exchange.receive(self._transfers.pop(index))
        if key_mask is not None:
            key_mask = take(key_mask[:, self.wave.heads] if key_mask.shape[1] > 1 else key_mask, stage.keys, 2)
        return k, v, key_mask

    def start(self, index: int) -> None:
        stages = self.wave.stages
        if index < len(stages) and (exchange := stages[index].exchange):
            message = exchange.pack((self.k, self.v)) if self.message is None else self.message
            self.message = message if stages[index].resent else None
            self._transfers[index] = exchange.send(self.shared.group, message)


def forward(feed: Feed, kept: list[Attended] | None, q: Tensor) -> tuple[Tensor, Tensor]:
    """The wave's output and LSE. Its state is appended to `kept` for the backward."""
    kernel, (_, key_mask, sinks) = feed.wave.lone_kernel, feed.shared
    if kernel and key_mask is None and sinks is None:  # the usual case, in which short calls feel each microsecond
        out, lse = kernel.forward(q, feed.k, feed.v, None)
    else:
        out, lse = _attend_in_parts(feed, q)
    if kept is not None:
        kept.append(Attended(q, feed.k, feed.v, out, lse))
    return out, lse


def _attend_in_parts(feed: Feed, q: Tensor) -> tuple[Tensor, Tensor]:
    wave, sinks = feed.wave, feed.shared.sinks
    total = SoftmaxSum(q, feed.v.shape[3], wave.calls + (sinks is not None), wave.depth + (sinks is not None))
    if wave.staggers:
        return _attend_on_two_lanes(feed, total, q)
    for index, stage in enumerate(wave.stages):
        _attend(stage, total.add, q, *feed.take(index))
    return _finish(feed, total)


def _finish(feed: Feed, total: SoftmaxSum) -> tuple[Tensor, Tensor]:
    if (sinks := feed.shared.sinks) is not None:
        total.add_sinks(sinks[feed.wave.heads])
    return total.result()


def _attend_on_two_lanes(feed: Feed, total: SoftmaxSum, q: Tensor) -> tuple[Tensor, Tensor]:
    """Each stage's kernel fills the SMs that the one before leaves idle as it ends, and merges run beside it.

    A transfer starts once the stage two before it has ended. So only one kernel runs beside it, and leaves it SMs.
    """
    # A lane may reuse what it allocated only once it has waited for the other lane's reads.
    message, merged = feed.message, total.tensors()
    with TwoLanes(q.device) as lanes:
        for index, stage in enumerate(feed.wave.stages):
            lanes.switch(index + 1)  # the first transfer's buffer is the caller's lane's
            parts: list[tuple[slice, Tensor, Tensor]] = []
            _attend(stage, lambda *part: parts.append(part), q, *feed.receive(index))  # noqa: B023
            lanes.catch_up()
            merged = total.tensors()
            feed.start(index + 2)
            while parts:
                total.add(*parts.pop(0))
        lanes.join()
        merged += total.tensors()
        result = _finish(feed, total)  # in here, or the fp32 total would have to be adopted too
        lanes.adopt(result)
    del message, merged
    return result


def _attend(
    stage: BoundStage, add: Callable[..., None], q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> None:
    for kernel, rows, keys in stage.forward:
        mask = None if key_mask is None else key_mask[:, :, keys]
        add(rows, *kernel.forward(rows_of(q, rows), rows_of(k, keys), rows_of(v, keys), mask))


class Backward:
    """Queues a wave's backward. It adds to `dk` and `dv` what this rank's and other teams' queries give them."""

    dgate: Tensor | None = None

    def __init__(self, feed: Feed, attended: Attended, dout: Tensor, dk: Sum, dv: Sum) -> None:
        self.dq, self.dk, self.dv = Sum(attended.q), dk, dv
        self._returning: list[tuple[Exchange, Transfer]] = []
        wave = feed.wave
        self._ends_kv = len(wave.stages) == 1 and not wave.reuses_kv  # no other team or wave adds to them later
        by_row = dout, attended.q, attended.out, finite(attended.lse)  # overflowing scores give -inf too, unmasked
        for index, stage in enumerate(wave.stages):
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
        for number, (kernel, rows, keys) in enumerate(stage.backward, 1):
            dq_part, dk_part, dv_part = kernel.backward(
                *(rows_of(dout, rows), rows_of(q, rows), rows_of(k, keys), rows_of(v, keys), rows_of(out, rows)),
                rows_of(lse, rows, 2),
                None if key_mask is None else key_mask[:, :, keys],
            )
            last = self._ends_kv and number == len(stage.backward)
            self.dq.add(rows, dq_part)
            dk.add(keys, dk_part, last)
            dv.add(keys, dv_part, last)
        if stage.exchange:
            self._returning.append((stage.exchange, stage.exchange.send_back(group, (dk.result(), dv.result()))))


def sink_gradient(sinks: Tensor, attended: Attended, dout: Tensor) -> Tensor:
    """Of the wave's own `sinks` [heads]: a sink's weight in a row is taken from that row's output."""
    lse = finite(attended.lse)
    taken = (dout.to(lse.dtype) * attended.out).sum(3).transpose(1, 2)  # [batch, heads, rows]
    return -((sinks.to(lse.dtype).unsqueeze(1) - lse).exp() * taken).sum((0, 2))
