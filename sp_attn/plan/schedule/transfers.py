"""The steps that take tensors along a route (pack, send, receive), and results back along it (send back, collect).

With a `wire`, what leaves the rank is in 8 bits.
"""

from typing import NamedTuple

from sp_attn.plan.geometry.ranges import count, span
from sp_attn.plan.model import Piece, Route
from sp_attn.plan.schedule.rounder import Wire
from sp_attn.plan.schedule.steps import AsMessage, AsTensors, Buffer, Operands, Pack, Send, Sizes, Store, Unpack, Wait
from sp_attn.plan.schedule.writer import Writer


class Transfer(NamedTuple):
    """Tensors on their way."""

    route: Route
    operands: tuple[str, ...]
    message: Buffer | None = None
    received: Buffer | None = None  # only while it is in flight
    in_place: Operands | None = None  # in place of a message, where the route only picks one run of local rows


def pack(writer: Writer, route: Route, sources: Operands, prefix: str = "", wire: Wire | None = None) -> Transfer:
    operands = tuple(sources)
    if _picks_one_run(route):
        (piece,) = route.sends
        carried = _carried(route.sends, sources)
        views = {name: writer.slice(source, piece.rows[0], piece.heads_of(name)) for name, source in carried.items()}
        return Transfer(route, operands, in_place=views)
    if wire and not route.is_local:
        return Transfer(route, operands, _rounded_message(writer, route.sends, operands, sources, wire))
    message = _message(writer, route.sends, operands, prefix)
    writer.add(Pack(_carried(route.sends, sources), route.sends, message))
    return Transfer(route, operands, message)


def send(writer: Writer, transfer: Transfer) -> Transfer:
    return _start(writer, transfer, transfer.route.sends, transfer.route.receives)


def receive(writer: Writer, transfer: Transfer, prefix: str = "", wire: Wire | None = None) -> Operands:
    """The route's new tensors, but for those of which it brings no heads."""
    if transfer.in_place is not None:
        return transfer.in_place
    route = transfer.route
    message = arrived_message(writer, transfer)
    heads = {name: route.kv_heads if name in ("k", "v") else route.heads for name in transfer.operands}
    targets = {name: writer.tensor(name, route.rows, heads[name], prefix) for name in heads if heads[name]}
    if wire and message.is_rounded:
        if wire.rounder.rounding.kernel is None:
            _unpack_rounded(message, route.receives, {name: writer.allocate(x) for name, x in targets.items()}, wire)
            return targets
        targets = {name: wire.rounder.tensor(name, route.rows, heads[name]) for name in targets}  # the kernel's format
    if _lie_in_order(route):
        for target in targets.values():
            target.base = message
        writer.add(AsTensors(message, targets))
        return targets

    overlap = sum(count(piece.rows) for piece in route.receives) > route.rows
    for target in targets.values():
        target.itemsize = writer.sum_itemsize if overlap else target.itemsize
        writer.allocate(target, 0.0 if overlap else None)
    writer.add(Unpack(message, route.receives, targets, added=tuple(targets) if overlap else ()))
    return {name: writer.cast(target, message.itemsize) for name, target in targets.items()}


def send_back(
    writer: Writer,
    route: Route,
    operands: tuple[str, ...],
    sources: Operands,
    prefix: str = "",
    wire: Wire | None = None,
) -> Transfer:
    """`sources` are shaped like the route's new tensors. Peers may send back `operands` that this rank does not."""
    carried = _carried(route.receives, sources)
    if _picks_one_run(route):
        return Transfer(route, operands, in_place=carried)
    if wire and not route.is_local:
        message = _rounded_message(writer, route.receives, operands, sources, wire)
        return _start(writer, Transfer(route, operands, message), route.receives, route.sends)
    message = _message(writer, route.receives, operands, prefix)
    if len(carried) == 1 and "lse" not in carried and writer.details.batch == 1 and _lie_in_order(route):
        (source,) = carried.values()
        message.base = source.memory
        writer.add(AsMessage(source, message))
    else:
        writer.add(Pack(carried, route.receives, message))
    return _start(writer, Transfer(route, operands, message), route.receives, route.sends)


