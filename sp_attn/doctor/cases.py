"""The conformance suite's cases, chosen from what a backend says it can do."""

import math
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

import torch

from sp_attn.backends.base import Capabilities, Feature
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block


class Poison(NamedTuple):
    """A number in the last token of k or v, in the first batch row, after which no output of that row is finite."""

    tensor: Literal["k", "v"]
    value: float


class Case(NamedTuple):
    name: str
    blocks: tuple[Block, ...]
    batch: int = 1
    kv_heads: int = 4
    heads: int = 4
    head_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    strided: bool = False
    softcap: float = 0.0
    key_mask: Literal["per batch row", "per head"] | None = None
    skip: bool = False
    deterministic: bool = False
    score_level: float = 0.0  # added to every score
    vanishing_keys: Literal["-inf", "lowest"] | None = None  # runs of keys hold this number, and so score -inf
    poison: Poison | None = None

    @property
    def title(self) -> str:
        return f"{self.name} [{str(self.dtype).removeprefix('torch.')}]"

    @property
    def has_gradients(self) -> bool:
        """A key of -inf has weight 0, but gives dq the NaN of 0 * inf in any kernel."""
        return not self.skip and self.poison is None and self.vanishing_keys != "-inf"

    @property
    def features(self) -> Feature:
        bands = {block.band for block in self.blocks}
        needs = {
            Feature.WINDOW: bool(bands - {FULL, CAUSAL}),
            Feature.SOFTCAP: bool(self.softcap),
            Feature.KEY_MASK: self.key_mask is not None,
            Feature.BANDED_KEY_MASK: self.key_mask is not None and bands != {FULL},
            Feature.SKIP_SOFTMAX: self.skip,
            Feature.DETERMINISTIC_BACKWARD: self.deterministic,
        }
        return Feature(sum(feature.value for feature, needed in needs.items() if needed))


def _one(rows: int, keys: int, band: tuple[int, int] = FULL) -> tuple[Block, ...]:
    return (Block(0, rows, 0, keys, *band),)


def _with_gaps(band: tuple[int, int]) -> tuple[Block, ...]:
    """Rows 70 to 75 see no key, and no row sees keys 71 to 80."""
    return Block(0, 70, 0, 70, *band), Block(75, 76, 70, 71, *band), Block(76, 209, 80, 213, *band)


_MIXED_BANDS = (Block(0, 70, 0, 70, *CAUSAL), Block(70, 100, 0, 130), Block(110, 150, 60, 190, 90, 0))
_BASIC = Case("causal, grouped heads", _one(200, 200, CAUSAL), batch=2, kv_heads=2)

_CASES = (
    _BASIC,
    Case("full", _one(256, 256), batch=2),
    Case("16 tokens", _one(16, 16), batch=2),
    Case("33 tokens, causal", _one(33, 33, CAUSAL), batch=2),
    Case("more keys than rows", _one(33, 300), batch=2, kv_heads=2),
    Case("more rows than keys", _one(300, 33), batch=2, kv_heads=2),
    Case("causal, more keys than rows", _one(70, 290, CAUSAL), batch=2, kv_heads=2),
    Case("one row", _one(1, 150), batch=2, kv_heads=2),
    Case("a few rows, many keys, causal", _one(3, 2400, CAUSAL), batch=2, kv_heads=2),
    Case("a few rows, many keys, key mask", _one(3, 2400), batch=3, kv_heads=2, key_mask="per batch row"),
    Case("one key", _one(150, 1), batch=2, kv_heads=2),
    Case("one row and one key, causal", _one(1, 1, CAUSAL), batch=4),
    Case("one KV head", _one(130, 130), kv_heads=1),
    Case("strided", _one(150, 150), kv_heads=2, strided=True),
    Case("strided batch, causal", _one(150, 150, CAUSAL), batch=2, kv_heads=2, strided=True),
    Case("several blocks", (Block(0, 40, 0, 140), Block(40, 173, 140, 173)), kv_heads=2, strided=True),
    Case("gaps and empty rows", _with_gaps(FULL), batch=2, kv_heads=2),
    Case("gaps and empty rows, causal", _with_gaps(CAUSAL), batch=2, kv_heads=2),
    Case("mixed bands", _MIXED_BANDS, kv_heads=2),
    Case("causal window", _one(270, 300, (40, 0)), kv_heads=2),
    Case("two-sided window", _one(100, 110, (17, 9)), kv_heads=2),
    Case("window open to the left", _one(70, 75, (-1, 5)), kv_heads=2),
    Case("window open to the right", _one(50, 90, (45, -1)), kv_heads=2),
    Case("gaps and windows", _with_gaps((20, 0)), kv_heads=2),
    Case("softcap", _one(100, 150), kv_heads=2, softcap=2.0),
    Case("softcap, causal", _one(150, 150, CAUSAL), kv_heads=2, softcap=2.0),
    Case("key mask", _one(70, 150), batch=3, kv_heads=2, key_mask="per batch row"),
    Case("key mask per head", _one(70, 150), batch=2, kv_heads=2, key_mask="per head", strided=True),
    Case("key mask and gaps", _with_gaps(FULL), batch=3, kv_heads=2, key_mask="per batch row"),
    Case("key mask, causal", _one(150, 150, CAUSAL), batch=3, kv_heads=2, key_mask="per batch row"),
    Case("key mask per head, window", _one(150, 150, (20, 0)), batch=2, kv_heads=2, key_mask="per head"),
    Case("skip-softmax", _one(128, 1024), batch=2, kv_heads=2, skip=True),
    _BASIC._replace(name="head dims 192 and 128", head_dim=192, value_dim=128),
    _BASIC._replace(name="repeatable gradients", deterministic=True),
)


