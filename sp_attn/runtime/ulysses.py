"""The head exchange around each wave. Wave i+1 arrives, and wave i-1 leaves, while wave i computes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.kernels.tables import await_uploads
from sp_attn.runtime import ring, sparse
from sp_attn.runtime.exchange import Carrier
from sp_attn.runtime.lanes import Lanes, TwoLanes
from sp_attn.runtime.program import Program
from sp_attn.runtime.ring import Attended, Feed, Shared
from sp_attn.runtime.sums import Sum
from sp_attn.support.dtypes import accumulation_dtype

T = TypeVar("T")
_Backward = ring.Backward | sparse.Backward


class _Inbound:
    """Each wave's inputs, in the order of `carriers`, two waves ahead.

    All are packed at the start, while the first is on its way and the SMs are idle.
    """

    def __init__(self, carriers: list[list[Carrier]], tensors: Sequence[Tensor], group: Group, lanes: Lanes) -> None:
        self._carriers, self._group = carriers, group
        self._pending: dict[int, list[Any]] = {}  # a wave's messages, then its transfers
        for turn, wave in enumerate(carriers):
            lanes.switch(turn)
            self._pending[turn] = [carrier.pack(tensors) for carrier in wave]
            if turn < 2:
                self.send(turn)

    def send(self, turn: int) -> None:
        if turn in self._pending:
            pairs = zip(self._carriers[turn], self._pending[turn], strict=True)
            self._pending[turn] = [carrier.send(self._group, message) for carrier, message in pairs]

    def receive(self, turn: int) -> list[list[Tensor]]:
        pairs = zip(self._carriers[turn], self._pending.pop(turn), strict=True)
        return [carrier.receive(transfer) for carrier, transfer in pairs]


class _Return(NamedTuple):
    carrier: Carrier
    transfer: Any


def _land(returns: list[_Return], tensors: Sequence[Tensor], add: Sequence[bool] = (False,)) -> None:
    while returns:
        carrier, transfer = returns.pop(0)
        carrier.receive_back(transfer, tensors, add)


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each handed out only once the next has been made."""
    return (item for item, _ in pairwise(chain(items, [None])) if item is not None)


def forward(
    program: Program, shared: Shared, inputs: Sequence[Tensor], with_lse: bool, kept: list[Attended] | None
) -> tuple[Tensor, Tensor | None]:
    """Return the output and, if asked, the LSE. Each wave's state is appended to `kept` for the backward."""
    await_uploads()
    waves, group = program.waves, shared.group
    q, k, v, *gate = inputs
    attend: Callable[..., tuple[Tensor, Tensor]] = sparse.forward if program.is_sparse else ring.forward
    if not waves[0].inputs:
        wave_out, wave_lse = attend(Feed(waves[0], shared, k, v), kept, q, *gate)
        program.note_run()
        return wave_out.contiguous(), wave_lse.contiguous() if with_lse else None

    outputs: list[_Return] = []
    lses: list[_Return] = []
    with TwoLanes(q.device) if program.alternates else Lanes() as lanes:
        inbound = _Inbound([wave.inputs for wave in waves], inputs, group, lanes)
        arrivals = _arrivals(program, shared, inbound, lanes)
        arrivals = _one_ahead(arrivals) if program.gathers_ahead else arrivals
        for index, wave in enumerate(waves):
            assert wave.output is not None
            lanes.switch(index)
            feed, by_row = next(arrivals)
            wave_out, wave_lse = attend(feed, kept, *by_row)
            del feed, by_row[:]  # frees the wave's inputs before the next buffers are made
            if kept is not None:
                lanes.keep(kept[-1])
            outputs.append(_Return(wave.output, wave.output.send_back(group, (wave_out,))))
            if with_lse and (carrier := program.lse_outputs[index]):
                lses.append(_Return(carrier, carrier.send_back(group, (_as_rows(wave_lse),))))
            inbound.send(index + 2)
        lanes.join()

        batch, rows, heads, _ = q.shape
        out = q.new_empty(batch, rows, heads, v.shape[3])
        _land(outputs, (out,))  # the earlier waves are unpacked while the last one travels
        lse = wave_lse.new_empty(batch, heads, rows) if with_lse else None
        if lse is not None:
            _land(lses, (_as_rows(lse),))
    program.note_run()
    return out, lse


