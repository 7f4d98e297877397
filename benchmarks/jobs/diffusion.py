"""Diffusion jobs: one step of a transformer, and a whole video."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import diffusers
import torch

from benchmarks.jobs.contest import ANY_SETTING, DIFFUSERS, ONE_GPU, OURS, Contender, Stage, twin_of
from benchmarks.replay.timing import graph_capturer
from sp_attn.bench.instruments import Call
from sp_attn.integrations.diffusers import decoding, parallelize

_TEXT_TOKENS, _TEXT_WIDTH = 512, 4096
_TINY = {"num_attention_heads": 8}
_TINY_GRID = (1, 4, 4)


class Transformer(NamedTuple):
    kind: str
    config: dict[str, Any]
    layers: dict[str, int]
    grid: tuple[int, int, int]  # of tokens: frames, rows and columns
    inputs: Callable[[Stage, int, int, int], dict[str, Any]]
    own_degrees: dict[str, int]  # for diffusers' context parallelism, whose Ulysses degree must divide the heads

    def build(self, stage: Stage) -> Any:
        layers = {name: stage.layers or (count if stage.on_gpu else 1) for name, count in self.layers.items()}
        return _with_random_weights(self.kind, self.config | layers | ({} if stage.on_gpu else _TINY), stage)


def _with_random_weights(kind: str, config: dict[str, Any], stage: Stage) -> Any:
    torch.set_default_dtype(stage.dtype)
    try:
        with stage.device:
            return getattr(diffusers, kind)(**config).eval().requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)


def _flux_inputs(stage: Stage, frames: int, rows: int, columns: int) -> dict[str, Any]:
    ids = torch.cartesian_prod(*map(torch.arange, (frames, rows, columns)))
    return {
        "hidden_states": stage.randn(1, len(ids), 64),
        "encoder_hidden_states": stage.randn(1, _TEXT_TOKENS, _TEXT_WIDTH),
        "pooled_projections": stage.randn(1, 768),
        "timestep": stage.randn(1).sigmoid(),
        "img_ids": ids.to(stage.device, stage.dtype),
        "txt_ids": stage.randn(_TEXT_TOKENS, 3).zero_(),
    }


def _wan_inputs(stage: Stage, frames: int, rows: int, columns: int) -> dict[str, Any]:
    return {
        "hidden_states": stage.randn(1, 16, frames, 2 * rows, 2 * columns),
        "encoder_hidden_states": stage.randn(1, _TEXT_TOKENS, _TEXT_WIDTH),
        "timestep": torch.tensor([500], device=stage.device),
    }


FLUX = Transformer(
    kind="FluxTransformer2DModel",
    config={},
    layers={"num_layers": 19, "num_single_layers": 38},
    grid=(1, 64, 64),
    inputs=_flux_inputs,
    own_degrees={"ulysses_degree": 8},
)
WAN_SMALL = Transformer(
    kind="WanTransformer3DModel",
    config={"num_attention_heads": 12, "ffn_dim": 8960},
    layers={"num_layers": 30},
    grid=(21, 30, 52),
    inputs=_wan_inputs,
    own_degrees={"ulysses_degree": 4, "ring_degree": 2},
)
WAN_LARGE = WAN_SMALL._replace(
    config={"num_attention_heads": 40, "ffn_dim": 13824},
    layers={"num_layers": 3},  # of 40
    grid=(21, 45, 80),
    own_degrees={"ulysses_degree": 8},
)


def one_step(transformer: Transformer, stage: Stage) -> Iterator[Contender]:
    stock = transformer.build(stage)
    inputs = transformer.inputs(stage, *(transformer.grid if stage.on_gpu else _TINY_GRID))
    capture = graph_capturer() if stage.on_gpu else None

    def step_of(model: Any, compiled: bool) -> Call:
        if compiled:
            model.compile_repeated_blocks(dynamic=False)
        return partial(torch.no_grad()(model), **inputs, return_dict=False)

    def stock_steps(name: str, model: Any, compiled: bool) -> Iterator[Contender]:
        step = step_of(model, compiled)
        yield Contender(_setting(compiled, False), name, step)
        if capture:  # stock models have no switch for it
            yield Contender(_setting(compiled, True), name, capture(step))

    for compiled in stage.graph_choices:
        yield from stock_steps(ONE_GPU, twin_of(stock), compiled)
        for graphs in stage.graph_choices:
            ours = parallelize(twin_of(stock), cuda_graphs=graphs)
            yield Contender(_setting(compiled, graphs), OURS, step_of(ours, compiled))
    for compiled in stage.graph_choices if stage.on_gpu else ():  # diffusers' own needs an accelerator
        try:
            theirs = with_own_parallelism(twin_of(stock), transformer.own_degrees)
            for contender in stock_steps(DIFFUSERS, theirs, compiled):
                contender.call()
                yield contender
        except Exception as error:  # a peer's failure is a result
            print(f"{DIFFUSERS} failed with compiled={compiled}: {error!r:.500}", file=sys.stderr)


def with_own_parallelism(model: Any, degrees: dict[str, int]) -> Any:
    for processor in model.attn_processors.values():
        processor._attention_backend = "_native_cudnn"  # `set_attention_backend` would reach the other contenders too
    model.enable_parallelism(config=diffusers.ContextParallelConfig(**degrees))
    return model


def _setting(compiled: bool, graphs: bool) -> str:
    return " and ".join(["compiled blocks"] * compiled + ["CUDA graphs"] * graphs) or "eager"


# Arguments of `enable_tiling`. The second cuts 480 x 832 pixels into one tile a rank.
TILINGS: dict[str, dict[str, int]] = {
    "stock tiles": {},
    "8 tiles": {
        **{"tile_sample_min_height": 272, "tile_sample_stride_height": 240},
        **{"tile_sample_min_width": 240, "tile_sample_stride_width": 208},
    },
}


def whole_video(stage: Stage) -> Iterator[Contender]:
    """Four steps without guidance, as distilled models take, and the VAE. One GPU does better without tiles."""
    stock = WAN_SMALL.build(stage)
    vae = _with_random_weights("AutoencoderKLWan", {} if stage.on_gpu else {"base_dim": 2, "num_res_blocks": 1}, stage)
    height, width, frames = (480, 832, 81) if stage.on_gpu else (16, 288, 1)
    text = stage.randn(1, _TEXT_TOKENS, _TEXT_WIDTH)

    def pipeline() -> Any:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
        parts = {"transformer": twin_of(stock), "vae": twin_of(vae), "scheduler": scheduler}
        built = diffusers.WanPipeline(tokenizer=None, text_encoder=None, **parts)
        built.set_progress_bar_config(disable=True)
        if stage.on_gpu:
            built.transformer.compile_repeated_blocks(dynamic=False)
        return built

    def video(pipe: Any) -> Any:
        sizes = {"height": height, "width": width, "num_frames": frames}
        with patch.object(decoding, "everyone_comes", return_value=True):  # the other ranks exist only in replay
            return pipe(prompt_embeds=text, **sizes, num_inference_steps=4, guidance_scale=1.0, output_type="pt")

    yield Contender(ANY_SETTING, ONE_GPU, partial(video, pipeline()))
    for setting, tiling in TILINGS.items():
        ours = parallelize(pipeline(), cuda_graphs=stage.on_gpu)
        ours.vae.enable_tiling(**tiling)
        yield Contender(setting, OURS, partial(video, ours))