# Beyond 88 from zero, the exponential of a score that is not shifted, or of padding that is not masked, overflows.
_LOW, _HIGH = -180.0, 180.0
# Of 128 tokens: none, the whole of each smaller tile, and one to either side of the ends and of the middle.
_REMAINDERS = (0, 1, 16, 32, 63, 64, 65, 96, 127)


def _far_scores() -> Iterator[Case]:
    small = Case("", (), heads=2, kv_heads=1, score_level=_LOW)
    for length in (64, *(128 + remainder for remainder in _REMAINDERS)):
        yield small._replace(name=f"low scores, {length} tokens", blocks=_one(length, length))
        yield small._replace(name=f"low scores, {length} tokens, causal", blocks=_one(length, length, CAUSAL))
    for length in (128, 192, 255):
        yield small._replace(name=f"high scores, {length} tokens", blocks=_one(length, length), score_level=_HIGH)
    yield small._replace(name="low scores, one row", blocks=_one(1, 192))
    yield small._replace(name="low scores, one key", blocks=_one(192, 1))
    yield small._replace(name="low scores, gaps", blocks=_with_gaps(FULL))
    yield small._replace(name="low scores, window", blocks=_one(192, 192, (40, 0)))
    yield small._replace(name="low scores, key mask", blocks=_one(64, 192), batch=2, key_mask="per batch row")


def _non_finite() -> Iterator[Case]:
    # Few keys fit no vector register of a CPU. For one row, a GPU kernel may share out the keys and merge the parts.
    for shape, blocks in (("3 keys", _one(20, 3)), ("300 keys", _one(70, 300)), ("one row", _one(1, 2048))):
        small = Case("", blocks, batch=3, heads=2, kv_heads=1)
        yield small._replace(name=f"keys of -inf, {shape}", vanishing_keys="-inf")
        yield small._replace(name=f"keys that overflow, {shape}", vanishing_keys="lowest")
        for poison in (Poison("k", math.nan), Poison("k", math.inf), Poison("v", math.nan), Poison("v", math.inf)):
            yield small._replace(name=f"{poison.value} in {poison.tensor}, {shape}", poison=poison)
    yield small._replace(name="nan in k, one key", blocks=_one(20, 1), poison=Poison("k", math.nan))


def cases_for(capabilities: Capabilities, device_type: str, arch: int | None) -> list[Case]:
    """Every case that `capabilities` claim.

    Kernels may compile anew for each dtype and head dim, so most of those get one case.
    """
    wanted = (torch.bfloat16, torch.float32) if device_type == "cpu" else (torch.bfloat16,)
    thorough = tuple(dtype for dtype in wanted if dtype in capabilities.dtypes) or capabilities.dtypes[:1]
    every_case = (*_CASES, *_narrow(capabilities), *_far_scores(), *_non_finite())
    cases = [case._replace(dtype=dtype) for dtype in thorough for case in every_case]
    cases += [_BASIC._replace(dtype=dtype) for dtype in capabilities.dtypes if dtype not in thorough]
    if capabilities.head_dims is not None and _BASIC.head_dim not in capabilities.head_dims:
        cases = [_at_other_head_dim(case, max(capabilities.head_dims)) for case in cases]
    return [
        case
        for case in cases
        if case.features in capabilities.features_at(arch, case.head_dim, case.heads != case.kv_heads)
        and _takes_blocks(capabilities, case.blocks)
        and _takes_keys(capabilities, case)
        and _takes_dims(capabilities, case, arch)
    ]


def _narrow(capabilities: Capabilities) -> Iterator[Case]:
    """A kernel that takes a range of head dims pads 40. One with a list has a build for each, of which 64 is usual."""
    dim = 40 if isinstance(capabilities.head_dims, range | None) else 64
    yield _BASIC._replace(name=f"head dim {dim}", head_dim=dim, value_dim=dim)


def _at_other_head_dim(case: Case, dim: int) -> Case:
    """For a build that lacks the usual one. A case that is about its head dim stays as it is."""
    return case._replace(head_dim=dim, value_dim=dim) if case.head_dim == _BASIC.head_dim else case


def _takes_blocks(capabilities: Capabilities, blocks: tuple[Block, ...]) -> bool:
    batching, square_causal = capabilities.rules.batching, capabilities.rules.square_causal
    if square_causal and any(block.band == CAUSAL and block.rows != block.keys for block in blocks):
        return False
    if batching == "single":
        return len(blocks) == 1
    return batching == "any" or len({block.band for block in blocks}) == 1


def _takes_keys(capabilities: Capabilities, case: Case) -> bool:
    most = capabilities.most_vanishing_keys
    return case.vanishing_keys is None or most is None or case.blocks[-1].k_stop <= most


def _takes_dims(capabilities: Capabilities, case: Case, arch: int | None) -> bool:
    def allows(allowed: Container | None, value: object) -> bool:
        return allowed is None or value in allowed

    if case.head_dim == case.value_dim:
        return allows(capabilities.head_dims, case.head_dim)
    dims = case.head_dim, case.value_dim
    return allows(capabilities.mixed_head_dims, dims) and allows(capabilities.mixed_head_dims_archs, arch)
