"""Which features cannot be combined, whatever the kernel. What a kernel lacks is in `backends.select`."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from sp_attn.errors import UnsupportedError


class Trait(Enum):
    RING = auto()  # K/V come in parts: ring, gather, or a hybrid of several teams
    SKIP_SOFTMAX = auto()
    GRADIENTS = auto()
    KEY_MASK = auto()
    DOCUMENTS = auto()
    WINDOW = auto()
    KV_LAYOUT = auto()


class Conflict(NamedTuple):
    traits: frozenset[Trait]
    message: str


def _conflict(a: Trait, b: Trait, message: str) -> Conflict:
    return Conflict(frozenset((a, b)), message)


CONFLICTS = (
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
    _conflict(
        Trait.SKIP_SOFTMAX,
        Trait.WINDOW,
        "skip_softmax does not support window_size. Use one or the other.",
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
