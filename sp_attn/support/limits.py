"""The largest calls that are accepted. Beyond these, tables would overflow or planning take minutes."""

from enum import Enum

from sp_attn.errors import UnsupportedError


class Limit(Enum):
    TOKENS = 2**30, "tokens in a sequence", "cut it into shorter ones"
    RANKS = 2**12, "ranks in a group", "spread the others over a data-parallel dimension"
    DOCUMENTS = 2**20, "documents in cu_seqlens", "pack fewer into a sequence"
    ROUNDED_DOCUMENTS = 2**14, "documents in a call with quantization", "pack fewer, or drop quantization"
    RANGES = 2**21, "ranges in a layout", "deal tokens in longer runs"
    HEADS = 2**12, "heads", "attend to some of them at a time"
    MASK_PIECES = 2**20, "pieces in a Mask", "use larger blocks or fewer slices"
    MASK_PAIRS = 2**34, "pairs in a Mask that is given pair by pair", "use Mask.from_slices or Mask.block_causal"

    def __init__(self, most: int, subject: str, remedy: str) -> None:
        self.most, self._subject, self._remedy = most, subject, remedy

    def check(self, number: int) -> None:
        if number > self.most:
            raise UnsupportedError(f"{number:,} {self._subject} are over the limit of {self.most:,}; {self._remedy}")
