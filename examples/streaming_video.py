"""Generate a video frame by frame, each frame attending to itself, to a few earlier ones and to the first.

    torchrun --nproc-per-node 2 examples/streaming_video.py

Several denoising passes read the cache, and only the last one grows it. The model is tiny and random.
"""

import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sp_attn import Layout, Mask, ShardedKVCache, SPAttention

FRAMES, TOKENS, WIDTH, HEADS = 12, 45, 128, 2  # TOKENS in a frame
WINDOW, PASSES = 2, 3  # earlier frames that a frame sees, beside the first; denoising passes


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.to_qkv, self.to_out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attn = SPAttention()

    def forward(self, x: Tensor, layout: Layout, mask: Mask, cache: ShardedKVCache) -> Tensor:
        q, k, v = self.to_qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).unbind(2)
        return x + self.to_out(self.attn(q, k, v, layout, mask=mask, cache=cache).flatten(2))


@torch.no_grad()
def stream(blocks: list[Block], noise: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Yields each clean frame, and this rank's bytes of cache. `noise` is [frames, batch, tokens, width]."""
    layout = Layout.contiguous(TOKENS)
    mask = Mask.block_causal(len(noise) * TOKENS, block=TOKENS, window=WINDOW, sink=TOKENS)
    # One frame more than the window, since a pass that is cropped away must not push a needed frame out.
    caches = [ShardedKVCache(keep_first=TOKENS, keep_last=(WINDOW + 1) * TOKENS) for _ in blocks]

    def model(x: Tensor) -> Tensor:
        for block, cache in zip(blocks, caches, strict=True):
            x = block(x, layout, mask, cache)
        return x

    for number, frame in enumerate(noise):
        x = layout.shard(frame)
        for _ in range(PASSES):
            x = x - model(x) / PASSES
            for cache in caches:
                cache.crop(number * TOKENS)
        model(x)  # the clean frame's keys and values stay
        yield layout.gather(x), sum(cache.nbytes for cache in caches)


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.bfloat16)
    dist.init_process_group()  # NCCL on GPUs, gloo on CPUs
    torch.manual_seed(0)  # the same weights and noise on every rank
    for number, (frame, cached) in enumerate(stream([Block(), Block()], torch.randn(FRAMES, 1, TOKENS, WIDTH))):
        if dist.get_rank() == 0:
            print(f"frame {number}: deviation {frame.std():.3f}, {cached // 1024} KiB cached on this rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
