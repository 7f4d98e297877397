"""The head exchange around each wave. Wave i+1 arrives, and wave i-1 leaves, while wave i computes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.backends.chunked import accumulation_dtype
from sp_attn.comm.group import Transfer
from sp_attn.runners import ring
from sp_attn.runners.exchange import Exchange
from sp_attn.runners.program import BoundWave, Program
from sp_attn.runners.ring import Attended, Shared
from sp_attn.runners.sums import Sum


class _Return(NamedTuple):
    """Results on their way to the tensors where they belong."""

    exchange: Exchange
    transfer: Transfer
    tensors: Sequence[Tensor]
    add: Sequence[bool] = (False,)


def _land(returns: list[_Return]) -> None:
    for exchange, transfer, tensors, add in returns:
        exchange.receive_back(transfer, tensors, add)


def forward(
    program: Program,
    shared: Shared,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    with_lse: bool,
    kept: list[Attended] | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the output and, if asked, the LSE. Each wave's state is appended to `kept` for the backward."""
    waves, group = program.waves, shared.group
    if not waves[0].inputs:
        attended = ring.forward(waves[0], shared, q, k, v)
        if kept is not None:
            kept.append(attended)
        return attended.out.contiguous(), attended.lse.contiguous() if with_lse else None

    def fetch(wave: BoundWave) -> list[Transfer]:
        return [exchange.send(group, exchange.local.pack((q, k, v))) for exchange in wave.inputs]

    batch, rows, heads, _ = q.shape
    arriving, leaving = fetch(waves[0]), list[_Return]()
    out = lse = None
    kv: list[Tensor] = []
    for index, wave in enumerate(waves):
        assert wave.output is not None
        transfers = arriving
        if index + 1 < len(waves):
            arriving = fetch(waves[index + 1])
        wave_q, kv = _receive_inputs(wave, transfers, kv)
        attended = ring.forward(wave, shared, wave_q, *kv)
        if kept is not None:
            kept.append(attended)
        wave_out, wave_lse = attended.out, attended.lse
        del attended, wave_q
        if index + 1 == len(waves) or not waves[index + 1].reuses_kv:
            kv = []

        transfer = wave.output.send_back(group, (wave_out,))
        del wave_out
        out = q.new_empty(batch, rows, heads, v.shape[3]) if out is None else out  # late, for a lower peak
        earlier, leaving = leaving, [_Return(wave.output, transfer, (out,))]
        if with_lse and (exchange := program.lse_outputs[index]):
            lse = wave_lse.new_empty(batch, heads, rows) if lse is None else lse
            leaving.append(_Return(exchange, exchange.send_back(group, (_as_rows(wave_lse),)), (_as_rows(lse),)))
        _land(earlier)
    _land(leaving)
    assert out is not None
    return out, lse


def _receive_inputs(wave: BoundWave, transfers: list[Transfer], kv: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """K/V come in the first parcel or stay from the wave before; q comes in whichever parcel has its heads."""
    parcels = [exchange.receive(transfer) for exchange, transfer in zip(wave.inputs, transfers, strict=True)]
    q = parcels[0][0] if parcels[0][0].shape[2] else parcels[-1][0]
    return q, kv if wave.reuses_kv else parcels[0][1:]


def _as_rows(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2).unsqueeze(3)


def backward(
    program: Program, shared: Shared, kept: Sequence[Attended], dout: Tensor, keys: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return dq, dk, dv and the sinks' gradient, given this rank's number of `keys`.

    Waves run last to first, so that the wave that brought some K/V also takes their finished gradients home.
    """
    waves, group, sinks = program.waves, shared.group, shared.sinks
    dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=accumulation_dtype(dout.dtype))

    def attend(index: int, dout: Tensor, dk: Sum, dv: Sum) -> Tensor:
        wave = waves[index]
        if sinks is not None and dsinks is not None:
            dsinks[wave.heads] += ring.sink_gradient(sinks[wave.heads], kept[index], dout)
        return ring.backward(wave, shared, kept[index], dout, dk, dv)

    if not waves[0].inputs:
        dk, dv = Sum(kept[0].k), Sum(kept[0].v)
        return attend(0, dout, dk, dv), dk.result(), dv.result(), dsinks

    def fetch(wave: BoundWave) -> Transfer:
        assert wave.output is not None
        return wave.output.send(group, wave.output.local.pack((dout,)))

    arriving, leaving = fetch(waves[-1]), list[_Return]()
    gradients, add = _gradient_buffers(program, dout, keys)
    for index, wave in reversed(list(enumerate(waves))):
        assert wave.output is not None
        transfer = arriving
        if index > 0:
            arriving = fetch(waves[index - 1])
        if index + 1 == len(waves) or not waves[index + 1].reuses_kv:
            dk, dv = Sum(kept[index].k), Sum(kept[index].v)
        dq = attend(index, wave.output.receive(transfer)[0], dk, dv)
        parts = (dq, dq, dq) if wave.reuses_kv else (dq, dk.result(), dv.result())  # unrouted ones go unread
        earlier = leaving
        leaving = [_Return(exchange, exchange.send_back(group, parts), gradients, add) for exchange in wave.inputs]
        _land(earlier)
    _land(leaving)
    return gradients[0], gradients[1].to(dout.dtype), gradients[2].to(dout.dtype), dsinks


def _gradient_buffers(program: Program, dout: Tensor, keys: int) -> tuple[list[Tensor], list[bool]]:
    """Where dq, dk and dv land, and which of them are sums."""
    plan, params = program.plan, program.params
    dq = (dout.new_empty if plan.covers_queries else dout.new_zeros)(*dout.shape[:3], params.head_dim)
    shapes = [(params.batch, keys, params.kv_heads, dim) for dim in (params.head_dim, params.value_dim)]
    if plan.covers_keys:
        return [dq, *map(dout.new_empty, shapes)], [False, False, False]
    sums = [dout.new_zeros(shape, dtype=accumulation_dtype(dout.dtype)) for shape in shapes]
    return [dq, *sums], [False, True, True]
