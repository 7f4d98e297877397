"""What a mask answers. The planner asks nothing else, so a new kind of mask needs only these."""

from collections.abc import Hashable
from typing import Protocol

from sp_attn.plan.geometry.blocks import Block, Patterned
from sp_attn.plan.geometry.ranges import Ranges


class Mask(Hashable, Protocol):
    """Which keys each query sees, by global position. A mask is immutable and hashable."""

    @property
    def is_full(self) -> bool:
        """Every query sees every key."""

    @property
    def is_fragmented(self) -> bool:
        """It falls into many blocks of different kinds, and is unlikely to come again."""

    def work(self, queries: Ranges) -> int:
        """The number of (query, key) pairs that are visible."""

    def seen_by(self, queries: Ranges) -> Ranges:
        """The keys that any of these queries sees."""

    def seen_from_outside(self, queries: Ranges) -> Ranges:
        """`seen_by`, but it may leave out keys at the queries' own positions. Far quicker for packed documents."""

    def blocks(self, queries: Ranges, keys: Ranges) -> tuple[Block, ...]:
        """Cover what `queries` see of `keys`, indexed by row of their tensors. No pair is in two blocks."""

    def patterned(self, queries: Ranges, keys: Ranges) -> Patterned | None:
        """What `blocks` leaves out: the parts of which only some pairs are visible."""
