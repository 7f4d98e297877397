"""The sizes and inputs of the tiny models in `diffusion_models.py`. Widths are 32, in two heads."""

from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from torch import Tensor

draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))


def twice(*shape: int) -> Tensor:
    return draw(shape).expand(2, *shape).clone()


def each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


def grid(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes))


def rotary(tokens: int, width: int = 16) -> tuple[Tensor, Tensor]:
    angles = draw(tokens, width // 2).repeat_interleave(2, dim=1)
    return angles.cos(), angles.sin()


# For every constructor that has a parameter of the name.
CONFIG = {
    **each("num_attention_heads num_heads n_heads n_kv_heads dit_heads num_cross_attention_heads nheads", 2),
    **each("num_layers num_hidden_layers n_layers depth dit_depth num_visual_blocks num_mmdit_layers nlayers", 2),
    **each("num_single_layers num_single_dit_layers num_refiner_layers n_refiner_layers num_text_blocks", 1),
    **each("num_key_value_heads num_kv_heads num_key_value_attention_heads", 1),
    **each("attention_head_dim head_dim cross_attention_head_dim", 16),
    **each("hidden_size dim model_dim dit_dim embed_dim caption_projection_dim cross_attention_dim", 32),
    **each("intermediate_size ffn_dim ff_dim ffn_hidden_size ff_inner_dim", 48),
    **each("in_channels out_channels in_visual_dim out_visual_dim", 4),
    **each("joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim context_in_dim in_text_dim", 16),
    **each("time_embed_dim time_dim freq_dim condition_dim pooled_projection_dim in_text_dim2 multiple_of", 16),
    **each("axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim_list rope_dim", (4, 6, 6)),
    **{"sample_size": 14, "norm_num_groups": 2},
}

TEXT, POOLED = draw(2, 7, 16), draw(2, 16)
KEPT = torch.arange(7) < torch.tensor([[4], [7]])
IMAGE, VIDEO, TOKENS, PIXELS = twice(4, 14, 14), twice(4, 2, 10, 10), twice(49, 4), twice(4, 7, 7)
FRACTION = torch.tensor([0.5, 0.5])

# For every forward that has a parameter of the name.
INPUTS = {
    "hidden_states": VIDEO,
    "encoder_hidden_states": TEXT,
    "timestep": torch.tensor([500.0, 500.0]),
    **each("encoder_attention_mask encoder_hidden_states_mask", KEPT),
    "pooled_projections": POOLED,
    **each("original_size target_size crop_coords", torch.tensor([[14.0, 14.0]] * 2)),
}


class Case(NamedTuple):
    config: dict[str, Any]
    inputs: dict[str, Any]


def case(latents: Any, config: dict[str, Any] | None = None, /, **inputs: Any) -> Case:
    return Case(config or {}, inputs if latents is None else {"hidden_states": latents, **inputs})


_WIDE_TEXT = draw(2, 7, 32)
_IDS = {"img_ids": grid(1, 7, 7).float(), "txt_ids": draw(7, 3), "timestep": FRACTION}
_FOUR_IDS = {"img_ids": grid(1, 1, 7, 7).float(), "txt_ids": draw(7, 4), "timestep": FRACTION}
_FOUR_AXES = {"axes_dims_rope": (4, 4, 4, 4)}
_SHAPES = {"img_shapes": [[(1, 7, 7)]] * 2, "timestep": FRACTION}
_FRAMES_FIRST = VIDEO.transpose(1, 2)
_COGVIDEO = {"sample_width": 10, "sample_height": 10, "sample_frames": 5, "max_text_seq_length": 7}
_ROTARY = {"use_rotary_positional_embeddings": True}
_GUIDED = {"guidance": FRACTION * 7}
_ROPE_POS = [torch.arange(2), torch.arange(5), torch.arange(5)]
_CHANNELS_LAST = VIDEO.movedim(1, -1)
_LTX_GRID = {"num_frames": 2, "height": 5, "width": 5}
_LTX2 = {
    **{"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2},
    **{"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16},
}
_MINIMAX = {"time_embed_hidden_dim": 16, "rope_freq_dim": 2}
_ONE_SAMPLE = {"encoder_hidden_states": TEXT[:1], "pooled_projections": POOLED[:1], "timestep": torch.tensor([500.0])}
_ANYFLOW = each("timestep r_timestep", torch.tensor([[500.0, 300.0]] * 2))


def _packed(audio: int) -> dict[str, Any]:
    """MiniMax-H3's sequence: text, audio, and 49 tokens of latents."""
    places = torch.arange(7 + audio + 49)
    text, sound, latents = places.split([7, audio, 49])
    common = {"timestep_indices": places % 2, "token_tags": places % 3, "position_ids": draw(len(places), 3)}
    common |= {"text_indices": text, "timestep": torch.tensor([0.2, 0.7])}
    if audio:
        return common | {"audio_hidden_states": twice(audio, 4), "audio_indices": sound, "video_indices": latents}
    return common | {"image_indices": latents, "pdd_step_index": 1}


CASES = {
    "AceStepTransformer1DModel": case(
        twice(98, 4),
        {"in_channels": 12, "audio_acoustic_hidden_dim": 4, "sliding_window": 8, "encoder_hidden_size": 16},
        **each("timestep timestep_r", FRACTION),
        context_latents=draw(2, 98, 8),
    ),
    "AllegroTransformer3DModel": case(VIDEO, {"sample_height": 10, "sample_width": 10, "sample_frames": 2}),
    "AnyFlowFARTransformer3DModel": case(
        twice(2, 4, 8, 20), {"chunk_partition": (1, 1)}, **_ANYFLOW, chunk_partition=[1, 1]
    ),
    "AnyFlowTransformer3DModel": case(_FRAMES_FIRST, **_ANYFLOW),
    "AuraFlowTransformer2DModel": case(IMAGE, {"pos_embed_max_size": 81}),
    "BriaFibo2Transformer2DModel": case(
        IMAGE,
        {"injection_layer_ids": (1,), "perceiver_num_layers": 1, "min_num_gist_tokens": 2, "max_num_gist_tokens": 4}
        | {"gist_step": 2, "gist_min_text_len": 4, "gist_max_text_len": 7},
        encoder_hidden_states=draw(2, 2, 7, 16),
        timestep=FRACTION,
    ),
    "BriaFiboTransformer2DModel": case(
        TOKENS, {"text_encoder_dim": 16, "pooled_projection_dim": None}, **_IDS, text_encoder_layers=[TEXT] * 3
    ),
    "BriaTransformer2DModel": case(TOKENS, **_IDS),
    "ChromaTransformer2DModel": case(
        TOKENS,
        {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1},
        **_IDS,
        attention_mask=torch.cat([KEPT, torch.ones(2, 49)], dim=1),
    ),
    "ChronoEditTransformer3DModel": case(VIDEO),
    "CogVideoXTransformer3DModel": case(_FRAMES_FIRST, _COGVIDEO | _ROTARY, image_rotary_emb=rotary(50)),
    "CogView3PlusTransformer2DModel": case(IMAGE, {"pos_embed_max_size": 8}),
    "CogView4Transformer2DModel": case(IMAGE, {"rope_axes_dim": (16, 16)}, attention_mask=KEPT),
    "ConsisIDTransformer3DModel": case(_FRAMES_FIRST, _COGVIDEO | _ROTARY, image_rotary_emb=rotary(50)),
    "Cosmos3OmniTransformer": case(
        None,
        {"latent_channel": 4, "patch_latent_dim": 16, "vocab_size": 9, "rope_axes_dim": (4, 2, 2), "dtype": "float32"},
        **each("input_ids text_indexes", torch.arange(7)),
        **each("vision_sequence_indexes vision_mse_loss_indexes", torch.arange(7, 57)),
        **{"position_ids": torch.arange(57).expand(3, 57), "und_len": 7, "sequence_length": 57},
        **{"vision_tokens": [VIDEO[:1]], "vision_token_shapes": [(2, 5, 5)]},
        **{"vision_timesteps": torch.full((50,), 500.0), "vision_noisy_frame_indexes": [torch.arange(2)]},
    ),
    "CosmosTransformer3DModel": case(
        VIDEO, {"adaln_lora_dim": 4, "max_size": (4, 16, 16), "concat_padding_mask": False}, fps=24
    ),
    "DiTTransformer2DModel": case(IMAGE, class_labels=torch.tensor([1, 2])),
    "DreamLiteTransformer2DModel": case(PIXELS, {"cross_attention_dim": 16, "num_kv_heads": 2}),
    "EasyAnimateTransformer3DModel": case(VIDEO, {"patch_size": 2, "mmdit_layers": 1}),
    "ErnieImageTransformer2DModel": case(PIXELS, {"text_in_dim": 16}, text_bth=TEXT, text_lens=KEPT.sum(1)),
    "Flux2Transformer2DModel": case(TOKENS, _FOUR_AXES, **_FOUR_IDS, **_GUIDED),
    "Flux3Transformer2DModel": case(TOKENS, _FOUR_AXES | {"cond_in_channels": 4}, **_FOUR_IDS),
    "FluxTransformer2DModel": case(TOKENS, **_IDS),
    "GlmImageTransformer2DModel": case(
        IMAGE,
        {"prior_vq_quantizer_codebook_size": 49},
        prior_token_id=torch.arange(49).expand(2, 49),
        prior_token_drop=torch.zeros(2, 49, dtype=torch.bool),
    ),
    "HeliosTransformer3DModel": case(
        VIDEO, latents_history_short=draw(2, 4, 1, 10, 10), indices_latents_history_short=torch.full((2, 1), 9)
    ),
    "HiDreamImageTransformer2DModel": case(
        IMAGE,
        {"patch_size": 2, "caption_channels": [16, 16], "text_emb_dim": 16, "max_resolution": (14, 14)}
        | {"llama_layers": (0, 1, 1), "axes_dims_rope": (8, 4, 4)},
        **{"timesteps": FRACTION, "encoder_hidden_states_t5": TEXT, "pooled_embeds": POOLED},
        encoder_hidden_states_llama3=draw(2, 2, 3, 16),
    ),
    "HunyuanDiT2DModel": case(
        IMAGE,
        {"patch_size": 2, "cross_attention_dim": 16, "cross_attention_dim_t5": 16, "text_len": 7, "text_len_t5": 7}
        | {"use_style_cond_and_image_meta_size": False},
        **each("text_embedding_mask text_embedding_mask_t5", KEPT),
        encoder_hidden_states_t5=TEXT,
        image_rotary_emb=rotary(49),
    ),
    "HunyuanImageTransformer2DModel": case(PIXELS, {"rope_axes_dim": (8, 8)}),
    "HunyuanVideo15Transformer3DModel": case(
        twice(4, 2, 5, 5),
        {"text_embed_2_dim": 16, "image_embed_dim": 16},
        **{"encoder_hidden_states_2": draw(2, 2, 16), "encoder_attention_mask_2": KEPT[:, 3:5]},
        image_embeds=draw(2, 2, 16),
    ),
    "HunyuanVideoFramepackTransformer3DModel": case(
        VIDEO,
        {"has_image_proj": True, "image_proj_dim": 16, "has_clean_x_embedder": True},
        **_GUIDED,
        **{"image_embeds": draw(2, 2, 16), "indices_latents": torch.arange(2)},
        **{"latents_clean": draw(2, 4, 1, 10, 10), "indices_latents_clean": torch.tensor([3])},
        **{"latents_history_2x": draw(2, 4, 2, 10, 10), "indices_latents_history_2x": torch.arange(2)},
        **{"latents_history_4x": draw(2, 4, 4, 10, 10), "indices_latents_history_4x": torch.arange(4)},
    ),
    "HunyuanVideoTransformer3DModel": case(VIDEO, **_GUIDED),
    "Ideogram4Transformer2DModel": case(
        twice(56, 4),
        {"adaln_dim": 16, "llm_features_dim": 16, "mrope_section": (4, 2, 2)},
        **{"encoder_hidden_states": draw(2, 56, 16), "timestep": FRACTION},
        position_ids=grid(1, 8, 7).expand(2, 56, 3),
        segment_ids=(torch.arange(56) >= torch.tensor([[3], [0]])).long(),
        indicator=torch.tensor([[3] * 7 + [2] * 49] * 2),
    ),
    "JoyImageEditPlusTransformer3DModel": case(twice(49, 4, 1, 2, 2), shape_list=[[(1, 7, 7)]] * 2),
    "JoyImageEditTransformer3DModel": case(VIDEO),
    "Kandinsky5Transformer3DModel": case(_CHANNELS_LAST, visual_rope_pos=_ROPE_POS, text_rope_pos=torch.arange(7)),
    "Kandinsky6SRTransformer3DModel": case(twice(2, 8, 16, 9), {"nabla_window": (1, 1, 1)}),
    "Kandinsky6Transformer3DModel": case(
        _CHANNELS_LAST, {"in_audio_dim": 4, "out_audio_dim": 4, "visual_cond": False}, audio_hidden_states=twice(4, 4)
    ),
    "KandinskyS2VTransformer3DModel": case(
        _CHANNELS_LAST[:1],
        {"in_audio_dim": 16, "num_audio_blocks": 1, "audio_inject_layers": (0,)},
        **_ONE_SAMPLE,
        **{"audio_hidden_states": draw(1, 4, 16), "audio_rope_pos": torch.arange(4), "text_rope_pos": torch.arange(7)},
        **{"visual_rope_pos": _ROPE_POS, "reference_hidden_states": draw(1, 1, 10, 10, 4)},
        reference_rope_pos=[torch.tensor([9]), *_ROPE_POS[1:]],
        memory_hidden_states=tuple(draw(1, size, 2 * size, 2 * size, 4) for size in (4, 2, 1)),
        memory_rope_pos=[[torch.arange(1)] * 3] * 3,
    ),
    "Krea2Transformer2DModel": case(
        TOKENS,
        {"text_hidden_dim": 8, "num_text_layers": 2, "text_intermediate_size": 8}
        | each("text_num_attention_heads text_num_key_value_heads num_layerwise_text_blocks", 1),
        **{"encoder_hidden_states": draw(2, 7, 2, 8), "position_ids": grid(1, 8, 7), "timestep": FRACTION},
    ),
    "LTX2VideoTransformer3DModel": case(
        twice(50, 4),
        _LTX2,
        **_LTX_GRID,
        **{"audio_hidden_states": twice(8, 4), "audio_encoder_hidden_states": TEXT, "audio_num_frames": 8},
        audio_encoder_attention_mask=KEPT,
    ),
    "LTXVideoTransformer3DModel": case(twice(50, 4), **_LTX_GRID),
    "LatteTransformer3DModel": case(
        twice(4, 4, 14, 14),
        {"patch_size": 2, "video_length": 4, "norm_type": "ada_norm_single"},
        encoder_attention_mask=None,
    ),
    "LongCatAudioDiTTransformer": case(TOKENS, {"dit_text_dim": 16, "latent_dim": 4}, timestep=FRACTION),
    "LongCatImageTransformer2DModel": case(TOKENS, **_IDS),
    "Lumina2Transformer2DModel": case(IMAGE, {"axes_lens": (16, 16, 16)}, timestep=FRACTION),
    "LuminaNextDiT2DModel": case(
        IMAGE,
        {"cross_attention_dim": 16},
        encoder_mask=KEPT,
        cross_attention_kwargs={},
        image_rotary_emb=torch.polar(torch.ones(7, 7, 8), draw(7, 7, 8)),
    ),
    "MiniMaxH3ImageTransformer2DModel": case(twice(49, 16), _MINIMAX | {"num_pdd_heads": 2}, **_packed(audio=0)),
    "MiniMaxH3Transformer3DModel": case(twice(49, 16), _MINIMAX | {"audio_in_channels": 4}, **_packed(audio=3)),
    "MiniMaxMusic3RVQDepthDecoder": case(None, {"audio_vocab_size": 9}, inputs_embeds=twice(7, 32)),
    "MiniMaxMusic3Transformer1DModel": case(
        twice(4, 49), {"rotary_dim": 8}, encoder_hidden_states=draw(2, 49, 16), timestep=FRACTION
    ),
    "MochiTransformer3DModel": case(VIDEO),
    "MotifVideoTransformer3DModel": case(VIDEO),
    "NucleusMoEImageTransformer2DModel": case(
        twice(49, 16),
        {"in_channels": 16, "num_experts": 4, "moe_intermediate_dim": 8, "capacity_factors": 2.0, "num_layers": 5}
        | {"num_key_value_heads": 2, "mlp_ratio": 6.0},
        **_SHAPES,
    ),
    "OmniGenTransformer2DModel": case(
        IMAGE,
        {"pad_token_id": 0, "vocab_size": 9, "num_key_value_heads": 2, "time_step_dim": 16}
        | {"rope_scaling": {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8}},
        **{"input_ids": torch.arange(12).view(2, 6) % 9, "input_img_latents": [], "input_image_sizes": {}},
        **{"attention_mask": torch.ones(2, 56, 56).tril(), "position_ids": torch.arange(56).expand(2, 56)},
    ),
    "OvisImageTransformer2DModel": case(TOKENS, **_IDS),
    "PAN2Transformer3DModel": case(VIDEO),
    "PRXTransformer2DModel": case(IMAGE, {"axes_dim": [8, 8]}, attention_mask=KEPT, timestep=FRACTION),
    "PixArtTransformer2DModel": case(IMAGE, {"use_additional_conditions": False}),
    "PriorTransformer": case(
        twice(16), {"embedding_dim": 16, "num_embeddings": 7}, proj_embedding=POOLED, attention_mask=KEPT
    ),
    "QwenImage21Transformer2DModel": case(
        twice(64, 4),
        img_shapes=[[(1, 8, 8)]] * 2,
        img_mask=(torch.arange(7 + 16) >= 7).expand(2, -1),
        timestep=FRACTION,
    ),
    "QwenImageTransformer2DModel": case(twice(49, 16), {"in_channels": 16}, **_SHAPES),
    "RFD4ProteinaTransformer": case(
        None,
        {"token_dim": 32, "dim_cond": 16, "pair_repr_dim": 8, "latent_dim": 4, "tri_mult_c": 8}
        | {"feats_seq": ("xt_bb_ca", "xt_local_latents"), "feats_pair_repr": ("xt_bb_ca_pair_dists",)}
        | {"feats_cond_seq": ("time_emb_bb_ca",)},
        **{"bb_ca": twice(7, 3), "local_latents": twice(7, 4), "padding_mask": KEPT},
        conditioning={"is_in_context_conditioning": torch.zeros(2, 7), "supports_local_latent": KEPT},
        **each("bb_ca_time local_latents_time", FRACTION),
    ),
    "SD3Transformer2DModel": case(IMAGE, {"pos_embed_max_size": 8, "dual_attention_layers": (0,)}),
    "SanaTransformer2DModel": case(PIXELS),
    "SanaVideoTransformer3DModel": case(VIDEO),
    "SanaWMLTX2RefinerTransformer3DModel": case(twice(50, 4), _LTX2, video_rotary_emb=rotary(50, 32)),
    "SanaWMTransformer3DModel": case(
        twice(4, 2, 5, 5),
        {"linear_head_dim": 16, "softmax_every_n": 2, "chunk_plucker_post_attn_blocks": 0},
        encoder_hidden_states=TEXT[:, None],
        timestep=torch.full((2, 1, 2), 500.0),
    ),
    "SkyReelsV2Transformer3DModel": case(twice(4, 4, 10, 10), {"num_frame_per_block": 2}),
    "StableAudio3DiTModel": case(
        twice(4, 49),
        {"io_channels": 4, "cond_token_dim": 16, "global_cond_dim": 16, "num_memory_tokens": 4, "embed_dim": 128},
        global_hidden_states=POOLED,
        timestep=FRACTION,
    ),
    "StableAudioDiTModel": case(
        twice(4, 49),
        {"global_states_input_dim": 16, "cross_attention_input_dim": 16, "cross_attention_dim": 16},
        **{"global_hidden_states": POOLED[:, None], "rotary_embedding": rotary(50, 8), "timestep": FRACTION},
    ),
    "T5FilmDecoder": case(
        None,
        {"input_dims": 4, "targets_length": 49, "d_model": 32, "d_kv": 16, "d_ff": 48},
        **{"encodings_and_masks": [(_WIDE_TEXT, KEPT)], "decoder_input_tokens": TOKENS},
        decoder_noise_time=FRACTION,
    ),
    "Transformer2DModel": case(PIXELS, {"cross_attention_dim": 16, "caption_channels": None}),
    "TransformerTemporalModel": case(
        draw(14, 4, 2, 2), {"cross_attention_dim": None}, num_frames=7, encoder_hidden_states=None, timestep=None
    ),
    "WanAnimate2Transformer3DModel": case(
        list(VIDEO),
        {"text_len": 8, "in_dim": 8, "out_dim": 4, "use_img_emb": False},
        **{"encoder_hidden_states": list(TEXT), "condition_latents": list(VIDEO * 2), "seq_len": 50},
        **{"kv_cache": WanAnimate2KVCache(2), "kv_cache_mode": "extract"},
        offset_grid_sizes=torch.tensor([[2, 5, 5]]),
    ),
    "WanAnimateTransformer3DModel": case(
        twice(12, 2, 10, 10),
        {
            "in_channels": 12,
            "latent_channels": 4,
            "image_dim": 4,
        }
        | {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_size": 8, "motion_dim": 4}
        | each("motion_style_dim motion_encoder_dim face_encoder_hidden_dim", 8)
        | {"face_encoder_num_heads": 2, "inject_face_latents_blocks": 2},
        **{"pose_hidden_states": draw(2, 4, 1, 10, 10), "face_pixel_values": draw(2, 3, 1, 8, 8)},
    ),
    "WanTransformer3DModel": case(VIDEO),
    "WanVACETransformer3DModel": case(
        VIDEO, {"vace_layers": [0, 1], "vace_in_channels": 4}, control_hidden_states=draw(2, 4, 2, 10, 10)
    ),
    "ZImageTransformer2DModel": case(
        None, {"axes_lens": (64, 16, 16)}, x=list(twice(4, 1, 22, 22)), t=FRACTION, cap_feats=[TEXT[0, :4], TEXT[1]]
    ),
}
