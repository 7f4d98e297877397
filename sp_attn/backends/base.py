"""What a backend is: a kernel with two functions, and a table of what it can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.plan.geometry.blocks import Block, BlockRules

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
    SKIP_SOFTMAX = auto()
    VIDEO_SPARSE = auto()
    BACKWARD = auto()
    DETERMINISTIC_BACKWARD = auto()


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
    deterministic_head_dims: Collection[int] | None = None  # where DETERMINISTIC_BACKWARD holds; None: all
    sparse_head_dims: Collection[int] | None = None  # where VIDEO_SPARSE holds; None: all
    sparse_dtypes: Collection[torch.dtype] | None = None  # likewise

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


class Kernel(ABC):
    """One planned kernel call. It is built once and run many times, so tables belong in the constructor.

    `blocks` obey the backend's `BlockRules` and index the tensors passed in, from the first row and key to
    the last. No tensor is empty. Inputs are strided views that must not be written; their last dimension is
    dense, and where the head dims are multiples of 8 every row is 16-byte aligned.

    q [batch, rows, heads, head_dim]; k [batch, keys, kv_heads, head_dim]; v [batch, keys, kv_heads, value_dim]
    key_mask: None, or bool [batch, 1 or heads, keys]; masked slots of k and v may hold NaN
    """

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        self.blocks = blocks
        self.params = params

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return new tensors: out [batch, rows, heads, value_dim] and the LSE [batch, heads, rows].

        The LSE is a natural log in fp32 (fp64 for fp64 input). A row that sees no key has out 0, LSE -inf.
        """

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return new tensors: these blocks' share of dq, dk and dv, zero for unseen rows and keys.

        `out` and `lse` (finite, strided) are those of the whole attention, not of these blocks alone.
        """
        raise NotImplementedError(f"{type(self).__name__} is forward-only")


def _always_present(declared: Capabilities) -> Capabilities:
    return declared


@dataclass(frozen=True, eq=False)
class Backend:
    """One build of a kernel library. Several may share a `name`; the first that can run a call serves it."""

    name: str  # what users pass as `backend`
    label: str  # what tells it from others of that name
    capabilities: Capabilities
    kernel: Callable[[tuple[Block, ...], KernelParams], Kernel]
    # Imports the library and returns what this build of it can do; raises ImportError if it is unusable.
    probe: Callable[[Capabilities], Capabilities] = _always_present
    install: str = ""
    ran_on: str | None = None  # hardware that has passed the conformance suite
