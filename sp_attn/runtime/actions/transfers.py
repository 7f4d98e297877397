"""Steps that pack, send, wait and unpack."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import torch

from sp_attn.comm import tokens
from sp_attn.comm.transfer import Exchange
from sp_attn.kernels.fastest import make_packer
from sp_attn.kernels.pack import Box, Packer, row_width
from sp_attn.plan.geometry.ranges import Range, count, span, union
from sp_attn.plan.model import Piece
from sp_attn.plan.schedule.steps import GatherMask, Operands, Pack, Send, Unpack, Wait
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run
from sp_attn.support.devices import current_stream_handle


@bind.register
def _pack(step: Pack, context: Context) -> Action:
    allocate = context.setup.allocator(step.message)
    boxes = boxes_of(step.pieces, step.sources, context)
    packer = _packer(list(chain(*boxes)), step.sources, context)
    sources = list(step.sources.values())

    def pack(run: Run) -> None:
        message = run[step.message] = allocate()
        packer.pack([run[source] for source in sources], message)

    return pack


@bind.register
def _unpack(step: Unpack, context: Context) -> Action:
    boxes = boxes_of(step.pieces, step.targets, context)
    layers = _layers(boxes) if step.added and _overlap(boxes) else [list(chain(*boxes))]
    packers = [_packer(layer, step.targets, context) for layer in layers]
    targets = list(step.targets.values())
    add = tuple(name in step.added for name in step.targets)

    def unpack(run: Run) -> None:
        for packer in packers:
            packer.unpack(run[step.message], [run[target] for target in targets], add)

    return unpack


@bind.register
def _send(step: Send, context: Context) -> Action:
    allocate = context.setup.allocator(step.received)
    exchange = Exchange(step.to_peers, step.from_peers, step.reach, context.setup.ranks_per_node)

    def send(run: Run) -> None:
        received = run[step.received] = allocate()
        run.transfers[step.received] = exchange.start(run.group, run[step.message], received)

    return send


@bind.register
def _wait(step: Wait, context: Context) -> Action:
    def wait(run: Run) -> None:
        for work in run.transfers.pop(step.received):
            work.wait()

    return wait


@bind.register
def _gather_mask(step: GatherMask, context: Context) -> Action:
    def gather_mask(run: Run) -> None:
        run[step.target] = tokens.gather(run[step.source], step.placement, run.group, 2)

    return gather_mask


def boxes_of(pieces: Sequence[Piece], tensors: Operands, context: Context, dims: Sequence[int] = ()) -> list[list[Box]]:
    """For each piece, where its runs of rows lie in the message. `dims` are a head's there, if not the tensors'."""
    dims = dims or [x.shape[3] for x in tensors.values()]
    boxes: list[list[Box]] = []
    offset = 0
    for piece in pieces if tensors else ():
        heads = tuple(piece.heads_of(name) for name in tensors)
        row_elements = context.setup.params.batch * row_width(heads, dims)
        boxes.append([])
        for rows in piece.rows:
            boxes[-1].append(Box(rows, heads, offset))
            offset += span(rows) * row_elements
    return boxes


def _packer(boxes: list[Box], tensors: Operands, context: Context) -> Packer:
    params = context.setup.params
    stream = current_stream_handle(params.device.index) if params.device.type == "cuda" else 0
    dims = tuple(x.shape[3] for x in tensors.values())
    return _shared_packer(tuple(boxes), dims, params.batch, params.device, stream)


@lru_cache(maxsize=32)
def _shared_packer(boxes: tuple[Box, ...], dims: tuple[int, ...], batch: int, device: torch.device, _: int) -> Packer:
    """Each decode step has a new program, but packs as the last did. The last argument is the table's stream."""
    return make_packer(boxes, dims, batch, device)


def _cells(box: Box) -> list[tuple[int, Range]]:
    """(tensor, heads). The runs of heads of two boxes are either equal or disjoint."""
    return [(tensor, heads) for tensor, heads in enumerate(box.heads) if span(heads)]


def _overlap(boxes: list[list[Box]]) -> bool:
    rows: dict[tuple[int, Range], list[Range]] = defaultdict(list)
    for of_piece in boxes:
        for cell in _cells(of_piece[0]):
            rows[cell] += [box.rows for box in of_piece]
    return any(count(runs) > count(union(runs)) for runs in rows.values())


def _layers(boxes: list[list[Box]]) -> list[list[Box]]:
    """Pieces of the same heads go in successive launches, so that sums have no race and a fixed order."""
    layers: dict[int, list[Box]] = defaultdict(list)
    depth = Counter[tuple[int, Range]]()
    for of_piece in boxes:
        cells = _cells(of_piece[0])
        layer = max(depth[cell] for cell in cells)
        layers[layer] += of_piece
        for cell in cells:
            depth[cell] = layer + 1
    return list(layers.values())
