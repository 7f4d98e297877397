"""`cuda_graphs=True` for a transformer. Its forward is replayed, and the ranks' check stays outside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sp_attn import SkipSoftmax
from sp_attn.integrations.diffusers.caches import PATCHED_FORWARD, Cache
from sp_attn.integrations.diffusers.families import Family, Way
from sp_attn.integrations.diffusers.internals import capturable_text_lengths
from sp_attn.integrations.diffusers.step import CurrentStep
from sp_attn.integrations.diffusers.tracking.tensor import whole
from sp_attn.integrations.diffusers.wrapping import Around, uncompiled
from sp_attn.integrations.graphs import Graphs
from sp_attn.integrations.graphs.refusals import refuse
from sp_attn.integrations.nested import map_tensors
from sp_attn.integrations.step_check import StepCheck


class Replaying:
    def __init__(
        self, model: nn.Module, family: Family, current: CurrentStep, check: StepCheck, skip: SkipSoftmax | None
    ) -> None:
        if family.way is Way.PLANNED and family.order is None:
            refuse(
                f"the _cp_plan of {type(model).__name__}, under which the ranks trade their lengths on the host",
                "Set it to None",
            )
        self._model, self._current, self._skip = model, current, skip
        self._graphs = Graphs(model, check)
        self._forward_of_class = type(model).forward

    def attach(self) -> Around:
        return Around(self._model, "forward", self._forward)

    def forget(self) -> None:
        self._graphs.forget()

    def admit(self, arguments: dict[str, Any], step_caches: list[Cache]) -> None:
        if type(self._model).forward is not self._forward_of_class:
            step_caches = [PATCHED_FORWARD]
        for cache in step_caches:
            refuse(f"a model with {cache.name}, which decides on the host what each step runs", "Remove the cache")
        self._graphs.admit(arguments)

    def _forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(stock, {"args": args, "kwargs": kwargs}, torch.compiler.is_compiling())

    @uncompiled
    def _run(self, stock: Callable[..., Any], inputs: dict[str, Any], is_compiled: bool) -> Any:
        step = self._current.running()
        if step.is_check:
            return stock(*inputs["args"], **inputs["kwargs"])
        if is_compiled:
            refuse("a model that is compiled whole", "Compile its blocks with model.compile_repeated_blocks()")

        def forward(given: dict[str, Any]) -> Any:
            with capturable_text_lengths():
                return map_tensors(whole, stock(*given["args"], **given["kwargs"]))

        # A rank's part of the inputs may have one shape for several lengths of the whole.
        layouts = tuple(step.streams.used)
        is_skipping = self._skip is not None and self._skip.factor(1, step.timestep) is not None
        outputs, _ = self._graphs.run(forward, inputs, (layouts, is_skipping))
        return outputs
