"""What the planner takes, and the routes and blocks that it finds. docs/architecture.md defines the words."""

from typing import NamedTuple

from sp_attn.plan.geometry.blocks import Block, BlockRules, Patterned
from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.geometry.placement import Placement
from sp_attn.plan.geometry.ranges import Range, Ranges, span
from sp_attn.plan.rounding import Rounding

SMS_FOR_NCCL = 4  # left free beside a transfer: a persistent attention kernel holds its SMs until it ends


class Problem(NamedTuple):
    """The geometry of one attention call, as every rank sees it."""

    queries: Placement
    keys: Placement
    mask: Mask
    heads: int
    kv_heads: int
    documents: tuple[int, ...] | None = None  # in a call in 8 bits, the boundaries of those with their own statistics


class Details(NamedTuple):
    """The rest of a call that shapes its schedule. It too is the same on every rank."""

    batch: int
    head_dim: int
    value_dim: int
    itemsize: int
    gradients: bool = False
    mask_heads: int | None = None  # of the key mask, if there is one
    has_sinks: bool = False
    has_gate: bool = False
    returns_lse: bool = False
    sparse_share: float | None = None  # of the key tiles, which video sparse attention keeps; None: dense
    has_streams: bool = False  # the device can run two kernels at once
    forward_rules: BlockRules = BlockRules()
    backward_rules: BlockRules = BlockRules()
    has_mask: bool = False  # a user's, in which a row may lie in several blocks
    has_ragged_kernel: bool = False  # beside the kernels whose rules these are
    has_pattern: bool = False
    has_dropout: bool = False
    rounding: Rounding | None = None  # None: nothing is in 8 bits


class Tactic(NamedTuple):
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
    """What goes to one peer, or comes from it: these rows, of a run of query heads and a run of K/V heads."""

    peer: int
    rows: Ranges
    heads: Range
    kv_heads: Range

    def heads_of(self, operand: str) -> Range:
        return self.kv_heads if operand in ("k", "v") else self.heads


class Reach(NamedTuple):
    """Who talks to whom along a route. All ranks have the same, so that they choose the same kind of transfer."""

    ranks: int  # traffic stays inside runs of this many consecutive ranks; with 1, nothing leaves any rank
    dense: bool = True  # inside such a run, every rank may send to every other


class Route(NamedTuple):
    """One exchange, from pieces of this rank's tensors to pieces of new ones. Results go back along it."""

    sends: tuple[Piece, ...]  # in order of peer
    receives: tuple[Piece, ...]  # likewise; where they overlap they are summed
    rows: int  # of the new tensors
    heads: int
    kv_heads: int
    reach: Reach

    @property
    def is_local(self) -> bool:
        return self.reach.ranks == 1


class Stage(NamedTuple):
    """Receive some K/V, then run these blocks of the wave's queries against them."""

    route: Route | None  # None: the team's own K/V
    keys: Ranges  # global positions
    blocks: tuple[Block, ...]
    patterned: Patterned | None = None


class Wave(NamedTuple):
    """One turn of a team's pipeline: bring in a share of heads, attend, and send the result home."""

    inputs: tuple[Route, ...]  # of q, k and v
    output: Route | None  # laid out as dout travels; None, with no inputs: the caller's tensors are used as they are
    heads: Range
    kv_heads: Range
    queries: Ranges  # global positions
    stages: tuple[Stage, ...]

    @property
    def reuses_kv(self) -> bool:
        """It brings no K/V, and uses those of the wave before."""
        return bool(span(self.heads) and self.inputs and not self.inputs[0].kv_heads)


class Plan(NamedTuple):
    """One rank's part. All ranks have as many waves, routes and stages, so their transfers pair up."""

    problem: Problem
    rank: int
    waves: tuple[Wave, ...]
    covers_keys: bool = True  # the input routes take each local (row, head) of k and v exactly once
    # Inputs that some rank's kernels read in place. All ranks save these for the backward, so that editing one in
    # between is the same error on all.
    read_in_place: tuple[str, ...] = ()
