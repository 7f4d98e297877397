"""Tiny vision-language models, and prompts for them as their processors would make."""

import inspect
from functools import cache

import torch
import transformers

from benchmarks.sweep.language_models import build_class

IMAGE, VIDEO, START, END = 120, 121, 122, 123

_TEXT = {"num_hidden_layers": 2, "eos_token_id": None}
_WINDOWS = {**_TEXT, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN = {**_IDS, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_QWEN_TOWER = {"depth": 2, "patch_size": 2, "out_hidden_size": 64}
_SQUARE_TOWER = {"num_hidden_layers": 2, "image_size": 4, "patch_size": 2}
CONFIGS = {
    "Qwen2_5_VL": {
        **_QWEN,
        "text_config": {**_TEXT, **_QWEN_ROPE},
        "vision_config": {**_QWEN_TOWER, "window_size": 8, "fullatt_block_indexes": [1]},
    },
    "Qwen3VL": {
        **_QWEN,
        "text_config": {**_TEXT, **_QWEN_ROPE},
        "vision_config": {**_QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    },
    "Qwen3_5": {
        **_QWEN,
        "text_config": {**_TEXT, "layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {**_QWEN_TOWER, "num_position_embeddings": 16},
    },
    "Gemma3": {
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
        "text_config": _WINDOWS,
        "vision_config": {**_SQUARE_TOWER, "vision_use_head": False},
    },
    "Gemma4": {
        **_IDS,
        "text_config": {**_WINDOWS, "use_bidirectional_attention": "vision"},
        "vision_config": {"num_hidden_layers": 1, "patch_size": 2, "pooling_kernel_size": 2},
    },
    "Llava": {"image_token_index": IMAGE, "text_config": _TEXT, "vision_config": _SQUARE_TOWER},
}


def build(family, **text_changes):
    changes = {**CONFIGS[family], "text_config": {**CONFIGS[family]["text_config"], **text_changes}}
    model_class = getattr(transformers, f"{family}ForConditionalGeneration")
    if family == "Gemma4":  # its default config has no tower
        return build_class(model_class, changes, model_class.config_class(vision_config={}))
    return build_class(model_class, changes)


built = cache(build)


def prompts(family, *rows, frames=0):
    """A row lists the lengths of its texts, with an image between each two. The last row may end in a video."""
    generator = torch.Generator().manual_seed(0)

    def text(length):
        return torch.randint(3, 100, (length,), generator=generator).tolist()

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    sequences = [text(first) for first, *_ in rows]
    for sequence, (_, *lengths) in zip(sequences, rows, strict=True):
        for length in lengths:
            sequence += [START, *[IMAGE] * 4, END, *text(length)]
    if frames:  # Qwen3 sets each frame apart
        runs = [4] * frames if family.startswith("Qwen3") else [4 * frames]
        sequences[-1] += [token for run in runs for token in (START, *[VIDEO] * run, END)] + text(3)
    longest, images = max(map(len, sequences)), sum(len(row) - 1 for row in rows)
    ids = torch.tensor([[0] * (longest - len(sequence)) + sequence for sequence in sequences])
    kinds = (ids == IMAGE) + 2 * (ids == VIDEO)

    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if family.startswith("Qwen"):
        inputs |= {"mm_token_type_ids": kinds, "pixel_values": noise(16 * images, 24)}
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 8]]).repeat(images, 1)[:images]
        if frames:
            inputs |= {"pixel_values_videos": noise(16 * frames, 24), "video_grid_thw": torch.tensor([[frames, 4, 4]])}
    elif family == "Gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(images, 1, 1)
        inputs |= {"mm_token_type_ids": kinds, "pixel_values": noise(images, 16, 12), "image_position_ids": places}
        if frames:
            video = {
                "pixel_values_videos": noise(frames, 16, 12),
                "video_position_ids": places[:1].repeat(frames, 1, 1),
            }
            if "num_frames_per_video" in inspect.signature(transformers.Gemma4Model.forward).parameters:
                inputs |= {**video, "num_frames_per_video": torch.tensor([frames])}
            else:  # older releases have an axis of videos
                inputs |= {name: x.unsqueeze(0) for name, x in video.items()}
    else:
        inputs["pixel_values"] = noise(images, 3, 4, 4)
        if family == "Gemma3":
            inputs["token_type_ids"] = kinds
    return inputs