def _arrivals(program: Program, shared: Shared, inbound: _Inbound, lanes: Lanes) -> Iterator[tuple[Feed, list[Tensor]]]:
    """Each wave's K/V, and its q and gate. Nothing is held here but K/V that the next wave reuses."""
    reused: list[Tensor] = []

    def arrive(index: int) -> tuple[Feed, list[Tensor]]:
        wave, parcels = program.waves[index], inbound.receive(index)
        kv = reused[:] if wave.reuses_kv else parcels[0][1:3]
        reused[:] = kv if wave.passes_kv_on else ()
        if wave.passes_kv_on and not wave.reuses_kv:
            lanes.share(kv)
        with_q = parcels[0] if parcels[0][0].shape[2] else parcels[-1]
        return Feed(wave, shared, *kv), with_q[::3]

    return map(arrive, range(len(program.waves)))


def _as_rows(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2).unsqueeze(3)


def backward(
    program: Program, shared: Shared, kept: Sequence[Attended], dout: Tensor, keys: int
) -> tuple[list[Tensor], Tensor | None]:
    """Return the gradients of the forward's inputs, and that of the sinks, given this rank's number of `keys`.

    Waves run last to first, so that the wave that brought some K/V also takes their finished gradients home.
    """
    await_uploads()
    group, sinks = shared.group, shared.sinks
    waves, states = program.waves[::-1], kept[::-1]
    dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=accumulation_dtype(dout.dtype))
    sums: list[Sum] = []

    def attend(feed: Feed, state: Attended, dout: Tensor) -> _Backward:
        if not feed.wave.passes_kv_on:
            sums[:] = Sum(state.k), Sum(state.v)
        if sinks is not None and dsinks is not None:
            dsinks[feed.wave.heads] += ring.sink_gradient(sinks[feed.wave.heads], state, dout)
        return (sparse.Backward if program.is_sparse else ring.Backward)(feed, state, dout, *sums)

    feeds: Iterator[Feed] = (Feed(wave, shared, state.k, state.v) for wave, state in zip(waves, states, strict=True))
    if not waves[0].inputs:
        return _results(attend(next(feeds), states[0], dout), reuses_kv=False), dsinks

    inbound = _Inbound([[wave.output] for wave in waves if wave.output], (dout,), group, Lanes())

    def queue(turn: int) -> _Backward:
        done = attend(next(feeds), states[turn], inbound.receive(turn)[0][0])
        inbound.send(turn + 2)
        return done

    results: Iterator[_Backward] = map(queue, range(len(waves)))
    if program.gathers_ahead:  # K/V arrive behind the wave before, and their gradients return behind the next
        feeds, results = _one_ahead(feeds), _one_ahead(results)
    gradients, add = _gradient_buffers(program, dout, keys)
    leaving: list[_Return] = []
    for wave in waves:
        earlier, leaving = leaving, _send_gradients(wave.inputs, next(results), wave.reuses_kv, group)
        _land(earlier, gradients, add)
    _land(leaving, gradients, add)
    return [gradient.to(dout.dtype) for gradient in gradients], dsinks


def _results(done: _Backward, reuses_kv: bool) -> list[Tensor]:
    done.settle()
    dq = done.dq.result()
    parts = [dq, dq, dq] if reuses_kv else [dq, done.dk.result(), done.dv.result()]  # unrouted ones go unread
    return parts if done.dgate is None else [*parts, done.dgate]


def _send_gradients(carriers: list[Carrier], done: _Backward, reuses_kv: bool, group: Group) -> list[_Return]:
    parts = _results(done, reuses_kv)
    return [_Return(carrier, carrier.send_back(group, parts)) for carrier in carriers]


def _gradient_buffers(program: Program, dout: Tensor, keys: int) -> tuple[list[Tensor], list[bool]]:
    """Where the inputs' gradients land, and which of them are sums."""
    plan, params = program.plan, program.params
    allocate = dout.new_empty if plan.covers_queries else dout.new_zeros
    dq, *dgate = (allocate(*dout.shape[:3], params.head_dim) for _ in range(1 + program.is_gated))
    shapes = [(params.batch, keys, params.kv_heads, dim) for dim in (params.head_dim, params.value_dim)]
    if plan.covers_keys:
        return [dq, *map(dout.new_empty, shapes), *dgate], [False] * (3 + len(dgate))
    sums = [dout.new_zeros(shape, dtype=accumulation_dtype(dout.dtype)) for shape in shapes]
    return [dq, *sums, *dgate], [False, True, True] + [False] * len(dgate)
