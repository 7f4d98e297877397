"""From the masks that diffusers gives to attention to key masks."""

import torch
from torch import Tensor

from sp_attn import UnsupportedError

_DROPPED = -9984  # additive masks drop a key with -10000 or less, which bf16 rounds to this


def as_bool(mask: Tensor) -> Tensor:
    """Of a whole mask, so that all ranks come to the same verdict."""
    if not mask.is_floating_point():
        return mask
    kept = mask == 0
    if not bool((kept | (mask <= _DROPPED)).all() & kept.any(-1).all()):
        raise UnsupportedError(
            "an additive attention_mask may hold only 0 (attend) and -inf (drop), and must keep a key; a bias on the "
            "scores is not supported. Pass a bool mask."
        )
    return kept


def key_mask(mask: Tensor, batch: int) -> Tensor:
    """[batch, heads or 1, keys]"""
    if mask.ndim == 2 and len(mask) in (1, batch):
        mask = mask[:, None, None]
    if mask.dtype != torch.bool or mask.ndim not in (3, 4) or mask.shape[-2] != 1:
        raise UnsupportedError(
            "a parallelized model takes only masks of keys: bool [batch, keys] or [batch, heads or 1, 1, keys]; got "
            f"{mask.dtype} {list(mask.shape)}. A mask that differs between queries is not supported."
        )
    return mask.squeeze(-2).expand(batch, -1, -1)
