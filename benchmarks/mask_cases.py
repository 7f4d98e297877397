"""The masks of five kinds of model. Each is described twice: as a `Mask`, and as a rule for FlexAttention.

Whole lengths are multiples of 128, as FlexAttention prefers. The parts of a sequence are not.
"""

from collections.abc import Callable
from itertools import accumulate, cycle, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn import Mask

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # FlexAttention's mask_mod(b, h, q_idx, kv_idx)

_TOKENS = 32_768
_PREFIX = 9_000
_IMAGES = (729, 256, 1_225, 576, 2_340, 1_369, 256)
_TEXTS = (310, 45, 1_480, 620, 95)  # between the images
_FRAME, _FRAMES, _EARLIER_FRAMES = 1_560, 32, 6  # a latent frame of Wan at 480p
_DIFFUSION_BLOCK = 32
_PROMPT = 6_100
# A last answer takes the rest.
_ANSWERS = (1_210, 2_875, 640, 1_930, 3_420, 415, 1_555, 2_260, 980, 1_745, 3_050, 770, 1_385, 2_490, 1_120)


class MaskCase(NamedTuple):
    mask: Mask
    rule: Rule


def prefix_lm(scale: float, device: torch.device) -> MaskCase:
    tokens, prefix = round(_TOKENS * scale), round(_PREFIX * scale)
    slices = [((0, tokens), (0, tokens), "causal"), ((0, prefix), (0, prefix), "full")]
    return MaskCase(Mask.from_slices(slices, tokens, tokens), lambda b, h, q, k: (k <= q) | (k < prefix))


def image_spans(scale: float, device: torch.device) -> MaskCase:
    """Causal, but the tokens of an image all see each other."""
    tokens, stop, images = round(_TOKENS * scale), 0, []
    last_seen = torch.arange(tokens, dtype=torch.int32)
    for text, image in zip(cycle(_TEXTS), cycle(_IMAGES)):
        start = stop + round(text * scale)
        stop = start + round(image * scale)
        if stop > tokens:
            break
        images.append((start, stop))
        last_seen[start:stop] = stop - 1
    last_seen = last_seen.to(device)
    slices = [((0, tokens), (0, tokens), "causal"), *((image, image, "full") for image in images)]
    return MaskCase(Mask.from_slices(slices, tokens, tokens), lambda b, h, q, k: k <= last_seen[q])


def video(scale: float, device: torch.device) -> MaskCase:
    """A frame sees itself, a few earlier frames, and the first."""
    frame = round(_FRAME * scale)

    def rule(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        start = q // frame * frame
        return (k < start + frame) & ((k >= start - _EARLIER_FRAMES * frame) | (k < frame))

    return MaskCase(Mask.block_causal(_FRAMES * frame, frame, window=_EARLIER_FRAMES, sink=frame), rule)


def block_diffusion(scale: float, device: torch.device) -> MaskCase:
    """A noised text, then its clean copy. A block sees itself, and the clean blocks before it."""
    tokens = round(_TOKENS * scale)
    half = tokens // 2

    def rule(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        is_own_block = q // _DIFFUSION_BLOCK == k // _DIFFUSION_BLOCK
        clean_start = torch.where(q < half, q + half, q) // _DIFFUSION_BLOCK * _DIFFUSION_BLOCK
        return is_own_block | ((k >= half) & (k < clean_start))

    return MaskCase(Mask.from_function(rule, tokens, tokens), rule)


def shared_prompt(scale: float, device: torch.device) -> MaskCase:
    """Each answer sees the prompt and its own earlier tokens."""
    tokens, prompt = round(_TOKENS * scale), round(_PROMPT * scale)
    parts = list(pairwise([0, *accumulate(round(length * scale) for length in (_PROMPT, *_ANSWERS)), tokens]))
    part_start = torch.cat([torch.full((stop - start,), start) for start, stop in parts]).to(device, torch.int32)
    slices = [((prompt, tokens), (0, prompt), "full"), *((part, part, "causal") for part in parts)]
    mask = Mask.from_slices(slices, tokens, tokens)
    return MaskCase(mask, lambda b, h, q, k: (k <= q) & ((k < prompt) | (k >= part_start[q])))


# Each takes the factor for its lengths, and the device of the rule's tables.
CASES: dict[str, Callable[[float, torch.device], MaskCase]] = {
    "prefix-lm": prefix_lm,
    "image-spans": image_spans,
    "video": video,
    "block-diffusion": block_diffusion,
    "shared-prompt": shared_prompt,
}
