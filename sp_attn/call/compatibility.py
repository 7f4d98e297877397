"""Which features cannot be combined, whatever the kernel. What a kernel lacks is in `backends.select`."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from sp_attn.errors import UnsupportedError


class Trait(Enum):
    RING = auto()  # K/V come in parts: ring, gather, or a hybrid of several teams
    HYBRID = auto()
    SKIP_SOFTMAX = auto()
    SPARSE = auto()
    QUANTIZATION = auto()
    QUANTIZED_KERNEL = auto()
    CACHE = auto()
    CUDNN = auto()  # asked for by name
    GRADIENTS = auto()
    MASK = auto()
    DROPOUT = auto()
    KEY_MASK = auto()
    DOCUMENTS = auto()
    WINDOW = auto()
    KV_LAYOUT = auto()
    CAUSAL = auto()
    SOFTCAP = auto()
    SINKS = auto()
    RETURN_LSE = auto()
    UNEQUAL_HEAD_DIMS = auto()


class Conflict(NamedTuple):
    traits: frozenset[Trait]
    message: str


def _conflict(a: Trait, b: Trait, message: str) -> Conflict:
    return Conflict(frozenset((a, b)), message)


_NOT_WITH_SPARSE = {
    Trait.CAUSAL: "causal",
    Trait.WINDOW: "window_size",
    Trait.MASK: "mask",
    Trait.DROPOUT: "dropout_p",
    Trait.KEY_MASK: "key_mask",
    Trait.DOCUMENTS: "cu_seqlens",
    Trait.SOFTCAP: "softcap",
    Trait.SINKS: "sinks",
    Trait.SKIP_SOFTMAX: "skip_softmax",
    Trait.RETURN_LSE: "return_lse",
    Trait.UNEQUAL_HEAD_DIMS: "a value head dim other than q's",
    Trait.CACHE: "cache",
}
_NOT_WITH_CACHE = {
    Trait.GRADIENTS: "gradients: it keeps no graph. Call it under torch.no_grad(), or train without a cache.",
    Trait.DROPOUT: "dropout_p, which is for training. Call eval() on the module first.",
    Trait.DOCUMENTS: "cu_seqlens. Give each sequence a batch row of its own, and pad with key_mask.",
    Trait.KV_LAYOUT: "kv_layout: `layout` describes the new tokens. For cross-attention, keep k and v yourself.",
    Trait.SKIP_SOFTMAX: "skip_softmax, which must see all keys in order. Use one or the other.",
    Trait.CUDNN: "backend='cudnn', which would plan anew for every length. Use backend='auto'.",
}
_NOT_WITH_QUANTIZATION = {
    Trait.GRADIENTS: "gradients: it has no backward. Call it under torch.no_grad(), or train without quantization.",
    Trait.DROPOUT: "dropout_p, which is for training. Drop one of them.",
    Trait.SPARSE: "video sparse attention (sparse): rounding would change which tiles it keeps. Use one or the other.",
}

CONFLICTS = (
    *(
        _conflict(
            Trait.SPARSE,
            trait,
            "video sparse attention (sparse) cannot run under ring sequence parallelism (strategy 'ring', 'gather' or "
            "'hybrid'): each head chooses among all key tiles. Use strategy='ulysses' or 'auto'.",
        )
        for trait in (Trait.RING, Trait.HYBRID)
    ),
    *(
        _conflict(
            Trait.SPARSE,
            trait,
            f"video sparse attention (sparse) does not support {name}. Drop that, or use dense attention.",
        )
        for trait, name in _NOT_WITH_SPARSE.items()
    ),
    *(_conflict(Trait.CACHE, trait, f"cache cannot be used with {why}") for trait, why in _NOT_WITH_CACHE.items()),
    *(
        _conflict(Trait.QUANTIZATION, trait, f"quantization cannot be used with {why}")
        for trait, why in _NOT_WITH_QUANTIZATION.items()
    ),
    _conflict(
        Trait.SKIP_SOFTMAX,
        Trait.QUANTIZED_KERNEL,
        "skip_softmax has no 8-bit kernel. Use Quantization(exchange=...) alone beside it, or drop skip_softmax.",
    ),
    _conflict(
        Trait.SKIP_SOFTMAX,
        Trait.RING,
        "skip_softmax cannot run under ring sequence parallelism (strategy 'ring', 'gather', or 'hybrid' with a "
        "ring): what it skips depends on seeing all keys in order. Use strategy='ulysses' or 'auto'.",
    ),
    _conflict(
        Trait.SKIP_SOFTMAX,
        Trait.GRADIENTS,
        "skip_softmax has no backward, but the inputs require gradients. Call it under torch.no_grad(), or train "
        "without skip_softmax.",
    ),
    _conflict(
        Trait.SKIP_SOFTMAX,
        Trait.KEY_MASK,
        "skip_softmax does not support attn_mask (key_mask): its kernels take no mask. Drop the masked keys "
        "before the call, or run it without skip_softmax.",
    ),
    _conflict(
        Trait.SKIP_SOFTMAX,
        Trait.DOCUMENTS,
        "skip_softmax does not support cu_seqlens: its factor is defined by one key length. Attend to each "
        "document in a call of its own, or without skip_softmax.",
    ),
    *(
        _conflict(Trait.SKIP_SOFTMAX, trait, f"skip_softmax does not support {name}. Use one or the other.")
        for trait, name in ((Trait.WINDOW, "window_size"), (Trait.MASK, "mask"), (Trait.DROPOUT, "dropout_p"))
    ),
    _conflict(
        Trait.DOCUMENTS,
        Trait.KV_LAYOUT,
        "cu_seqlens cannot be used with kv_layout: its boundaries cut queries and keys alike. Shard both with "
        "one layout and omit kv_layout.",
    ),
)


def conflict(traits: Collection[Trait]) -> str | None:
    """Why these traits cannot be combined, if they cannot."""
    return next((rule.message for rule in CONFLICTS if rule.traits.issubset(traits)), None)


def refuse_conflicts(traits: Collection[Trait]) -> None:
    if message := conflict(traits):
        raise UnsupportedError(message)
