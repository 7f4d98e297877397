"""Run a tiny model of each of diffusers' transformer classes on three CPU ranks, against the same model unsplit.

    python -m benchmarks.sweep.diffusion [CLASS ...] [--write]

It prints the manual's table, and exits with 1 if any result is wrong.
"""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.sweep.diffusion_models import build, in_fp32, inputs, transformer_classes
from benchmarks.sweep.runner import TIMEOUT, WRONG, Result, Sweep
from sp_attn import UnsupportedError
from sp_attn.integrations.diffusers import parallelize
from sp_attn.integrations.nested import map_tensors, tensors_in

TOLERANCE = 2e-5  # of the largest difference, over the largest value
# A third of the tokens would give 0.33. The text weighs more in a tiny model than in a real one.
MOST_WORK_IF_FULLY_SPLIT = 0.6
_BROKEN_CHECKPOINTING = ("HunyuanImageTransformer2DModel", "WanAnimate2Transformer3DModel")  # raises in diffusers 0.43

FULL, ATTENTION, WHOLE = "Fully split", "Attention only", "Whole on every rank"
REFUSED, NOT_RUN = "Refused", "Not run"


def examine(name: str, group: dist.ProcessGroup | None = None, pair: dist.ProcessGroup | None = None) -> Result:
    """Collective. The ranks of `pair` also run the model with `guidance_degree=2`."""
    with in_fp32(name):
        return _examine(name, group, pair)


def _examine(name: str, group: dist.ProcessGroup | None, pair: dist.ProcessGroup | None) -> Result:
    try:
        stock = build(name)
        with torch.no_grad(), _counted_work(stock) as stock_work:
            expected = stock(**inputs(name))
    except Exception as error:
        return Result(NOT_RUN, f"the stock model raised {error!r}")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = parallelize(copy.deepcopy(stock), group)
            with torch.no_grad(), _counted_work(model) as work:
                errors = {"output": _error(model(**inputs(name)), expected)}
        ran_whole = any("ran whole" in str(warning.message) for warning in caught)
        if not ran_whole:
            errors["gradients"] = _gradient_error(stock, model, name, group)
        errors["guidance"] = _guidance_error(stock, name, expected, pair) if pair else 0.0
    except UnsupportedError as error:
        return Result(REFUSED, str(error))

    worst = torch.tensor([*errors.values(), sum(work) / sum(stock_work)]).nan_to_num(torch.inf)
    dist.all_reduce(worst, dist.ReduceOp.MAX, group)
    *differences, share = worst.tolist()
    detail = ", ".join(f"{part} {error:.0e}" for part, error in zip(errors, differences, strict=True))
    detail += f"; the busiest rank did {share:.0%} of the blocks' linear work"
    if max(differences) > TOLERANCE:
        return Result(WRONG, detail)
    return Result(WHOLE if ran_whole else FULL if share <= MOST_WORK_IF_FULLY_SPLIT else ATTENTION, detail)


def _error(got: Any, expected: Any) -> float:
    pairs = list(zip(tensors_in(got), tensors_in(expected), strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        return torch.inf
    a, b = (torch.cat([x.flatten().float() for x in side]) for side in zip(*pairs, strict=True))
    return float((a - b).abs().max() / b.abs().max())


def _gradient_error(stock: Any, model: Any, name: str, group: dist.ProcessGroup | None) -> float:
    """Under checkpointing, where the stock model has it. Some drop a mask then, so the reference uses it too."""
    if stock._supports_gradient_checkpointing and name not in _BROKEN_CHECKPOINTING:
        stock.enable_gradient_checkpointing()
        model.enable_gradient_checkpointing()
    expected, got = _gradients(stock, name), _gradients(model, name)
    dist.all_reduce(got, group=group)
    return _error(got / dist.get_world_size(group), expected)


def _gradients(model: nn.Module, name: str) -> Tensor:
    outputs = [x for x in tensors_in(model(**inputs(name))) if x.requires_grad]
    loss = torch.stack([x.sin().mean() for x in outputs]).sum()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights, materialize_grads=True)])


def _guidance_error(stock: Any, name: str, expected: Any, pair: dist.ProcessGroup | None) -> float:
    if "kv_cache" in inputs(name):  # which guidance_degree refuses
        return 0.0
    with torch.no_grad():
        output = parallelize(copy.deepcopy(stock), pair, guidance_degree=2)(**inputs(name))
        # A batch that is not doubled gives a stand-in, which fetches the output.
        return _error(map_tensors(lambda x: x.fetch() if hasattr(x, "fetch") else x, output), expected)


@contextmanager
def _counted_work(model: nn.Module) -> Iterator[list[int]]:
    """The multiplications on this rank, for each call of a linear layer in a list of blocks."""
    work: list[int] = []

    def count(layer: Any, args: tuple, output: Any) -> None:
        own = output.to_local() if hasattr(output, "to_local") else output
        work.append(own.numel() * layer.in_features)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear) and any(part.isdigit() for part in name.split(".")):
                hooks.enter_context(module.register_forward_hook(count))
        yield work


@cache
def _pair() -> dist.ProcessGroup | None:
    """The first two ranks. Collective."""
    pair = dist.new_group([0, 1], TIMEOUT)
    return pair if dist.get_rank() < 2 else None


def _short_name(name: str) -> str:
    return re.sub(r"(Transformer)?(\dD)?(Model)?$", "", name) or name


if __name__ == "__main__":
    Sweep(
        names=list(transformer_classes()),
        examine=lambda name: examine(name, pair=_pair()),
        verdicts=(FULL, ATTENTION, WHOLE, REFUSED, NOT_RUN),
        page="diffusers-models.md",
        short_name=_short_name,
    ).main(__doc__)
