"""The conformance suite's cases, chosen from what a backend says it can do."""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

import torch

from sp_attn.backends.base import Capabilities, Feature
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block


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

    @property
    def title(self) -> str:
        return f"{self.name} [{str(self.dtype).removeprefix('torch.')}]"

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


def cases_for(capabilities: Capabilities, device_type: str, arch: int | None) -> list[Case]:
    """Every case that `capabilities` claim.

    Kernels may compile anew for each dtype and head dim, so most of those get one case.
    """
    wanted = (torch.bfloat16, torch.float32) if device_type == "cpu" else (torch.bfloat16,)
    thorough = tuple(dtype for dtype in wanted if dtype in capabilities.dtypes) or capabilities.dtypes[:1]
    cases = [case._replace(dtype=dtype) for dtype in thorough for case in (*_CASES, *_narrow(capabilities))]
    cases += [_BASIC._replace(dtype=dtype) for dtype in capabilities.dtypes if dtype not in thorough]
    return [
        case
        for case in cases
        if case.features in capabilities.features
        and _takes_blocks(capabilities, case.blocks)
        and _takes_dims(capabilities, case, arch)
    ]


def _narrow(capabilities: Capabilities) -> Iterator[Case]:
    for dim in (40, 64):
        if capabilities.head_dims is None or dim in capabilities.head_dims:
            yield _BASIC._replace(name=f"head dim {dim}", head_dim=dim, value_dim=dim)
            return


def _takes_blocks(capabilities: Capabilities, blocks: tuple[Block, ...]) -> bool:
    batching, square_causal = capabilities.rules.batching, capabilities.rules.square_causal
    if square_causal and any(block.band == CAUSAL and block.rows != block.keys for block in blocks):
        return False
    if batching == "single":
        return len(blocks) == 1
    return batching == "any" or len({block.band for block in blocks}) == 1


def _takes_dims(capabilities: Capabilities, case: Case, arch: int | None) -> bool:
    def allows(allowed: Container | None, value: object) -> bool:
        return allowed is None or value in allowed

    if case.deterministic and not allows(capabilities.deterministic_head_dims, case.head_dim):
        return False
    if case.head_dim == case.value_dim:
        return allows(capabilities.head_dims, case.head_dim)
    dims = case.head_dim, case.value_dim
    return allows(capabilities.mixed_head_dims, dims) and allows(capabilities.mixed_head_dims_archs, arch)
