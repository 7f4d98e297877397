"""How each model of diffusers that we know is split, and what its context-parallel plan leaves unsaid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple

LATENTS, TEXT = "latents", "text"  # the streams: sequences that are split separately


class Way(Enum):
    """How a forward is spread over the ranks."""

    PLANNED = "split by its plan"  # hooks cut and join plain tensors where a `_cp_plan` says
    TRACKED = "split by tracking its tokens"  # the blocks get tensors that know which tokens they hold
    ATTENTION_ONLY = "split in attention only"
    WHOLE = "not split"  # what `verify` compares with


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
    way: Way = Way.PLANNED

    # Where tracking starts. A model with a plan needs it too, under a cache that looks at the tokens.
    blocks: tuple[str, ...] = ("blocks", "transformer_blocks", "single_transformer_blocks")  # lists in the model
    token_dim: int = 1

    refused_arguments: tuple[str, ...] = ()
    unbatched: tuple[str, ...] = ()  # arguments whose first dimension is not the batch, though its size may be

    # For a plan.
    layers: str = "*"  # a pattern of the attention modules whose keys are split; the others stay local
    order: tuple[str, ...] | None = None  # of the streams in those modules' sequence; None if unknown
    timestep_unit: float | None = None  # the scheduler's timestep when the model is given 1
    text: tuple[str | int, ...] = ("encoder_hidden_states", "encoder_hidden_states_mask", "txt_ids")  # of the cuts
    cuts: tuple[Cut, ...] = ()  # added to the plan's, or in place of the one with the same path and name
    uncut: tuple[str, ...] = ()  # arguments of the model that the plan splits and we do not
    mask_holder: str | None = None  # the dict argument whose "attention_mask" reaches attention whole
    takes_video_sparse: bool = False
    plan_fits: Callable[[Mapping[str, Any]], bool] | None = None  # by the config; where it does not, tokens are tracked
    against_any_plan: str | None = None  # why none can be exact

    def blocks_in(self, model: Any) -> list[Any]:
        lists = (reduce(lambda owner, name: getattr(owner, name, ()), path.split("."), model) for path in self.blocks)
        return [block for blocks in lists for block in blocks or ()]


def _helios_plan_fits(config: Mapping[str, Any]) -> bool:
    """It covers 40 blocks. And with is_amplify_history, the history's keys are found by counting tokens."""
    return config["num_layers"] <= 40 and not config["is_amplify_history"]


def _tracked(names: str, **differences: Any) -> dict[str, Family]:
    return dict.fromkeys(names.split(), Family(Way.TRACKED, **differences))


OWN_PLAN = Family()  # a plan that the user wrote, of which nothing more is known

_TIMESTEP_PER_TOKEN = Cut("", "timestep", 1, ndim=2, broadcasts=True)
_RESIDUALS = Cut("", "controlnet_block_samples", -2, broadcasts=True)
_IDS = (Cut("", "img_ids", -2), Cut("", "txt_ids", -2))  # with or without a batch dimension

_CROSS_ATTENDING = Family(layers="*blocks.*.attn1", order=(LATENTS,), timestep_unit=1, cuts=(_TIMESTEP_PER_TOKEN,))
_TEXT_FIRST = Family(layers="*transformer_blocks.*", order=(TEXT, LATENTS), timestep_unit=1000)
_FLUX = replace(_TEXT_FIRST, cuts=_IDS, mask_holder="joint_attention_kwargs")
# A forward has several times, which run from 0 up.
_PACKED = Family(layers="transformer_blocks.*", order=(LATENTS,), unbatched=("timestep",))

