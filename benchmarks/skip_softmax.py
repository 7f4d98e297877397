"""Skip-softmax's time and error against its threshold, beside dense attention, on one device."""

import argparse
import math
import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from sp_attn import SkipSoftmax, SPAttention
from sp_attn.backends.skip_rule import TILE_KEYS, TILE_ROWS, drop_tiles

HEAD_DIM = 128
POSITION_DIMS = 96
PEAK = 12.0  # how far a query's own position scores above a distant one
PATTERNS = ("local + sink", "local", "flat")
CALLS_PER_SAMPLE = 3


def make_inputs(pattern: str, tokens: int, heads: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Synthetic q, k, v whose scores have unit noise.

    "local" adds a peak that falls off with the log of the distance, as rotary embeddings give. "sink" makes
    every query also attend to the first four keys, as in language models. "flat" is the noise alone.
    """
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, heads, HEAD_DIM, device=device, generator=generator)
    if "local" in pattern:
        pairs, noise_dims = POSITION_DIMS // 2, HEAD_DIM - POSITION_DIMS
        exponents = torch.rand(heads, pairs, device=device, generator=generator)
        wavelengths = 256 * (tokens / 128) ** exponents  # from 256 tokens to twice the sequence
        angles = 2 * math.pi * torch.arange(tokens, device=device).view(-1, 1, 1) / wavelengths
        positions = torch.cat((angles.cos(), angles.sin()), 2) * math.sqrt(PEAK * math.sqrt(HEAD_DIM) / pairs)
        for x in (q, k):
            x[..., :POSITION_DIMS] = positions
            x[..., POSITION_DIMS:] *= (HEAD_DIM / noise_dims) ** 0.25
    if "sink" in pattern:
        q[..., -1], k[..., -1], k[:, :4] = math.sqrt(HEAD_DIM), 0, 0
        k[:, :4, :, -1] = PEAK + 3
    return q.bfloat16(), k.bfloat16(), v.bfloat16()


def skipped_share(q: Tensor, k: Tensor, threshold: float) -> float:
    """The share of tiles that the rule drops, on 16 evenly spaced query tiles of every head."""
    tiles = q[0].unfold(0, TILE_ROWS, TILE_ROWS)  # [query tiles, heads, dim, rows]
    sample = tiles[torch.linspace(0, len(tiles) - 1, 16).long()].float()
    scores = torch.einsum("thdr,khd->thrk", sample, k[0].float()) / math.sqrt(HEAD_DIM)
    return drop_tiles(scores, threshold)[:, :, 0, ::TILE_KEYS].isneginf().float().mean().item()


def median_ms(contenders: Sequence[SPAttention], inputs: Sequence[Tensor], rounds: int) -> list[float]:
    """The contenders take turns, so that a drifting clock weighs on all alike."""
    synchronize = torch.get_device_module(inputs[0].device).synchronize
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for attention, times in zip(contenders, samples, strict=True):
            synchronize()
            start = time.perf_counter()
            for _ in range(CALLS_PER_SAMPLE):
                attention(*inputs)
            synchronize()
            times.append((time.perf_counter() - start) * 1e3 / CALLS_PER_SAMPLE)
    return [statistics.median(times) for times in samples]


def report(pattern: str, arguments: argparse.Namespace) -> None:
    q, k, v = make_inputs(pattern, arguments.tokens, arguments.heads, arguments.device)
    rows = [(arguments.baseline, None), (arguments.backend, None)]
    rows += [(arguments.backend, threshold) for threshold in arguments.thresholds]
    contenders = [
        SPAttention(backend=backend, skip_softmax=None if threshold is None else SkipSoftmax(threshold))
        for backend, threshold in rows
    ]
    outputs = [attention(q, k, v).float() for attention in contenders]  # also compiles and plans
    times = median_ms(contenders, (q, k, v), arguments.rounds)
    for (backend, threshold), out, ms in zip(rows, outputs, times, strict=True):
        error = (out - outputs[0]).abs().mean() / outputs[0].abs().mean()
        skip = "dense | " if threshold is None else f"{threshold:g} | {skipped_share(q, k, threshold):.0%}"
        print(f"| {pattern} | `{backend}` | {skip} | {ms:.2f} | {times[0] / ms:.2f} | {error:.4f} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32768, help="sequence length")
    parser.add_argument("--heads", type=int, default=8, help=f"heads of dim {HEAD_DIM}")
    parser.add_argument("--thresholds", type=float, nargs="+", default=[1e-5, 1e-4, 1e-3, 1e-2, 1e-1], help="to try")
    parser.add_argument("--backend", default="trtllm", help="the backend that skips")
    parser.add_argument("--baseline", default="fa3", help="the dense backend that speed and error refer to")
    parser.add_argument("--device", type=torch.device, default="cuda", help="where to run")
    parser.add_argument("--rounds", type=int, default=7, help="timed samples of each contender")
    arguments = parser.parse_args(argv)
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU found; try --device cpu --backend reference --baseline torch --tokens 2048")
    if arguments.tokens < TILE_ROWS:
        parser.error(f"--tokens must be at least {TILE_ROWS}")

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{hardware}, torch {torch.__version__}, bf16, non-causal, ", end="")
    print(f"{arguments.tokens:,} tokens, {arguments.heads} heads of dim {HEAD_DIM}\n")
    speed = f"Speed over `{arguments.baseline}`"
    print(f"| Input | Backend | Threshold | Tiles skipped | ms | {speed} | Relative error |")
    print("|---|---|---|---|---|---|---|")
    with torch.no_grad():
        for pattern in PATTERNS:
            report(pattern, arguments)


if __name__ == "__main__":
    main()
