"""What a model's context-parallel plan leaves unsaid, for each model of diffusers that we know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

LATENTS, TEXT = "latents", "text"  # the streams: sequences that are split separately


class Cut(NamedTuple):
    """A tensor of which each rank keeps its own tokens."""

    path: str  # of a module; "" is the model, and "*" every member of a list
    name: str | int  # an argument's name, or an output's index
    dim: int
    ndim: int | None = None  # a tensor with another number of dimensions has no tokens, and stays whole
    element: int | None = None  # of a list; None is all of them
    broadcasts: bool = False  # one token may stand for all


class Join(NamedTuple):
    """An output that is made whole again."""

    path: str
    position: int
    dim: int


@dataclass(frozen=True)
class Family:
    layers: str = "*"  # a pattern of the attention modules whose keys are split; the others stay local
    order: tuple[str, ...] | None = None  # of the streams in those modules' sequence; None if unknown
    timestep_unit: float | None = None  # the scheduler's timestep when the model is given 1
    text: tuple[str | int, ...] = ("encoder_hidden_states", "encoder_hidden_states_mask", "txt_ids")  # of the cuts
    cuts: tuple[Cut, ...] = ()  # added to the plan's, or in place of the one with the same path and name
    uncut: tuple[str, ...] = ()  # arguments of the model that the plan splits and we do not
    mask_holder: str | None = None  # the dict argument whose "attention_mask" reaches attention whole
    refused_arguments: tuple[str, ...] = ()
    takes_video_sparse: bool = False
    objection: Callable[[Mapping[str, Any]], str | None] = lambda config: None


def _helios_objection(config: Mapping[str, Any]) -> str | None:
    if config["is_amplify_history"]:
        return "with is_amplify_history, it finds the history's keys by counting the tokens on one rank"
    return "its plan covers 40 blocks only" if config["num_layers"] > 40 else None


_TIMESTEP_PER_TOKEN = Cut("", "timestep", 1, ndim=2, broadcasts=True)
_RESIDUALS = Cut("", "controlnet_block_samples", -2, broadcasts=True)
_IDS = (Cut("", "img_ids", -2), Cut("", "txt_ids", -2))  # with or without a batch dimension

_CROSS_ATTENDING = Family("*blocks.*.attn1", (LATENTS,), timestep_unit=1, cuts=(_TIMESTEP_PER_TOKEN,))
_TEXT_FIRST = Family("*transformer_blocks.*", (TEXT, LATENTS), timestep_unit=1000)
_FLUX = replace(_TEXT_FIRST, cuts=_IDS, mask_holder="joint_attention_kwargs")
_PACKED = Family("transformer_blocks.*", (LATENTS,))  # a forward has several times, which run from 0 up

FAMILIES = {
    "WanTransformer3DModel": replace(_CROSS_ATTENDING, takes_video_sparse=True),
    "ChronoEditTransformer3DModel": _CROSS_ATTENDING,
    "LTXVideoTransformer3DModel": replace(_CROSS_ATTENDING, uncut=("encoder_hidden_states", "encoder_attention_mask")),
    "HeliosTransformer3DModel": Family("blocks.*.attn1", (LATENTS,), timestep_unit=1, objection=_helios_objection),
    # Output 1 of its `pos_embed` is the text's rotary table.
    "QwenImageTransformer2DModel": replace(_TEXT_FIRST, text=(*_TEXT_FIRST.text, 1), cuts=(_RESIDUALS,)),
    "FluxTransformer2DModel": replace(
        _FLUX, cuts=(*_IDS, _RESIDUALS, _RESIDUALS._replace(name="controlnet_single_block_samples"))
    ),
    "Flux2Transformer2DModel": replace(_FLUX, refused_arguments=("kv_cache_mode",)),
    "PAN2Transformer3DModel": Family(
        *("transformer_blocks.*", (LATENTS, TEXT)),
        timestep_unit=1,
        uncut=("encoder_hidden_states",),  # until the text refiner is done with it
        cuts=(Cut("transformer_blocks.0", "encoder_hidden_states", 1),),
    ),
    "MiniMaxH3Transformer3DModel": _PACKED,
    "MiniMaxH3ImageTransformer2DModel": _PACKED,
    "LTX2VideoTransformer3DModel": Family(
        objection=lambda config: "its plan does not cover the attention between audio and video"
    ),
    "WanAnimateTransformer3DModel": Family(
        objection=lambda config: "its face adapter divides the tokens that it is given into frames"
    ),
    "WanAnimate2Transformer3DModel": Family(
        objection=lambda config: "its attention rotates and packs tokens by their place on one rank"
    ),
}
