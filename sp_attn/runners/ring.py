"""One wave's attention, stage by stage. Each stage's K/V travel while the stage before computes."""

from collections.abc import Callable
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


def forward(wave: BoundWave, shared: Shared, q: Tensor, k: Tensor, v: Tensor) -> Attended:
    total = SoftmaxSum(q, v.shape[3], wave.partials + (shared.sinks is not None))

    def attend(stage: BoundStage, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
        for kernel, rows, keys in stage.forward:
            mask = None if key_mask is None else key_mask[:, :, keys]
            total.add(rows, *kernel.forward(rows_of(q, rows), rows_of(k, keys), rows_of(v, keys), mask))

    _visit_stages(wave, shared, k, v, attend)
    if shared.sinks is not None:
        total.add_sinks(shared.sinks[wave.heads])
    return Attended(q, k, v, *total.result())


def backward(wave: BoundWave, shared: Shared, attended: Attended, dout: Tensor, dk: Sum, dv: Sum) -> Tensor:
    """Return dq, and add to `dk` and `dv` what this rank's and other teams' queries give them."""
    q, out, lse = attended.q, attended.out, finite(attended.lse)
    dq = Sum(q)
    returning: list[tuple[Exchange, Transfer]] = []

    def settle() -> None:
        exchange, transfer = returning.pop(0)
        if exchange.route.sends:
            exchange.receive_back(transfer, (dk.buffer(), dv.buffer()), add=(True, True))
        else:
            transfer.wait()

    def attend(stage: BoundStage, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
        stage_dk, stage_dv = (Sum(k), Sum(v)) if stage.exchange else (dk, dv)
        for kernel, rows, keys in stage.backward:
            parts = kernel.backward(
                *(
                    rows_of(dout, rows),
                    rows_of(q, rows),
                    rows_of(k, keys),
                    rows_of(v, keys),
                    rows_of(out, rows),
                ),
                rows_of(lse, rows, 2),
                None if key_mask is None else key_mask[:, :, keys],
            )
            for total, where, part in zip((dq, stage_dk, stage_dv), (rows, keys, keys), parts, strict=True):
                total.add(where, part)
        if stage.exchange:
            gradients = stage_dk.result(), stage_dv.result()
            returning.append((stage.exchange, stage.exchange.send_back(shared.group, gradients)))
        if len(returning) > 1:  # the earlier one travelled while this stage computed
            settle()

    _visit_stages(wave, shared, attended.k, attended.v, attend)
    if returning:
        settle()
    return dq.result()


def sink_gradient(sinks: Tensor, attended: Attended, dout: Tensor) -> Tensor:
    """Of the wave's own `sinks` [heads]: a sink's weight in a row is taken from that row's output."""
    lse = finite(attended.lse)
    taken = (dout.to(lse.dtype) * attended.out).sum(3).transpose(1, 2)  # [batch, heads, rows]
    return -((sinks.to(lse.dtype).unsqueeze(1) - lse).exp() * taken).sum((0, 2))


def _visit_stages(
    wave: BoundWave,
    shared: Shared,
    k: Tensor,
    v: Tensor,
    visit: Callable[[BoundStage, Tensor, Tensor, Tensor | None], None],
) -> None:
    """Two received blocks are alive at a time: the one visited and the one on its way."""
    key_mask = shared.key_mask
    if key_mask is not None and key_mask.shape[1] > 1:
        key_mask = key_mask[:, wave.heads]
    block, message, transfer = [k, v], None, None
    for stage, following in zip(wave.stages, [*wave.stages[1:], None], strict=True):
        if stage.exchange and transfer:
            block = stage.exchange.receive(transfer)
        if not (following and following.resends):
            message = None
        if following and following.exchange:
            message = following.exchange.local.pack((k, v)) if message is None else message
            transfer = following.exchange.send(shared.group, message)
        visit(stage, block[0], block[1], None if key_mask is None else take(key_mask, stage.keys, 2))
