"""Each 8-bit mode's time beside its error against float64, on one device.

The exchange is rehearsed: q, k, v and the output are rounded and restored as under Ulysses, and nothing is sent.
So its rows show what it costs, and replay shows what it saves.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.replay.timing import time_calls
from sp_attn import Quantization, SPAttention
from sp_attn.bench.instruments import describe_machine
from sp_attn.call.deviation import attend_rehearsing
from sp_attn.call.request import Arguments
from sp_attn.plan.flag_types import FORMATS_METAVAR, formats, positive_int

ACTIVATIONS_VERSION = 1
HEAD_DIM = 128
MODES = ("none-int8", "none-fp8", "int8-none", "fp8-none", "int8-int8", "fp8-int8", "fp8-fp8")
PATTERNS = ("normal", "outliers in K", "offset in V", "drift in V", "peaked")
CHECKED_QUERIES = 256
CALLS_PER_SAMPLE = 3


class Inputs(NamedTuple):
    name: str
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False


def synthetic(pattern: str, queries: int, keys: int, heads: int, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = (
        torch.randn(1, rows, heads, HEAD_DIM, device=device, generator=generator) for rows in (queries, keys, keys)
    )
    if pattern == "outliers in K":
        k[..., :4] += 50
    elif pattern == "offset in V":
        v += 2
    elif pattern == "drift in V":  # its mean is zero, but a sum over the keys grows large on the way
        v += torch.linspace(-1, 1, keys, device=device).view(-1, 1, 1)
    elif pattern == "peaked":
        q *= 4
    return Inputs(pattern, q.bfloat16(), k.bfloat16(), v.bfloat16())


def saved(path: Path, device: torch.device) -> Iterator[Inputs]:
    """What `benchmarks.perplexity --save-activations` wrote: some layers' last queries, and all keys and values."""
    document = torch.load(path, map_location=device)
    if not isinstance(document, dict) or document.get("version") != ACTIVATIONS_VERSION:
        raise SystemExit(f"{path} is not version {ACTIVATIONS_VERSION} of what --save-activations writes")
    for name, (q, k, v) in document["layers"].items():
        yield Inputs(name, q, k, v, causal=True)


def in_float64(inputs: Inputs, rows: Tensor) -> Tensor:
    """Those rows of the output, a head at a time."""
    _, q, k, v, causal = inputs
    hidden = torch.arange(k.shape[1], device=k.device) > (rows + k.shape[1] - q.shape[1]).unsqueeze(1)
    heads = []
    for head in range(q.shape[2]):
        keys, values = (x[:, :, head * k.shape[2] // q.shape[2]].double() for x in (k, v))
        scores = q[:, rows, head].double() @ keys.mT * q.shape[3] ** -0.5
        heads.append(scores.masked_fill_(hidden & causal, -torch.inf).softmax(2) @ values)
    return torch.stack(heads, 2)


def median_ms(calls: Sequence[Callable[[], Tensor]], rounds: int, device: torch.device) -> list[float]:
    """The calls take turns, so that a drifting clock weighs on all alike."""
    samples = [[time_calls(call, CALLS_PER_SAMPLE, device).seconds for call in calls] for _ in range(rounds)]
    return [statistics.median(seconds) * 1e3 for seconds in zip(*samples, strict=True)]


def report(inputs: Inputs, modes: Sequence[Quantization | None], backend: str, rounds: int) -> None:
    name, q, k, v, causal = inputs
    modules = [SPAttention(causal=causal, backend=backend if mode else "auto", quantization=mode) for mode in modes]
    calls = [partial(attend_rehearsing, module._settings, Arguments(q, k, v)) for module in modules]
    rows = torch.linspace(0, q.shape[1] - 1, min(CHECKED_QUERIES, q.shape[1]), device=q.device).long()
    exact = in_float64(inputs, rows)
    errors = [(call()[:, rows] - exact).abs().mean() / exact.abs().mean() for call in calls]  # also compiles
    times = median_ms(calls, rounds, q.device) if rounds else []
    for index, (mode, module) in enumerate(zip(modes, modules, strict=True)):
        speed = f"{times[index]:.2f} | {times[0] / times[index]:.2f}" if times else "- | -"
        kernel, exchange = (mode and mode.kernel) or "-", (mode and mode.exchange) or "-"
        library = module.explain(q, k, v).backend
        print(f"| {name} | {kernel} | {exchange} | `{library}` | {speed} | {errors[index]:.2%} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive_int, default=75_600, help="keys (default: %(default)s)")
    parser.add_argument("--queries", type=positive_int, help="default: as many as keys")
    parser.add_argument("--heads", type=positive_int, default=5, help=f"of dim {HEAD_DIM} (default: %(default)s)")
    parser.add_argument("--modes", nargs="+", type=formats, default=map(formats, MODES), metavar=FORMATS_METAVAR)
    parser.add_argument("--backend", default="auto", help="for the 8-bit modes; `reference` imitates them anywhere")
    parser.add_argument("--activations", type=Path, metavar="FILE", help="also measure the errors on these")
    parser.add_argument("--rounds", type=positive_int, help="timed samples (default: 5 on a GPU, and none on a CPU)")
    args = parser.parse_args(argv)
    if args.activations and not args.activations.is_file():
        parser.error(f"there is no {args.activations}; write it with benchmarks.perplexity --save-activations")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    queries, modes = args.queries or args.tokens, [None, *(Quantization(*pair) for pair in args.modes)]
    rounds = args.rounds or (5 if device.type == "cuda" else 0)
    layers = list(saved(args.activations, device)) if args.activations else []

    machine = describe_machine(device)
    print(f"{machine['device']}, torch {machine['torch']}, bf16. Synthetic inputs are not causal, with ", end="")
    print(f"{queries:,} queries, {args.tokens:,} keys and {args.heads} heads of dim {HEAD_DIM}.\n")
    print("| Input | Kernel | Exchange | Backend | ms | Speed | Error |\n|---|---|---|---|---|---|---|")
    for pattern in PATTERNS:
        report(synthetic(pattern, queries, args.tokens, args.heads, device), modes, args.backend, rounds)
    for inputs in layers:
        report(inputs, modes, args.backend, rounds=0)


if __name__ == "__main__":
    main()