def collect(
    writer: Writer, transfer: Transfer, targets: Operands, added: tuple[str, ...] = (), wire: Wire | None = None
) -> None:
    """Put what was sent back into the places from which the route took its pieces."""
    pieces = transfer.route.sends
    if transfer.in_place is not None:
        (piece,) = pieces
        for name, source in transfer.in_place.items():
            writer.add(Store(source, targets[name], piece.rows[0], piece.heads_of(name), add=name in added))
        return
    message = arrived_message(writer, transfer)
    if wire and message.is_rounded:
        _unpack_rounded(message, pieces, targets, wire)
    elif carried := _carried(pieces, targets):
        writer.add(Unpack(message, pieces, carried, added))


def wait(writer: Writer, transfer: Transfer) -> Transfer:
    """The transfer once it has ended: its `message` is then the one that arrived. `receive` and `collect` wait too."""
    if transfer.message is None or transfer.received is None:
        return transfer
    writer.add(Wait(transfer.message, transfer.received))
    writer.transfers_in_flight -= 1
    return Transfer(transfer.route, transfer.operands, transfer.received)


def arrived_message(writer: Writer, transfer: Transfer) -> Buffer:
    message = wait(writer, transfer).message
    assert message is not None
    return message


def _start(writer: Writer, transfer: Transfer, leaving: tuple[Piece, ...], arriving: tuple[Piece, ...]) -> Transfer:
    route, operands, message = transfer.route, transfer.operands, transfer.message
    if route.is_local or message is None:
        return transfer
    to_peers, from_peers = (_sizes(writer, pieces, operands, message.is_rounded) for pieces in (leaving, arriving))
    received = writer.buffer(message.name.partition("_")[0] + "_received", (_total(from_peers),), message.itemsize)
    received.is_rounded = message.is_rounded
    writer.add(Send(message, received, operands, to_peers, from_peers, route.reach))
    writer.transfers_in_flight += 1
    return Transfer(route, operands, message, received)


def _message(writer: Writer, pieces: tuple[Piece, ...], operands: tuple[str, ...], prefix: str) -> Buffer:
    itemsize = writer.sum_itemsize if "lse" in operands else None
    return writer.buffer(f"{prefix}{''.join(operands)}_packed", (_total(_sizes(writer, pieces, operands)),), itemsize)


def _rounded_message(
    writer: Writer, pieces: tuple[Piece, ...], operands: tuple[str, ...], sources: Operands, wire: Wire
) -> Buffer:
    size = _total(_sizes(writer, pieces, operands, is_rounded=True))
    message = writer.rounded_buffer(f"{''.join(operands)}_packed", (size,))
    carried = _carried(pieces, sources)
    if all(x.is_rounded for x in carried.values()):  # they came rounded, and go on as they are
        writer.add(Pack(carried, pieces, message))
    else:
        wire.rounder.pack(carried, pieces, message, wire.place, wire.lse)
    return message


def _unpack_rounded(message: Buffer, pieces: tuple[Piece, ...], targets: Operands, wire: Wire) -> None:
    if carried := _carried(pieces, targets):
        wire.rounder.unpack(message, pieces, carried, wire.place)


def _sizes(writer: Writer, pieces: tuple[Piece, ...], operands: tuple[str, ...], is_rounded: bool = False) -> Sizes:
    batch, rounding, widths = writer.details.batch, writer.details.rounding, writer.dims
    if rounding and is_rounded:
        widths = {name: rounding.row(name).nbytes for name in operands}
    kv_width = sum([widths[name] for name in operands if name in ("k", "v")])
    query_width = sum([widths[name] for name in operands]) - kv_width
    return tuple(
        [
            (peer, batch * count(rows) * (span(heads) * query_width + span(kv_heads) * kv_width))
            for peer, rows, heads, kv_heads in pieces
        ]
    )


def _total(sizes: Sizes) -> int:
    return sum([elements for _, elements in sizes])


def _carried(pieces: tuple[Piece, ...], tensors: Operands) -> Operands:
    """Those of which some piece has a head."""
    return {name: x for name, x in tensors.items() if any(span(piece.heads_of(name)) for piece in pieces)}


def _picks_one_run(route: Route) -> bool:
    return route.is_local and len(route.sends) == 1 and len(route.sends[0].rows) == 1


def _lie_in_order(route: Route) -> bool:
    """Whether the peers' pieces, end to end, are the new tensors' rows."""
    row = 0
    for piece in route.receives:
        for start, stop in piece.rows:
            if start != row:
                return False
            row = stop
    return row == route.rows
