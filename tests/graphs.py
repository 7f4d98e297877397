"""CUDA graphs for tests: the real ones on a GPU, and on the CPU a stand-in that keeps their rules.

The stand-in records the operators of a capture, and replays them on the same memory without any of the Python that
made them. A capture changes no tensor, leaves NaN in its results, and may read no value on the host. It says nothing
about streams, NCCL, memory pools or copies from the host.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sp_attn.call import operator
from sp_attn.integrations.graphs import capture
from sp_attn.support.devices import is_capturing

ON_GPU = torch.cuda.is_available()
_READS = {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "masked_select", "unique", "is_nonzero"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _READS:
            raise RuntimeError(f"{function.__name__} would wait for the device")
        if function in (torch.tensor, torch.as_tensor) and StandIn.capturing and (kwargs or {}).get("device"):
            raise RuntimeError(f"{function.__name__} would copy to the device")
        return function(*args, **kwargs or {})


@contextmanager
def no_host_reads():
    if not ON_GPU:
        with _NoReads():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class StandIn(TorchDispatchMode):
    capturing = False

    def __init__(self):
        super().__init__()
        self.steps, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | kwargs
        changes_a_view = torch.Tag.inplace_view in function.tags
        for argument in function._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write and not changes_a_view:
                self.overwritten += [(x, x.clone()) for x in _tensors(given.get(argument.name))]
        result = function(*args, **kwargs)
        inputs = {x.untyped_storage().data_ptr() for x in _tensors(given)}
        made = {i: x for i, x in enumerate(_tensors(result)) if x.untyped_storage().data_ptr() not in inputs}
        if not changes_a_view:
            self.steps.append((function, args, kwargs, made, dict(operator._EAGER)))
        return result

    def reset(self):
        self.steps = None

    def pool(self):
        return None

    @contextmanager
    def capture(self, *_, **__):
        try:
            with mock.patch.object(StandIn, "capturing", True), _NoReads(), self:
                yield
        finally:
            with torch.inference_mode():
                for x, before in reversed(self.overwritten):
                    x.copy_(before)
        with torch.inference_mode():
            for x in (x for *_, made, _ in self.steps for x in made.values() if x.is_floating_point()):
                x.fill_(torch.nan)

    @torch.inference_mode()
    def replay(self):
        for function, args, kwargs, made, calls in self.steps:
            with mock.patch.dict(operator._EAGER, calls), torch.autocast("cpu", enabled=False):
                result = function(*args, **kwargs)
            if function.namespace == "c10d":
                dist.Work.unbox(tree_leaves(result)[-1]).wait()
            for index, x in made.items():
                x.copy_(_tensors(result)[index])


@contextmanager
def available():
    """Inside it, `torch.cuda.CUDAGraph` and `torch.cuda.graph` work on this machine."""
    with ExitStack() as patches:
        if not ON_GPU:
            patches.enter_context(mock.patch.multiple(torch.cuda, CUDAGraph=StandIn, graph=StandIn.capture))
            patches.enter_context(mock.patch.multiple(capture, can_capture=lambda _: True, capturing=StandIn.capture))
            for name, module in list(sys.modules.items()):
                if name.startswith("sp_attn.") and vars(module).get("is_capturing") is is_capturing:
                    patches.enter_context(mock.patch.object(module, "is_capturing", lambda _: StandIn.capturing))
        yield


@contextmanager
def counted():
    """As `available`. Yields how often graphs have been captured and replayed."""
    counts = Counter()

    def counting(owner, name):
        stock = getattr(owner, name)

        def method(*args):
            counts[name] += 1
            return stock(*args)

        return mock.patch.object(owner, name, method)

    with available(), counting(capture.Pool, "capture"), counting(torch.cuda.CUDAGraph, "replay"):
        yield counts
