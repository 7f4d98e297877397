"""Fitting a call's `Mask` to its sequence."""

from functools import lru_cache
from typing import Any, NamedTuple

from sp_attn.mask import Mask
from sp_attn.plan.geometry.band_mask import BandMask
from sp_attn.plan.geometry.striped_mask import StripedMask


class MaskKind(NamedTuple):
    """What a mask asks of the kernels."""

    has_window: bool = False
    has_bands: bool = False
    has_pattern: bool = False

    @classmethod
    def of(cls, mask: StripedMask) -> "MaskKind":
        return cls(mask.has_window, mask.has_bands, mask.has_pattern)


def geometry_of(mask: Any) -> StripedMask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a Mask or None; got {type(mask)}. Use Mask.from_dense for a bool tensor, and "
            "Mask.from_function for a mask_mod, such as a BlockMask's. A tensor that hides keys from all queries is a "
            "key_mask."
        )
    return mask._geometry


@lru_cache(maxsize=16)  # a call's problem is asked for several times
def fitted(mask: StripedMask, band: BandMask, has_cache: bool) -> StripedMask:
    """The pairs that both show. `band` has the call's lengths, causality, window and documents."""
    queries, keys = band.queries, band.keys
    if (mask.queries, mask.keys) == (queries, keys):
        return mask.within(band)
    if has_cache and mask.queries == mask.keys >= keys:  # of the whole sequence, of which the call has the newest rows
        return mask.newest(queries, keys).within(band)
    remedy = "build it for the whole sequence, the same on every rank"
    if has_cache:
        remedy = f"with a cache, build it for these, or as a square of at least {keys} tokens"
    raise ValueError(
        f"mask is for {mask.queries} queries and {mask.keys} keys, but the call has {queries} queries and {keys} keys "
        f"on all ranks together; {remedy}"
    )
