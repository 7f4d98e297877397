"""Replay one rank of a gated-delta layer, split by sp_attn and by flash-linear-attention's context parallelism.

    python -m benchmarks.replay.gated_delta [--contenders NAME ...] [--json FILE]

Kernels are real and links are modelled; docs/benchmark.md has the method. Without a GPU it runs a small shape on
Transformers' PyTorch kernels, which only exercises the harness.
"""

import argparse
import inspect
import json
import os
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from benchmarks.replay.links import LINKS
from benchmarks.replay.timing import SAMPLE_MS, steady_sample, time_calls
from benchmarks.replay.wire import make_wire
from benchmarks.replay.world import ReplayWorld, Traffic, replay_world
from sp_attn import Layout
from sp_attn.bench.instruments import MIB, Call, spread
from sp_attn.comm.group import GroupRef
from sp_attn.features.recurrent import DeltaRule, SplitSequence, convolve, scan
from sp_attn.integrations.transformers.diversion import diverted
from sp_attn.layout import placement_in

RANKS, REPLAYED_RANK, ROUNDS = 8, 3, 6
ONE_DEVICE = "one-device"
OURS, FLAS = ("sp_attn/zigzag", "sp_attn/contiguous"), ("fla/zigzag", "fla/contiguous")
_CONVOLUTION, _SCAN = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


class Shape(NamedTuple):
    tokens: int
    width: int
    key_heads: int
    value_heads: int
    head_dim: int


FULL, SMALL = Shape(131_072, 4096, 16, 32, 128), Shape(1024, 32, 4, 8, 8)


def _scan_kernel(device: torch.device) -> Callable[..., Any]:
    """Not Transformers' choice, which would be its slow PyTorch kernel if fla failed to import."""
    if device.type != "cuda":
        return inspect.unwrap(getattr(qwen, _SCAN))
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule


class Contender:
    """The layer's two kernels for this rank. Both libraries get our convolution, so that only the scan differs."""

    def __init__(self, name: str, tokens: int, device: torch.device) -> None:
        self._library, _, layout_name = name.partition("/")
        self._kernel = _scan_kernel(device)
        self.tokens = tokens
        if name == ONE_DEVICE:
            return
        layout, group = getattr(Layout, layout_name)(tokens), GroupRef(None).resolve()
        self.tokens = len(layout.positions())
        self._sequence = SplitSequence(placement_in(layout, group, "layout"), group, device)
        if self._library == "fla":
            from fla.ops.cp import build_cp_context

            boundaries = torch.tensor([0, tokens], device=device)
            self._context = build_cp_context(boundaries, dist.group.WORLD, layout=layout_name)

    def scan(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        if self._library == "sp_attn":
            return scan(DeltaRule(self._kernel, self._kernel, True), (q, k, v, g, beta), self._sequence)[0]
        context = {"cp_context": self._context} if self._library == "fla" else {}
        return self._kernel(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **context)[0]

    def layer(self, module: nn.Module, x: Tensor) -> Tensor:
        kernels = (_SCAN,) if self._library == ONE_DEVICE else (_SCAN, _CONVOLUTION)
        with diverted(qwen, kernels, self._stand_in):
            return module(x)

    def _stand_in(self, name: str, stock: Callable[..., Tensor], *args: Tensor, **kwargs: Any) -> Any:
        if name == _SCAN:
            return self.scan(args[0], args[1], args[2], kwargs["g"], kwargs["beta"]), None
        x, weight, *rest = args

        def on_tokens(tokens: Tensor) -> Tensor:
            return stock(tokens.mT, weight, *rest, **kwargs).mT

        return convolve(on_tokens, x.mT, weight.shape[-1] - 1, self._sequence)[0].mT


def build_layer(shape: Shape, device: torch.device) -> nn.Module:
    config = Qwen3_5TextConfig(
        hidden_size=shape.width,
        linear_num_key_heads=shape.key_heads,
        linear_num_value_heads=shape.value_heads,
        linear_key_head_dim=shape.head_dim,
        linear_value_head_dim=shape.head_dim,
    )
    return qwen.Qwen3_5GatedDeltaNet(config, 0).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def calls_of(contender: Contender, layer: nn.Module, shape: Shape) -> Iterator[tuple[str, Call]]:
    """By what they time."""
    like = next(layer.parameters())

    def noise(*sizes: int) -> Tensor:
        return like.new_empty(1, contender.tokens, *sizes).normal_()

    # Transformers 5.17 repeats queries and keys for each value head. The same here saves fla a round of tuning.
    q, k, v = (noise(shape.value_heads, shape.head_dim) for _ in range(3))
    gates = -noise(shape.value_heads).float().sigmoid() / 16, noise(shape.value_heads).sigmoid()
    subjects: dict[str, Any] = {
        "scan": (contender.scan, (q, k, v, *gates), ()),
        "layer": (partial(contender.layer, layer), (noise(shape.width),), tuple(layer.parameters())),
    }
    for name, (function, inputs, weights) in subjects.items():
        yield f"{name}, forward", partial(torch.no_grad()(function), *inputs)
        yield f"{name}, with backward", partial(_with_backward, function, inputs, weights)


def _with_backward(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...]) -> None:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    torch.autograd.grad(out, [*leaves, *weights], out.detach())