FAMILIES = {
    "WanTransformer3DModel": replace(_CROSS_ATTENDING, takes_video_sparse=True),
    "ChronoEditTransformer3DModel": _CROSS_ATTENDING,
    "LTXVideoTransformer3DModel": replace(_CROSS_ATTENDING, uncut=("encoder_hidden_states", "encoder_attention_mask")),
    "HeliosTransformer3DModel": Family(
        layers="blocks.*.attn1", order=(LATENTS,), timestep_unit=1, plan_fits=_helios_plan_fits
    ),
    # Output 1 of its `pos_embed` is the text's rotary table.
    "QwenImageTransformer2DModel": replace(_TEXT_FIRST, text=(*_TEXT_FIRST.text, 1), cuts=(_RESIDUALS,)),
    "FluxTransformer2DModel": replace(
        _FLUX, cuts=(*_IDS, _RESIDUALS, _RESIDUALS._replace(name="controlnet_single_block_samples"))
    ),
    "Flux2Transformer2DModel": replace(_FLUX, refused_arguments=("kv_cache_mode",)),
    "PAN2Transformer3DModel": Family(
        layers="transformer_blocks.*",
        order=(LATENTS, TEXT),
        timestep_unit=1,
        uncut=("encoder_hidden_states",),  # until the text refiner is done with it
        cuts=(Cut("transformer_blocks.0", "encoder_hidden_states", 1),),
    ),
    "MiniMaxH3Transformer3DModel": _PACKED,
    "MiniMaxH3ImageTransformer2DModel": _PACKED,
    **_tracked(
        """
        AllegroTransformer3DModel AnyFlowTransformer3DModel BriaFiboTransformer2DModel BriaTransformer2DModel
        ChromaTransformer2DModel CogVideoXTransformer3DModel CogView3PlusTransformer2DModel CogView4Transformer2DModel
        ConsisIDTransformer3DModel CosmosTransformer3DModel DiTTransformer2DModel EasyAnimateTransformer3DModel
        GlmImageTransformer2DModel HunyuanDiT2DModel HunyuanImageTransformer2DModel
        HunyuanVideo15Transformer3DModel HunyuanVideoFramepackTransformer3DModel HunyuanVideoTransformer3DModel
        Krea2Transformer2DModel LongCatAudioDiTTransformer LongCatImageTransformer2DModel
        MiniMaxMusic3Transformer1DModel MochiTransformer3DModel MotifVideoTransformer3DModel OvisImageTransformer2DModel
        PixArtTransformer2DModel PRXTransformer2DModel QwenImage21Transformer2DModel SanaWMLTX2RefinerTransformer3DModel
        SD3Transformer2DModel SkyReelsV2Transformer3DModel StableAudio3DiTModel StableAudioDiTModel
        """
    ),
    **_tracked(
        """
        AceStepTransformer1DModel BriaFibo2Transformer2DModel Ideogram4Transformer2DModel Lumina2Transformer2DModel
        LuminaNextDiT2DModel OmniGenTransformer2DModel ZImageTransformer2DModel
        """,
        blocks=("noise_refiner", "layers"),
    ),
    **_tracked("AuraFlowTransformer2DModel", blocks=("joint_transformer_blocks", "single_transformer_blocks")),
    **_tracked("ErnieImageTransformer2DModel", blocks=("layers",), token_dim=0),
    **_tracked("Flux3Transformer2DModel", blocks=("mode_blocks.image", "single_transformer_blocks")),
    **_tracked("HiDreamImageTransformer2DModel", blocks=("double_stream_blocks", "single_stream_blocks")),
    **_tracked("JoyImageEditPlusTransformer3DModel JoyImageEditTransformer3DModel", blocks=("double_blocks",)),
    **_tracked(
        "Kandinsky5Transformer3DModel Kandinsky6Transformer3DModel",
        blocks=("visual_transformer_blocks",),
        refused_arguments=("sparse_params",),
    ),
    **_tracked("KandinskyS2VTransformer3DModel", blocks=("visual_transformer_blocks",), token_dim=0),
    **_tracked("WanVACETransformer3DModel", blocks=("vace_blocks", "blocks")),
    **_tracked("LTX2VideoTransformer3DModel", against_any_plan="its audio attends to all of the video"),
    **_tracked("WanAnimateTransformer3DModel", against_any_plan="its face adapter divides its tokens into frames"),
    "WanAnimate2Transformer3DModel": Family(
        Way.ATTENTION_ONLY, against_any_plan="its attention rotates and packs tokens by their place on one rank"
    ),
}
