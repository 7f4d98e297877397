"""Generate an image or a video with the transformer's tokens split over all ranks.

    torchrun --nproc-per-node 2 examples/diffusion.py
    torchrun --nproc-per-node 8 examples/diffusion.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers --output cat.gif

Without a model it runs a tiny Wan with random weights, which needs no download and paints noise.
"""

import argparse
import inspect
import os
from datetime import timedelta
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
import transformers

from sp_attn import SkipSoftmax
from sp_attn.integrations.diffusers import parallelize

TINY_SIZES = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 3}


def tiny_pipeline() -> diffusers.WanPipeline:
    torch.manual_seed(0)  # the same weights on every rank
    text = transformers.UMT5Config(vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=3, attention_head_dim=64, text_dim=32, ffn_dim=32, num_layers=2
        ).eval(),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a pipeline's model id or folder")
    parser.add_argument("--prompt", default="A cat walks along a garden wall")
    parser.add_argument("--output", type=Path, help="a file for the image, or a .gif for a video")
    parser.add_argument("--height", type=int)
    parser.add_argument("--width", type=int)
    parser.add_argument("--frames", type=int, dest="num_frames")
    parser.add_argument("--steps", type=int, dest="num_inference_steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategy", default="auto", choices=("auto", "ulysses", "ring", "gather"))
    parser.add_argument("--skip-threshold", type=float, help="turn on skip-softmax with this threshold")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(timeout=timedelta(minutes=30))  # a checkpoint may take long to load
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    sizes = {name: value for name in TINY_SIZES if (value := getattr(arguments, name)) is not None}
    if arguments.model is None:
        pipeline, sizes = tiny_pipeline(), TINY_SIZES | sizes
        if dtype != pipeline.dtype:
            pipeline.to(dtype)
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(arguments.model, dtype=dtype)
    is_video = "num_frames" in inspect.signature(pipeline.__call__).parameters
    if "num_frames" in sizes and not is_video:
        raise SystemExit(f"{type(pipeline).__name__} makes images; drop --frames")
    if is_video and arguments.output and arguments.output.suffix != ".gif":
        raise SystemExit(f"{type(pipeline).__name__} makes videos; give --output a name that ends in .gif")
    pipeline.to(device).set_progress_bar_config(disable=dist.get_rank() > 0)

    skip = None if arguments.skip_threshold is None else SkipSoftmax(threshold=arguments.skip_threshold)
    parallelize(pipeline, strategy=arguments.strategy, skip_softmax=skip)
    generator = torch.Generator().manual_seed(arguments.seed)  # the same noise on every rank
    result = pipeline(prompt=arguments.prompt, generator=generator, output_type="pil", **sizes)

    if dist.get_rank() == 0:
        first, *rest = result.frames[0] if is_video else result.images[:1]
        print(f"{1 + len(rest)} frame(s) of {first.width} x {first.height} on {dist.get_world_size()} rank(s)")
        if arguments.output:
            animation = {"save_all": True, "append_images": rest, "duration": 60, "loop": 0} if rest else {}
            first.save(arguments.output, **animation)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
