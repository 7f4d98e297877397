"""A mask over the keys that a cache has kept."""

from dataclasses import dataclass

from sp_attn.errors import UnsupportedError
from sp_attn.plan.geometry.blocks import Block, Patterned
from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.geometry.ranges import Range, Ranges, closed_up, intersect, opened_up, span, union


@dataclass(frozen=True)
class WithoutKeys:
    """`whole` without a run of keys that no query sees. Later keys move down, so a placement of them has no gap."""

    whole: Mask
    freed: Range

    @property
    def is_full(self) -> bool:
        return self.whole.is_full

    @property
    def is_fragmented(self) -> bool:
        return self.whole.is_fragmented

    def work(self, queries: Ranges) -> int:
        return self.whole.work(queries)

    def seen_by(self, queries: Ranges) -> Ranges:
        return closed_up(self.whole.seen_by(queries), self.freed)

    def seen_from_outside(self, queries: Ranges) -> Ranges:
        return self.seen_by(queries)

    def blocks(self, queries: Ranges, keys: Ranges) -> tuple[Block, ...]:
        return self.whole.blocks(queries, opened_up(keys, self.freed))

    def patterned(self, queries: Ranges, keys: Ranges) -> Patterned | None:
        return self.whole.patterned(queries, opened_up(keys, self.freed))


def without_freed(mask: Mask, queries: int, freed: Range) -> Mask:
    """Refuses a mask under which a query would see a freed key."""
    if not span(freed):
        return mask
    if seen := intersect(mask.seen_by(union([(0, queries)])), (freed,)):
        raise reaches_freed(seen[0][0], freed)
    return WithoutKeys(mask, freed)


def reaches_freed(position: int, freed: Range) -> UnsupportedError:
    return UnsupportedError(
        f"this call would attend to token {position}, but the cache has freed tokens {freed[0]} to {freed[1] - 1}. "
        "Hide those with window_size or a mask, or raise keep_last: it must cover the window's left side, and any "
        "tokens that are cropped later."
    )
