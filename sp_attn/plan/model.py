"""What the planner takes and what it returns. docs/architecture.md works through an example."""

from typing import NamedTuple

from sp_attn.plan.geometry.blocks import Block
from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges

SMS_FOR_NCCL = 4  # left free beside a transfer: a persistent attention kernel holds its SMs until it ends


class Problem(NamedTuple):
    """One attention call, as every rank sees it."""

    queries: Placement
    keys: Placement
    mask: Mask
    heads: int
    kv_heads: int


class Schedule(NamedTuple):
    """How to spread a problem. Teams of `degree` consecutive ranks deal heads; K/V travel between teams."""

    strategy: str
    degree: int
    heads_per_wave: int  # the grain of the pipeline
    split_queries: bool = True  # share out heads that do not divide by their queries
    taper: bool = False  # one head in the first wave and in the last, whose transfers nothing hides


def strategy_label(strategy: str, degree: int | None) -> str:
    """A strategy's name in tables."""
    return f"hybrid-u{degree}" if strategy == "hybrid" else strategy


class Piece(NamedTuple):
    """The part of some tensors that one message carries: these rows, and of each tensor a run of heads."""

    peer: int
    rows: Ranges
    heads: tuple[Range, ...]


class Route(NamedTuple):
    """One exchange, from pieces of this rank's tensors to a parcel of new ones. Results go back along it."""

    sends: tuple[Piece, ...]  # in order of peer
    receives: tuple[Piece, ...]  # of the parcel, likewise; where they overlap they are summed
    rows: int  # of the parcel
    heads: tuple[int, ...]  # of each tensor in the parcel
    collective: bool  # False where no rank of the group sends to another


class Stage(NamedTuple):
    """Receive some K/V, then run these blocks of the task's queries against them."""

    route: Route | None  # over (k, v); None: the team's own K/V
    keys: Ranges  # global positions
    blocks: tuple[Block, ...]


class Wave(NamedTuple):
    """One turn of a team's pipeline: bring in a share of heads, attend, and send the result home."""

    inputs: tuple[Route, ...]  # over (q, k, v). A wave that brings no K/V uses those of the wave before
    output: Route | None  # over (out,); None, with no inputs: the caller's tensors are used as they are
    heads: Range
    kv_heads: Range
    queries: Ranges  # global positions
    stages: tuple[Stage, ...]


class Plan(NamedTuple):
    """One rank's part. All ranks have as many waves, routes and stages, so their collectives pair up."""

    waves: tuple[Wave, ...]
    covers_queries: bool  # the input routes take each local (row, head) of q exactly once
    covers_keys: bool  # likewise of k and v
