"""Running a model whole and split, and finding the first module whose outputs differ.

A module is judged only if its inputs agree, and its outputs are then overwritten with those of the whole run. So
rounding does not add up over the layers, and a fault shows in the module that has it and in no later one.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sp_attn import Layout
from sp_attn.comm.group import GroupRef

Tensors = dict[tuple, Tensor]  # by their place in a call's arguments or result
Cut = Callable[[Tensor, Tensor], Tensor | None]  # (whole, part) -> what `part` should be, or None if that is unknown
Measure = Callable[[Tensor, Tensor], float]  # (expected, got) -> how far apart they are


class Site(NamedTuple):
    """One call of one module."""

    name: str
    repeat: int


class Call(NamedTuple):
    inputs: Tensors
    outputs: Tensors
    is_random: bool  # its own code drew random numbers, so two runs need not agree


Trace = dict[Site, Call]  # in the order in which the calls ended
ROOT = Site("", 0)  # stands for `run` itself


class ModuleError(Exception):
    """The model raised in the module called `name`."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.name = name
        self.cause = cause


def record(model: nn.Module, run: Callable[[], Any]) -> Trace:
    """Keep a copy of what goes into and out of each submodule while `run` runs the model whole."""
    trace: Trace = {}

    def keep(site: Site, call: Call) -> None:
        trace[site] = call._replace(outputs=_copies(call.outputs))

    _watch(model, run, keep)
    return trace


def relative_difference(expected: Tensor, got: Tensor) -> float:
    """The norm of the difference over the larger norm. Values that are not finite must be the same in both."""
    expected, got = expected.to(_wide(expected)), got.to(_wide(got))
    finite = expected.isfinite()
    if not torch.equal(finite, got.isfinite()):
        return math.inf
    expected, got = expected.where(finite, 0), got.where(finite, 0)
    scale = max(float(expected.norm()), float(got.norm()))
    return float((expected - got).norm()) / scale if scale else 0.0


def compare(
    model: nn.Module,
    run: Callable[[], Any],
    trace: Trace,
    cut: Cut,
    tolerance: float,
    measure: Measure = relative_difference,
) -> dict[Site, float]:
    """Let `run` run the model split. Returns how far each call of `trace` is from it; 0 if it cannot be judged."""
    differences = dict.fromkeys(trace, 0.0)

    def inputs_agree(whole: Tensors, part: Tensors) -> bool:
        for place in whole.keys() & part.keys():
            expected = cut(whole[place], part[place])
            if expected is None and part[place].is_floating_point():  # such as tokens that were sorted by expert
                return False
            if expected is not None and measure(expected, part[place]) > tolerance:
                return False
        return True

    def judge(site: Site, call: Call) -> None:
        whole = trace.get(site)
        if whole is None or not inputs_agree(whole.inputs, call.inputs):
            return
        for place, got in call.outputs.items():
            expected = cut(whole.outputs[place], got) if place in whole.outputs else None
            if expected is None or torch.equal(expected, got):
                continue
            if not (whole.is_random or call.is_random):
                differences[site] = max(differences[site], measure(expected, got))
            if site != ROOT and 0 not in got.stride():  # an expanded tensor cannot be written
                got.copy_(expected)

    _watch(model, run, judge)
    return differences


def largest_over_ranks(differences: dict[Site, float], group: GroupRef, device: torch.device) -> dict[Site, float]:
    """Collective. Every rank must have recorded the same trace."""
    own = torch.tensor([list(differences.values())], device=device)
    everyone = Layout.contiguous(group.resolve().size, group.group).gather(own, dim=0)
    return dict(zip(differences, everyone.amax(0).tolist(), strict=True))


def first_above(differences: dict[Site, float], tolerance: float) -> Site | None:
    return next((site for site, difference in differences.items() if difference > tolerance), None)


def described(model: nn.Module, name: str) -> str:
    """A module's name and class, for a message."""
    module = model.get_submodule(name)
    return f"{name} ({type(module).__name__})" if name else f"the forward of {type(module).__name__}"


def tolerance_for(dtype: torch.dtype) -> float:
    """The relative difference that rounding explains in one module that computes in `dtype`."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16  # which has as many digits
    return max(1e-4, 4 * torch.finfo(dtype).eps)


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run without gradients, then put back the random state and the modules' modes, buffers and plain attributes."""
    plain = (bool, int, float, Tensor, type(None))
    with ExitStack() as stack:
        for module in model.modules():
            attributes = {name: x for name, x in vars(module).items() if isinstance(x, plain) and name[0] != "_"}
            stack.callback(vars(module).update, attributes)
            for name, buffer in module.named_buffers(recurse=False):
                stack.callback(setattr, module, name, buffer)
                if buffer.ndim <= 1 and not buffer.is_meta:  # statistics and counters, which change in place
                    stack.callback(buffer.data.copy_, buffer.clone())
        # Autocast would keep the weights that it casts here, without gradients, for the real forward.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        devices = _accelerators(model)
        stack.enter_context(torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def tensors_in(value: Any, place: tuple = ()) -> Tensors:
    if isinstance(value, Tensor):
        return {place: value.to_local() if hasattr(value, "to_local") else value}
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping | tuple | list):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {inner: x for key, item in items for inner, x in tensors_in(item, (*place, key)).items()}


@dataclasses.dataclass
class _Running:
    site: Site
    inputs: Tensors
    is_random: bool = False


def _watch(model: nn.Module, run: Callable[[], Any], on_end: Callable[[Site, Call], None]) -> None:
    """Ours are the outermost hooks, so a module's other hooks count as its own code."""
    running = [_Running(ROOT, {})]
    repeats: Counter[str] = Counter()
    devices = _accelerators(model)
    random_state = _random_state(devices)

    def note_draws() -> None:
        nonlocal random_state
        before, random_state = random_state, _random_state(devices)
        running[-1].is_random |= not torch.equal(before, random_state)

    def begin(name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        note_draws()
        running.append(_Running(Site(name, repeats[name]), _copies(tensors_in((args, kwargs)))))
        repeats[name] += 1

    def end(_: nn.Module, __: tuple, output: Any) -> None:
        note_draws()
        ended = running.pop()
        on_end(ended.site, Call(ended.inputs, tensors_in(output), ended.is_random))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks; its parent is judged
                begin_this = partial(begin, name)
                hooks.enter_context(module.register_forward_pre_hook(begin_this, with_kwargs=True, prepend=True))
                hooks.enter_context(module.register_forward_hook(end))
        try:
            output = run()
        except Exception as error:
            raise ModuleError(running[-1].site.name, error) from error
    end(model, (), output)


def _copies(tensors: Tensors) -> Tensors:
    """Later code may change a tensor in place. Weights that are passed as arguments are too large to copy."""
    return {place: x.clone() for place, x in tensors.items() if not isinstance(x, nn.Parameter)}


def _wide(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_complex() or x.dtype == torch.float64 else torch.float32


def _accelerators(model: nn.Module) -> list[torch.device]:
    return list({weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")})


def _random_state(devices: list[torch.device]) -> Tensor:
    states = [torch.get_device_module(device).get_rng_state(device) for device in devices]
    return torch.cat([torch.get_rng_state(), *states])
