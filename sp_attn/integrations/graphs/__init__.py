"""`cuda_graphs=True`: a model's forward, captured once for each kind of input and then replayed."""

import atexit
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from sp_attn.backends.switches import read_switches
from sp_attn.comm import registry
from sp_attn.integrations.graphs import refusals
from sp_attn.integrations.graphs.capture import Pool
from sp_attn.integrations.graphs.snapshot import Snapshot
from sp_attn.integrations.nested import device_of, map_tensors, tensors_in
from sp_attn.integrations.step_check import StepCheck, autocast_dtype

MOST_GRAPHS = 8

Inputs = dict[str, Any]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # that the graph reads
    outputs: Any  # that it writes, and that the pool's other graphs may write over


class Graphs:
    """Those of one model. They share a memory pool, so one runs at a time."""

    def __init__(self, model: nn.Module, check: StepCheck) -> None:
        self._model, self._check = model, check
        self._captured: dict[Hashable, _Captured] = {}
        self._pool = Pool()
        self._snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has other memory, and captures its own."""
        return vars(Graphs(self._model, self._check))

    def forget(self) -> None:
        for captured in self._captured.values():
            captured.graph.reset()  # a traceback may still hold it
        self._captured.clear()
        self._pool, self._snapshot = Pool(), None

    def admit(self, inputs: Inputs) -> None:
        """Refuse what cannot be captured, and drop the graphs if the model has changed. It waits for nothing."""
        self._forget_if_changed()
        if self._snapshot is None:
            refusals.refuse_model(self._model)
        refusals.refuse_call(inputs)

    def run(self, function: Callable[[Inputs], Any], inputs: Inputs, context: Hashable) -> tuple[Any, bool]:
        """`function(inputs)`, and whether that was a replay. Collective.

        `context` holds whatever else decides the function's work. Its Python runs twice for each new graph, and its
        work on the device once for each call.
        """
        settings = autocast_dtype(device_of(inputs)), torch.backends.cuda.matmul.fp32_precision, read_switches()
        key = _outline(inputs), context, settings, torch.is_inference_mode_enabled()
        # NCCL needs a transfer to be captured on all ranks or on none.
        if self._check.on_any_rank("a CUDA graph is missing", key not in self._captured):
            return self._run_and_capture(key, function, inputs), False
        captured = self._captured[key]
        for kept, given in zip(captured.inputs, tensors_in(inputs), strict=True):
            kept.copy_(given)
        captured.graph.replay()
        return map_tensors(torch.clone, captured.outputs), True

    def _run_and_capture(self, key: Hashable, function: Callable[[Inputs], Any], inputs: Inputs) -> Any:
        """The first run plans and compiles, which a capture forbids. Its result is the call's."""
        kept = map_tensors(torch.clone, inputs)

        def run() -> Any:
            return function(map_tensors(lambda x: x, kept))  # a forward may take entries out of a dict

        result = map_tensors(torch.clone, run())  # an output may be one of the inputs
        self._forget_if_changed()  # the model may have replaced a table that an earlier graph reads
        snapshot = self._snapshot = self._snapshot or Snapshot(self._model)
        graph = None
        try:
            with self._check.step(always=True):
                with refusals.naming_the_module(self._model):
                    graph, outputs = self._pool.capture(run, device_of(inputs))
                refusals.refuse_change(snapshot.first_change())
        except BaseException:
            if graph is not None:
                graph.reset()
            self.forget()
            raise
        self._captured[key] = _Captured(graph, list(tensors_in(kept)), outputs)
        # The oldest goes, however often it ran, since a model's own bounded caches do not see its replays.
        if len(self._captured) > MOST_GRAPHS:
            del self._captured[next(iter(self._captured))]
        _holding_graphs().add(self)
        return result

    def _forget_if_changed(self) -> None:
        if self._snapshot is not None and self._snapshot.first_change():
            self.forget()


def _outline(value: Any) -> Hashable:
    """All of an input but the values of its tensors."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, dict):
        return tuple((name, _outline(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return repr(value)


@cache
def _holding_graphs() -> WeakSet[Graphs]:
    """NCCL would wait for their graphs for ever when its group ends, and users cannot reach them."""
    holders: WeakSet[Graphs] = WeakSet()

    def forget_all() -> None:
        for holder in list(holders):
            holder.forget()

    registry.before_each_shutdown(forget_all)
    atexit.register(forget_all)
    return holders
