"""yunchang's grid of Ulysses x ring ranks, and the tokens that each rank of it holds."""

import inspect
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch.distributed as dist

from sp_attn.comm.group import Group, GroupRef
from sp_attn.integrations.step_check import StepCheck
from sp_attn.layout import Layout
from sp_attn.plan.geometry.ranges import Ranges
from sp_attn.support.checks import flag, integer


@dataclass(frozen=True)
class Grid:
    """The ranks that share one sequence. A rank's seat is its number among them, in the world's order."""

    group: GroupRef
    ulysses: int
    ring: int
    ulysses_low: bool
    seats: tuple[int, ...]  # by rank in `group`

    @property
    def size(self) -> int:
        return self.ulysses * self.ring

    @property
    def is_transposed(self) -> bool:
        """Whether Ulysses runs among ranks that are not consecutive."""
        return not self.ulysses_low and min(self.ulysses, self.ring) > 1

    def zigzag_ranges(self, length: int, seat: int) -> Ranges:
        """Chunks r and 2R-1-r of 2R are joined, and Ulysses rank u takes the u-th of U pieces of that."""
        if length % self.size or (self.ring > 1 and length % (2 * self.ring)):
            raise ValueError(
                f"yunchang's zigzag needs a length that {self.size} ranks and {2 * self.ring} chunks both divide; got "
                f"{length}. sp_attn.SPAttention with Layout.zigzag takes any length."
            )
        r, u = divmod(seat, self.ulysses) if self.ulysses_low else divmod(seat, self.ring)[::-1]
        chunk, piece = length // (2 * self.ring), length // self.size
        start, stop = u * piece, (u + 1) * piece  # in the joined chunks
        early, late = r * chunk, (2 * self.ring - 2 - r) * chunk  # from there to global positions
        runs = (early + start, early + min(stop, chunk)), (late + max(start, chunk), late + stop)
        return tuple(run for run in runs if run[0] < run[1])


@lru_cache(maxsize=32)
def layout_on(grid: Grid, zigzag: bool, local_length: int) -> Layout:
    """yunchang's shards all have one length, so a rank knows the whole layout from its own."""
    if zigzag:
        ranges = [grid.zigzag_ranges(local_length * grid.size, seat) for seat in grid.seats]
    else:
        ranges = [((seat * local_length, (seat + 1) * local_length),) for seat in grid.seats]
    return Layout.from_ranges(ranges, grid.group.group)


@dataclass
class ProcessGroups:
    """This rank's row and column of the grid, for the ring functions and for collectives of the caller's own."""

    ULYSSES_PG: dist.ProcessGroup | None = None
    RING_PG: dist.ProcessGroup | None = None


# yunchang's interface has no other place for these.
_grid: Grid | None = None
PROCESS_GROUP = ProcessGroups()


def current_grid() -> Grid:
    if _grid is None:
        raise RuntimeError(f"call set_seq_parallel_pg, imported from {__package__}, on every rank first")
    return _grid


def set_seq_parallel_pg(
    sp_ulysses_degree: int, sp_ring_degree: int, rank: int, world_size: int, use_ulysses_low: bool = True
) -> None:
    """Give each run of U x R consecutive ranks a sequence of its own, in layers built from now on. Collective."""
    global _grid
    world = GroupRef(None).resolve()
    with StepCheck(None, {}).step() as agreed:  # or some ranks would wait in `new_group` for the others
        ulysses = agreed["sp_ulysses_degree"] = integer("sp_ulysses_degree", sp_ulysses_degree, 1)
        ring = agreed["sp_ring_degree"] = integer("sp_ring_degree", sp_ring_degree, 1)
        low = agreed["use_ulysses_low"] = flag("use_ulysses_low", use_ulysses_low)
        if (rank, world_size) != (world.rank, world.size):
            raise ValueError(
                f"rank and world_size must be the default process group's, {world.rank} and {world.size}; got {rank} "
                f"and {world_size}. For another group, use sp_attn.SPAttention(group)."
            )
        if world.size % (size := ulysses * ring):
            raise ValueError(f"the product of the degrees, {ulysses} x {ring}, must divide world_size={world.size}")
    # A hybrid runs Ulysses among ranks that are consecutive in its group.
    seats = [r * ulysses + u if low else u * ring + r for r in range(ring) for u in range(ulysses)]
    group = GroupRef(_own_group(world, seats))
    rows = [seats[first : first + ulysses] for first in range(0, size, ulysses)]
    PROCESS_GROUP.ULYSSES_PG = _group_among(world, size, rows)
    PROCESS_GROUP.RING_PG = _group_among(world, size, [seats[first::ulysses] for first in range(ulysses)])
    _grid = Grid(group, ulysses, ring, low, tuple(member % size for member in group.resolve().global_ranks()))


def _own_group(world: Group, seats: list[int]) -> dist.ProcessGroup | None:
    if seats == list(range(world.size)):
        return None
    options: dict[str, Any] = {}
    if seats != sorted(seats):
        if "sort_ranks" in inspect.signature(dist.new_group).parameters:
            options["sort_ranks"] = False
        else:
            warnings.warn(
                "this PyTorch sorts a group's ranks, so use_ulysses_low=False places the tokens, but heads are still "
                "exchanged among consecutive ranks. Results are the same; PyTorch 2.13 moves the traffic too.",
                stacklevel=3,
            )
    return _group_among(world, len(seats), [seats], **options)


def _group_among(world: Group, size: int, parts: list[list[int]], **options: Any) -> dist.ProcessGroup | None:
    """Each run of `size` ranks is split into groups by the seats in `parts`. Returns this rank's."""
    own = world.handle
    if len(parts[0]) == world.size and parts[0] == sorted(parts[0]):
        return own
    for first in range(0, world.size, size):
        for seats in parts:
            ranks = [first + seat for seat in seats]
            group = dist.new_group(ranks, timeout=world.timeout(), **options)  # a new group inherits no timeout
            if world.rank in ranks:
                own = group
    return own
