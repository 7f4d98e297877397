"""What a backend is: a kernel with two functions, and a table of what it can do."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sp_attn.kernels.pairs import Pairs
from sp_attn.plan.geometry.blocks import Block, BlockRules
from sp_attn.plan.rounding import Rounding

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
FLASH_HEAD_DIMS = range(8, 257, 8)


class Feature(Flag):
    """What a call may need beyond full or causal attention over packed documents, which every kernel has."""

    NONE = 0
    WINDOW = auto()  # bands other than full and causal
    SOFTCAP = auto()
    KEY_MASK = auto()  # on full blocks
    BANDED_KEY_MASK = auto()  # on causal and windowed blocks too
    PATTERN = auto()  # of a `Mask` whose outline does not tell all
    DROPOUT = auto()
    SKIP_SOFTMAX = auto()
    VIDEO_SPARSE = auto()
    BACKWARD = auto()
    DETERMINISTIC_BACKWARD = auto()
    FP8_BY_HEAD = auto()  # q, k and v in FP8, with one scale for each head
    FP8_BY_ROW = auto()  # with a scale for each row of q and k
    INT8 = auto()  # likewise, with q and k in INT8


EIGHT_BIT_FEATURES = Feature.FP8_BY_HEAD | Feature.FP8_BY_ROW | Feature.INT8


class Gap(NamedTuple):
    """Calls for which a kernel lacks a feature that it otherwise has: those that meet all of the conditions."""

    feature: Feature
    archs: Collection[int] | None = None  # None: on every GPU
    head_dims: Collection[int] | None = None  # the query's; None: at all of them
    grouped_heads: bool = False  # only with fewer KV heads than query heads

    def applies(self, arch: int | None, head_dim: int, grouped_heads: bool) -> bool:
        return (
            (self.archs is None or arch in self.archs)
            and (self.head_dims is None or head_dim in self.head_dims)
            and (grouped_heads or not self.grouped_heads)
        )


@dataclass(frozen=True)
class Capabilities:
    devices: tuple[str, ...]  # torch device types
    dtypes: tuple[torch.dtype, ...]
    features: Feature
    rules: BlockRules
    archs: Collection[int] | None = None  # CUDA compute capabilities, 90 for 9.0; None: any
    head_dims: Collection[int] | None = None  # with equal query and value dims; None: any
    mixed_head_dims: Collection[tuple[int, int]] | None = ()  # unequal (query, value) dims; None: any
    mixed_head_dims_archs: Collection[int] | None = None  # where those run; None: on all of `archs`
    gaps: tuple[Gap, ...] = ()
    follows_deterministic_switch: bool = False  # its backward repeats under `torch.use_deterministic_algorithms`
    most_vanishing_keys: int | None = None  # a longer run of keys that score -inf may give NaN; None: no limit
    sparse_head_dims: Collection[int] | None = None  # where VIDEO_SPARSE holds; None: all
    sparse_dtypes: Collection[torch.dtype] | None = None  # likewise

    def features_at(self, arch: int | None, head_dim: int, grouped_heads: bool) -> Feature:
        features = self.features
        for gap in self.gaps:
            if gap.applies(arch, head_dim, grouped_heads):
                features &= ~gap.feature
        return features

    @property
    def dtypes_for_sparse(self) -> tuple[torch.dtype, ...]:
        return tuple(dtype for dtype in self.dtypes if dtype in (self.sparse_dtypes or self.dtypes))


class KernelParams(NamedTuple):
    """What stays the same each time a planned kernel call runs."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    softcap: float = 0.0
    deterministic: bool = False
    skip_threshold: float | None = None  # skip-softmax's factor over the whole key length; None: dense
    sm_margin: int = 0  # SMs to leave to a transfer in flight; a hint that never changes a result
    rounding: Rounding | None = None

    @property
    def is_rounded(self) -> bool:
        """Whether the kernel gets q, k and v in 8 bits."""
        return self.rounding is not None and self.rounding.kernel is not None


class Kernel(ABC):
    """One planned kernel call. It is built once and run many times, so tables belong in the constructor.

    `blocks` obey the backend's `BlockRules` and index the tensors passed in, from the first row and key to
    the last. No tensor is empty. Inputs are strided views that must not be written; their last dimension is
    dense, and where the head dims are multiples of 8 every row is 16-byte aligned.

    q [batch, rows, heads, head_dim]; k [batch, keys, kv_heads, head_dim]; v [batch, keys, kv_heads, value_dim]
    key_mask: None, or bool [batch, 1 or heads, keys]; masked slots of k and v may hold NaN

    If `params.is_rounded`, they are bytes in the rows of `params.rounding`, and the output is left without V's scale.
    """

    pairs: Pairs | None = None  # a kernel that declares PATTERN or DROPOUT applies these
    head_scales: tuple[Tensor, Tensor] | None = None  # of q and k under FP8_BY_HEAD, each fp32 [batch, kv_heads]

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        self.blocks = blocks
        self.params = params

    def with_pairs(self, pairs: Pairs | None) -> Self:
        """For one run, since they change from run to run. The tables are shared."""
        kernel = copy.copy(self)
        kernel.pairs = pairs
        return kernel

    def with_head_scales(self, head_scales: tuple[Tensor, Tensor]) -> Self:
        """For one run, like `with_pairs`."""
        kernel = copy.copy(self)
        kernel.head_scales = head_scales
        return kernel

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return new tensors: out [batch, rows, heads, value_dim] and the LSE [batch, heads, rows].

        The LSE is a natural log in fp32 (fp64 for fp64 input). A row that sees no key, or only scores of -inf,
        has out 0 and LSE -inf. A row with a score of NaN or +inf has NaN in out, whatever its LSE.
        """

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return new tensors: these blocks' share of dq, dk and dv, zero for unseen rows and keys.

        `out` and `lse` (finite, strided) are those of the whole attention, not of these blocks alone.
        """
        raise NotImplementedError(f"{type(self).__name__} is forward-only")


KernelFactory = Callable[[tuple[Block, ...], KernelParams], Kernel]


def require_version(library: str, installed: str, oldest: str) -> None:
    """For probes."""
    from packaging.version import Version

    if Version(installed) < Version(oldest):
        raise ImportError(f"{library} {installed} is too old; {oldest} or later is needed")


def _always_present(declared: Capabilities) -> Capabilities:
    return declared


@dataclass(frozen=True, eq=False)
class Backend:
    """One build of a kernel library. Several may share a `name`; the first that can run a call serves it."""

    name: str  # what users pass as `backend`
    label: str  # what tells it from others of that name
    capabilities: Capabilities
    kernel: KernelFactory
    # Imports the library and returns what this build of it can do; raises ImportError if it is unusable.
    probe: Callable[[Capabilities], Capabilities] = _always_present
    install: str = ""
    ran_on: str | None = None  # hardware that has passed the conformance suite
