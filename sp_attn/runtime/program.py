"""A program: a call's schedules with their kernels. It is built once per distinct call, and then only launches work."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.comm.group import Group
from sp_attn.kernels.tables import PerStream
from sp_attn.plan.schedule.passes import Passes
from sp_attn.runtime.context import Context, Run, Setup
from sp_attn.runtime.loop import BoundSchedule
from sp_attn.support.dtypes import autocast_device

FOR_BOTH_PASSES = ("sinks", "pattern", "seed")  # small inputs that the backward gets as the forward did


class Results(NamedTuple):
    out: Tensor
    lse: Tensor | None  # only if the call asked for it
    kept: list[Tensor]  # for the backward, in the order of the schedule's `kept`


class _Bound:
    """Each pass is bound when it first runs."""

    def __init__(self, passes: Passes, setup: Setup) -> None:
        self._passes = passes
        self._context = Context(setup, shared={})

    @cached_property
    def forward(self) -> BoundSchedule:
        return BoundSchedule(self._passes.forward, self._context)

    @cached_property
    def backward(self) -> BoundSchedule:
        assert self._passes.backward is not None
        return BoundSchedule(self._passes.backward, self._context)


class Program:
    def __init__(self, passes: Passes, setup: Setup, memory_advice: Callable[[], str]) -> None:
        self.passes = passes
        self.setup = setup
        # The names of the caller's tensors that the backward reads, beside those that it always gets.
        backward_inputs = passes.backward.inputs if passes.backward else {}
        self.borrowed = [name for name in backward_inputs if name not in ("dout", *FOR_BOTH_PASSES)]
        self._memory_advice = memory_advice
        self._bound = PerStream(partial(_Bound, passes, setup), setup.params.device)

    def forward(
        self,
        group: Group,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None,
        key_mask: Tensor | None,
        sinks: Tensor | None,
        pattern: Tensor | None = None,
        seed: Tensor | None = None,
    ) -> Results:
        """`key_mask` is [batch, keys] or [batch, heads, keys]."""
        inputs = {"q": _aligned(q), "k": _aligned(k), "v": _aligned(v)}
        if gate is not None:
            inputs["gate"] = _aligned(gate)
        if key_mask is not None:
            inputs["key_mask"] = key_mask if key_mask.ndim == 3 else key_mask.unsqueeze(1)
        if sinks is not None:
            inputs["sinks"] = sinks
        if pattern is not None:
            inputs["pattern"] = pattern
        if seed is not None:
            inputs["seed"] = seed
        schedule = self.passes.forward
        run = self._run("forward", group, inputs, None, q)

        lse = None
        if "lse" in schedule.outputs:  # always a copy, which the caller may edit whatever the backward keeps
            lse = run[schedule.outputs["lse"]].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return Results(run[schedule.outputs["out"]].contiguous(), lse, [run[buffer] for buffer in schedule.kept])

    def backward(self, group: Group, inputs: Mapping[str, Tensor], kept: Sequence[Tensor]) -> dict[str, Tensor]:
        """`inputs` has those of the backward's schedule. Returns the gradients, by their tensors' names."""
        assert self.passes.backward is not None
        aligned = {name: x if name in FOR_BOTH_PASSES else _aligned(x) for name, x in inputs.items()}
        run = self._run("backward", group, aligned, kept, inputs["dout"])
        return {name: run[buffer] for name, buffer in self.passes.backward.outputs.items()}

    def _run(
        self, name: str, group: Group, inputs: Mapping[str, Tensor], kept: Sequence[Tensor] | None, like: Tensor
    ) -> Run:
        if like.is_cuda and like.get_device() != torch.cuda.current_device():
            with torch.cuda.device(like.device):  # Triton launches on the current device
                return self._run(name, group, inputs, kept, like)
        if device_type := autocast_device(like):
            with torch.autocast(device_type, enabled=False):
                return self._run(name, group, inputs, kept, like)
        try:
            return getattr(self._bound.for_pass(name), name).run(group, inputs, kept)
        except RuntimeError as error:
            # The error keeps its type, so that callers' handlers still catch it. The CPU's allocator has none.
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                error.args = (f"{error}\n{self._memory_advice()}",)
            raise


def _aligned(x: Tensor) -> Tensor:
    """`x`, copied only if kernels cannot read it in place: they need dense rows on 16-byte boundaries."""
    batch, row, head, column = x.stride()
    misaligned = ((batch | row | head) & 7 or x.data_ptr() & 15) and x.shape[3] % 8 == 0
    if column != 1 or misaligned or not (batch and row and head):
        return x.clone(memory_format=torch.contiguous_format)
    return x
