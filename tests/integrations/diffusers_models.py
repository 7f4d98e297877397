"""Tiny random diffusers models, their inputs, and references that share no code with sp_attn."""

import copy
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from diffusers.models.transformers.transformer_flux import FluxAttention
from torch import nn

from sp_attn.bench.world import init_world
from tests import sparse_oracle
from tests.backends.test_skip_rule import SCALE, one_head

WIDTH = 16  # of the text's embeddings
_HEADS = {"num_attention_heads": 3, "attention_head_dim": 12, "num_layers": 2}
_WAN = {**_HEADS, "in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 24}
_FLUX = {**_HEADS, "in_channels": 16, "num_single_layers": 2, "joint_attention_dim": WIDTH}
_MINIMAX = {
    **{**_HEADS, "hidden_size": 24, "num_refiner_layers": 1, "ffn_dim": 24, "in_channels": 4, "text_dim": WIDTH},
    **{"freq_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 16, "rope_freq_dim": 2},
}
_CONFIGS = {
    "qwen": (
        "QwenImageTransformer2DModel",
        {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 16, "patch_size": 2, "in_channels": 16}
        | {"out_channels": 4, "joint_attention_dim": WIDTH, "axes_dims_rope": (8, 4, 4)},
    ),
    "wan": ("WanTransformer3DModel", _WAN),
    "flux": ("FluxTransformer2DModel", {**_FLUX, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 4)}),
    "flux2": ("Flux2Transformer2DModel", {**_FLUX, "axes_dims_rope": (4, 4, 4), "guidance_embeds": False}),
    "chronoedit": ("ChronoEditTransformer3DModel", _WAN),
    "helios": ("HeliosTransformer3DModel", {**_WAN, "rope_dim": (4, 4, 4)}),
    "ltx": (
        "LTXVideoTransformer3DModel",
        {**_HEADS, "in_channels": 16, "out_channels": 16, "cross_attention_dim": 36, "caption_channels": WIDTH},
    ),
    "pan2": (
        "PAN2Transformer3DModel",
        {**_HEADS, "in_channels": 4, "out_channels": 4, "num_refiner_layers": 1, "text_embed_dim": WIDTH}
        | {"rope_axes_dim": (4, 4, 4)},
    ),
    "minimax": ("MiniMaxH3Transformer3DModel", {**_MINIMAX, "audio_in_channels": 4}),
    "minimax_image": ("MiniMaxH3ImageTransformer2DModel", {**_MINIMAX, "num_pdd_heads": 2}),
}
KINDS = (*_CONFIGS, "own_plan")


class OwnPlan(nn.Module):
    """A user's model, of which only its plan is known."""

    _cp_plan = {  # noqa: RUF012
        "": {name: ContextParallelInput(1, 3) for name in ("hidden_states", "encoder_hidden_states")},
        "out": ContextParallelOutput(1, 3),
    }

    def __init__(self):
        super().__init__()
        self.attn = FluxAttention(WIDTH, dim_head=8, out_dim=WIDTH, added_kv_proj_dim=WIDTH)
        self.out = nn.Linear(WIDTH, 4)

    def forward(self, hidden_states, encoder_hidden_states):
        return (self.out(self.attn(hidden_states, encoder_hidden_states)[0]),)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_exact(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)


def join_world(pytestconfig):
    """Once per launch, whichever files it runs: a second process group would find the first one's addresses."""
    if not torch.distributed.is_initialized():
        pytestconfig.add_cleanup(torch.distributed.destroy_process_group)
        pytestconfig.add_cleanup(torch.distributed.barrier)
    return init_world(timeout_s=180)


def build(kind, seed=0, **config):
    """The same weights on every rank, and at every call."""
    return copy.deepcopy(_built(kind, seed, tuple(config.items())))


@cache
def _built(kind, seed, config):
    torch.manual_seed(seed)
    if kind == "own_plan":
        return OwnPlan()
    name, defaults = _CONFIGS[kind]
    return getattr(diffusers, name)(**defaults | dict(config)).eval()


def drawing(seed):
    return partial(torch.randn, generator=torch.Generator().manual_seed(seed))


def inputs(kind, grid=(1, 3, 5), text=7, batch=2, seed=0):
    """For `grid` tokens of latents."""
    draw, (frames, height, width) = drawing(seed), grid
    tokens = frames * height * width
    packed, video = draw(batch, tokens, 16), draw(batch, 4, frames, 2 * height, 2 * width)
    prompt, half = {"encoder_hidden_states": draw(batch, text, WIDTH)}, torch.full((batch,), 0.5)
    ids = {"img_ids": torch.cartesian_prod(*map(torch.arange, grid)).float(), "txt_ids": draw(text, 3)}
    if kind.startswith("minimax"):
        audio = 3 if kind == "minimax" else 0
        length = text + audio + tokens
        places = torch.arange(length).split([text, audio, tokens])
        sequence = {"timestep_indices": torch.arange(length) % 2, "token_tags": torch.arange(length) % 3}
        sequence |= {"position_ids": draw(length, 3), "text_indices": places[0], "timestep": torch.tensor([0.2, 0.7])}
        if audio:
            sequence |= {"audio_hidden_states": draw(batch, audio, 4), "audio_indices": places[1]}
        own = {"video_indices": places[2]} if audio else {"image_indices": places[2], "pdd_step_index": 1}
        return {"hidden_states": packed, **prompt, **sequence, **own}
    own = {
        "qwen": {"timestep": half, "img_shapes": [[grid]] * batch},
        "flux": {"timestep": half, "pooled_projections": draw(batch, 8), **ids},
        "flux2": {"timestep": half, **ids},
        "ltx": {"timestep": 1000 * draw(batch, tokens).sigmoid(), "encoder_attention_mask": draw(batch, text) > -0.5}
        | {"num_frames": frames, "height": height, "width": width},
        "own_plan": {},
    }.get(kind, {"hidden_states": video, "timestep": 1000 * half})
    if kind == "helios":
        own["latents_history_short"] = video[:, :, :1] * 2
        own["indices_latents_history_short"] = torch.full((batch, 1), 9)
    return {"hidden_states": packed, **prompt, **own}


def text_mask(*rows):
    return torch.tensor([[mark == "x" for mark in row] for row in rows])


def pipeline(kind, *transformers, scheduler=None, **config):
    """Without text encoders or a VAE, so it takes embeddings and returns latents."""
    parts = dict(zip(("transformer", "transformer_2"), transformers or [build(kind)], strict=False))
    parts |= dict.fromkeys(("vae", "text_encoder", "tokenizer"))
    if kind == "flux":
        parts |= dict.fromkeys(("text_encoder_2", "tokenizer_2"))
    if "transformer_2" in parts:
        config["boundary_ratio"] = 0.5
    name = {"wan": "WanPipeline", "flux": "FluxPipeline", "qwen": "QwenImagePipeline"}[kind]
    made = getattr(diffusers, name)(
        **parts, **config, scheduler=scheduler or diffusers.FlowMatchEulerDiscreteScheduler()
    )
    made.set_progress_bar_config(disable=True)
    return made


def denoise(pipe, grid=(1, 3, 5), steps=4, seed=0, output_type="latent", **arguments):
    draw = drawing(1)
    arguments |= {"prompt_embeds": draw(1, 7, WIDTH), "height": 16 * grid[1], "width": 16 * grid[2]}
    if isinstance(pipe, diffusers.WanPipeline):
        arguments |= {"num_frames": 4 * grid[0] - 3, "negative_prompt_embeds": draw(1, 5, WIDTH)}
    elif isinstance(pipe, diffusers.FluxPipeline):
        arguments["pooled_prompt_embeds"] = draw(1, 8)
    else:
        arguments["prompt_embeds_mask"] = text_mask("xx.xx..")
    weight = next(pipe.transformer.parameters())
    for name, x in arguments.items():
        if torch.is_tensor(x) and weight.is_cuda:
            arguments[name] = x.to(weight if x.is_floating_point() else weight.device)
    generator = torch.Generator().manual_seed(seed)
    return pipe(**arguments, num_inference_steps=steps, generator=generator, output_type=output_type)[0]


@contextmanager
def attention_replaced(models, replacement):
    """In unparallelized `models` (by name), `replacement(layer's name, its input, q, k, v)` stands in for SDPA.

    Its tensors are [batch, tokens, heads, dim]. Where it returns None, SDPA runs.
    """
    sdpa, running = nn.functional.scaled_dot_product_attention, []

    def enter(name, module, args, kwargs):
        running[:] = name, args[0] if args else kwargs["hidden_states"]

    def attend(query, key, value, **rest):
        out = replacement(*running, *(x.transpose(1, 2) for x in (query, key, value)))
        return sdpa(query, key, value, **rest) if out is None else out.to(query).transpose(1, 2)

    with ExitStack() as stack:
        for prefix, model in models.items():
            for name, module in model.named_modules(prefix=prefix):
                if hasattr(module, "processor"):
                    stack.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
        stack.enter_context(mock.patch.object(nn.functional, "scaled_dot_product_attention", attend))
        yield


def skipping_attention(q, k, v, threshold):
    """The output under the skip rule, and the number of tiles that it drops."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    out, dropped = torch.empty_like(q), 0
    q = q * q.shape[3] ** -0.5 / SCALE
    for row in range(len(q)):
        for head in range(q.shape[2]):
            out[row, :, head], _, counts = one_head(*(x[row, :, head] for x in (q, k, v)), threshold, causal=False)
            dropped += counts["dropped"]
    return out, dropped


def with_gates(model, place="blocks.{}"):
    """As a model that was trained for video sparse attention."""
    torch.manual_seed(1)
    for index, block in enumerate(model.blocks):
        width = block.attn1.to_q.in_features
        model.get_submodule(place.format(index)).to_gate_compress = nn.Linear(width, width)
    return model


def sparse_reference(model, grid, tile, topk):
    """Inside, an unparallelized Wan's self-attention follows the definition of video sparse attention."""

    def attend(name, hidden, q, k, v):
        if not name.endswith("attn1"):
            return None
        owners = (model.get_submodule(path) for path in (name, name.removesuffix(".attn1")))
        projection = next((owner.to_gate_compress for owner in owners if hasattr(owner, "to_gate_compress")), None)
        gate = torch.zeros_like(q) if projection is None else projection(hidden).view(q.shape)
        return sparse_oracle.raster_attention(*(x.cpu() for x in (q, k, v, gate)), grid, tile, topk)

    return attention_replaced({"": model}, attend)
