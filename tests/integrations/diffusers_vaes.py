"""Tiny random VAEs with tiling on, and latents that fill several tiles, the last of each row in part."""

import diffusers
import torch

_IMAGE = {"latent_channels": 4, "block_out_channels": (8, 8), "norm_num_groups": 2, "sample_size": 8}
_IMAGE |= {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_WAN = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
_FOUR_LEVELS = {"latent_channels": 4, "block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
_LTX = {"latent_channels": 4, "block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5, "patch_size": 1}


def _tiles(size, stride=None):
    sizes = {"tile_sample_min_height": size, "tile_sample_min_width": size}
    return sizes | ({"tile_sample_stride_height": stride, "tile_sample_stride_width": stride} if stride else {})


# The config, the arguments of `enable_tiling`, and the latents' frames (None for an image).
_VAES = {
    "AutoencoderKL": (_IMAGE, {}, None),
    "AutoencoderKLFlux2": (_IMAGE, {}, None),
    "AutoencoderDC": (
        {"latent_channels": 4, "attention_head_dim": 2}
        | {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
        | {f"{side}_layers_per_block": (1, 1) for side in ("encoder", "decoder")}
        | {f"{side}_qkv_multiscales": ((), ()) for side in ("encoder", "decoder")},
        _tiles(8, 6),
        None,
    ),
    "AutoencoderKLHunyuanImage": (
        {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": (32, 32)}
        | {"layers_per_block": 1, "spatial_compression_ratio": 2, "sample_size": 8},
        {},
        None,
    ),
    "AutoencoderKLWan": (_WAN, _tiles(32, 24), 2),
    "AutoencoderKLQwenImage": (_WAN, _tiles(32, 24), 1),
    "AutoencoderKLHunyuanVideo": (_FOUR_LEVELS, _tiles(32, 24), 2),
    "AutoencoderKLHunyuanVideo15": (
        {"latent_channels": 4, "block_out_channels": (16, 16, 16), "layers_per_block": 1}
        | {"spatial_compression_ratio": 4, "temporal_compression_ratio": 2},
        _tiles(16) | {"tile_latent_min_height": 4, "tile_latent_min_width": 4},
        2,
    ),
    "AutoencoderKLLTXVideo": (
        _LTX | {"decoder_block_out_channels": (8,) * 4, "decoder_layers_per_block": (1,) * 5},
        _tiles(32, 24),
        2,
    ),
    "AutoencoderKLLTX2Video": (
        _LTX
        | {"decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4}
        | {"spatial_compression_ratio": 8, "decoder_spatial_padding_mode": "zeros"},
        _tiles(32, 24),
        2,
    ),
    "AutoencoderKLCogVideoX": (_FOUR_LEVELS | {"sample_height": 96, "sample_width": 80}, {}, 5),
    "AutoencoderKLMochi": (
        {"latent_channels": 4, "layers_per_block": (1,) * 5}
        | {f"{side}_block_out_channels": (32,) * 4 for side in ("encoder", "decoder")},
        _tiles(32, 24),
        2,
    ),
}


def tiled(name):
    config, tiles, frames = _VAES[name]
    torch.manual_seed(0)
    vae = getattr(diffusers, name)(**config).eval()
    vae.enable_tiling(**tiles)
    return vae, torch.randn(1, 4, *([frames] if frames else []), 7, 8)
