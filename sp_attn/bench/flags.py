"""Command-line flags that choose workloads and change their shapes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from sp_attn.bench.variants import LAYOUTS
from sp_attn.bench.workloads import DTYPES, SMALL, WORKLOADS, Workload
from sp_attn.plan.flag_types import positive_int

_SHAPE_FIELDS = ("tokens", "heads", "kv_heads", "head_dim", "batch", "dtype", "causal", "window", "backward")


def output_file(text: str) -> Path:
    """Checked up front, so that a typing slip does not cost a whole run."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder; name a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist; create it first")
    return path


def output_folder(text: str) -> Path:
    path = Path(text)
    if path.is_file():
        raise argparse.ArgumentTypeError(f"{text} is a file; name a folder")
    return path


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    names = [*WORKLOADS, "all"]
    flags = parser.add_argument_group("workloads", "Shape flags change every chosen workload.")
    flags.add_argument("--workloads", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    flags.add_argument("--tokens", type=positive_int, help="length of the whole sequence")
    flags.add_argument("--heads", type=positive_int, help="query heads")
    flags.add_argument("--kv-heads", type=positive_int, help="key and value heads")
    flags.add_argument("--head-dim", type=positive_int)
    flags.add_argument("--batch", type=positive_int)
    flags.add_argument("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on the CPU")
    flags.add_argument("--causal", action=argparse.BooleanOptionalAction)
    flags.add_argument("--window", type=positive_int, help="keys seen before a query's own")
    flags.add_argument("--backward", action=argparse.BooleanOptionalAction, help="forward and backward")
    flags.add_argument("--layout", choices=LAYOUTS, help="default: the one that suits each strategy and mask")


def chosen_workloads(args: argparse.Namespace, default: Sequence[str]) -> list[Workload]:
    names = args.workloads or default
    if "all" in names:
        names = [name for name in WORKLOADS if name != SMALL.name or name in names]
    changes = {field: value for field in _SHAPE_FIELDS if (value := getattr(args, field)) is not None}
    device_defaults = {} if torch.cuda.is_available() else {"dtype": "fp32"}
    workloads = []
    for name in dict.fromkeys(names):
        workload = WORKLOADS[name].changed(**device_defaults | changes)
        if any(getattr(WORKLOADS[name], field) != value for field, value in changes.items()):
            workload = workload.changed(name=f"{name}-custom")
        if workload.heads % workload.kv_heads:
            raise ValueError(
                f"{name} would have {workload.heads} heads, not a multiple of its {workload.kv_heads} "
                "key and value heads; set both --heads and --kv-heads"
            )
        workloads.append(workload)
    return workloads
