"""Time the planning of a fresh mix of packed documents, as a training step needs it. Needs no GPU.

Run it as `python -m benchmarks.planning`.
"""

import argparse
import platform
import random
import statistics
import time
from itertools import accumulate

import torch

from sp_attn import Links
from sp_attn.backends.base import Backend
from sp_attn.backends.select import ALL_BACKENDS, Choice, Selection
from sp_attn.call.options import Options
from sp_attn.call.programs import prepare
from sp_attn.call.request import Form, Request
from sp_attn.plan.geometry.balance import balanced
from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.model import strategy_label

RANKS, DOCUMENTS, MIXES = 8, 200, 24
STRATEGIES = {"auto": None, "ulysses": None, "hybrid": 4, "ring": None, "gather": None}  # and their ulysses_degree


def long_tailed_mix(seed: int) -> tuple[int, ...]:
    rng = random.Random(seed)
    return tuple(accumulate((int(rng.lognormvariate(6, 1.5)) + 1 for _ in range(DOCUMENTS)), initial=0))


def planning_seconds(strategy: str, boundaries: tuple[int, ...], rank: int) -> tuple[float, float]:
    """The layout's time, and that of the layout with the rank's whole plan, for a causal call with gradients."""
    options = Options(
        *(strategy, STRATEGIES[strategy], "auto"),
        causal=True,
        window_size=(-1, -1),
        softmax_scale=None,
        softcap=0.0,
        skip_softmax=None,
        sparse=None,
        deterministic=False,
        links=Links(),
    )
    form = Form(
        *(options, torch.device("cuda"), torch.bfloat16, 32, 8, 128, 128),
        mask_heads=None,
        has_documents=True,
        has_kv_layout=False,
        gradients=True,
        skipping=False,
    )
    kernels = _fa3_without_kernels()
    start = time.perf_counter()
    placed = balanced(boundaries, RANKS)
    laid_out = time.perf_counter()
    prepare(Request(form, Selection(kernels, kernels, ()), 1, placed, placed, boundaries), rank)
    return laid_out - start, time.perf_counter() - start


def _fa3_without_kernels() -> Choice:
    """Blocks are grouped into calls by FA3's rules, but the calls' tables, which live on a GPU, are not built."""
    capabilities = next(backend.capabilities for backend in ALL_BACKENDS if backend.name == "fa3")
    return Choice(Backend("fa3", "no kernels", capabilities, lambda *_: None), capabilities)  # type: ignore[arg-type]


def busiest_over_mean(boundaries: tuple[int, ...]) -> tuple[float, float]:
    """In causal work, and in tokens."""
    placed = balanced(boundaries, RANKS)
    mask = Mask(placed.length, placed.length, right=0, documents=boundaries)
    work, tokens = [mask.work(ranges) for ranges in placed.owned], placed.local_lengths
    return max(work) / statistics.mean(work), max(tokens) / statistics.mean(tokens)


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.planning", description=__doc__).parse_args()
    print(f"{DOCUMENTS} log-normal documents on {RANKS} ranks, 32/8 heads, causal, with gradients")
    print(f"Python {platform.python_version()} on {platform.machine()}; medians of {MIXES} fresh mixes, ranks in turn")
    print(f"\n{'strategy':<10}{'layout ms':>10}{'layout and plan ms':>20}")
    seeds = range(MIXES * len(STRATEGIES))  # no mix is used twice, so that no cache helps
    for index, (strategy, degree) in enumerate(STRATEGIES.items()):
        own_seeds = seeds[index * MIXES : (index + 1) * MIXES]
        times = [planning_seconds(strategy, long_tailed_mix(seed), seed % RANKS) for seed in own_seeds]
        layout, whole = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
        print(f"{strategy_label(strategy, degree):<10}{layout:>10.2f}{whole:>20.2f}")
    print(f"\nThe busiest rank over the mean, in {len(seeds)} mixes:")
    ratios = zip(*(busiest_over_mean(long_tailed_mix(seed)) for seed in seeds), strict=True)
    for name, column in zip(("causal work", "tokens"), ratios, strict=True):
        print(f"{name:<12} median {statistics.median(column):.3f}, worst {max(column):.3f}")


if __name__ == "__main__":
    main()