def measure(world: ReplayWorld, names: list[str], shape: Shape, device: torch.device) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    layer, samplers = build_layer(shape, device), []
    for name in names:
        for subject, call in calls_of(Contender(name, shape.tokens, device), layer, shape):
            call()  # fla tunes its kernels
            for link in ("nvlink",) if name == ONE_DEVICE else ("nvlink", "ib"):
                world.links, world.traffic = LINKS[link], Traffic()
                rough_seconds = time_calls(call, 1, device).seconds
                row = {"subject": subject, "contender": name, "link": link, "mib_sent": world.traffic.bytes_sent / MIB}
                rows.append({**row, "samples_ms": []})
                samplers.append(partial(steady_sample, call, rough_seconds, SAMPLE_MS, device))
    order = random.Random(0)  # a call's clock depends on the load before it
    for _ in range(ROUNDS if device.type == "cuda" else 1):
        for index in order.sample(range(len(rows)), len(rows)):
            world.links = LINKS[rows[index]["link"]]
            rows[index]["samples_ms"].append(samplers[index]().seconds * 1e3)
    return [{**row, "ms": statistics.median(row["samples_ms"])} for row in rows]


def table(rows: list[dict[str, Any]]) -> str:
    ideal_ms = {row["subject"]: row["ms"] / RANKS for row in rows if row["contender"] == ONE_DEVICE}
    lines = ["| Subject | Contender | Link | ms | Spread | Efficiency | MiB sent |", "|---|---|---|---|---|---|---|"]
    for row in sorted(rows, key=lambda row: row["subject"]):
        is_split = row["contender"] != ONE_DEVICE
        efficiency = f"{ideal_ms[row['subject']] / row['ms']:.0%}" if is_split and ideal_ms else ""
        names = f"{row['subject']} | {row['contender']} | {row['link'] if is_split else ''}"
        figures = f"{row['ms']:.2f} | {spread(row['samples_ms']):.0%} | {efficiency} | {row['mib_sent']:.1f}"
        lines.append(f"| {names} | {figures} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=(ONE_DEVICE, *OURS, *FLAS), help="default: all that can run")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # so that the wire's stream has a queue of its own
    on_gpu = torch.cuda.is_available()
    names = arguments.contenders or [ONE_DEVICE, *OURS, *(FLAS if on_gpu else ())]
    if on_gpu and find_spec("fla") is None:
        parser.error("the scan's kernels are those of flash-linear-attention; pip install fla-core")
    if not on_gpu and set(names) & set(FLAS):
        parser.error("fla's kernels need a GPU; drop its contenders to try the harness on the CPU")

    device, shape = (torch.device("cuda", 0), FULL) if on_gpu else (torch.device("cpu"), SMALL)
    with replay_world(RANKS, make_wire(device)) as world:
        world.rank = REPLAYED_RANK
        rows = measure(world, names, shape, device)
    hardware = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    print(f"## Rank {REPLAYED_RANK} of {RANKS} on one {hardware}, with modelled links\n\n{shape}\n\n{table(rows)}")
    if arguments.json:
        about = {"version": 1, "device": hardware, "torch": torch.__version__, "shape": shape._asdict()}
        arguments.json.write_text(json.dumps({**about, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
