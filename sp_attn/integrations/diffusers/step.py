"""What a model's hooks and layers share during one forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from sp_attn import Layout, SPAttention
from sp_attn.comm.group import Group, GroupRef
from sp_attn.integrations.diffusers.families import Way
from sp_attn.integrations.diffusers.streams import Streams
from sp_attn.integrations.nested import tensors_in


class Ranks(NamedTuple):
    """What split tensors need of their forward. A cache may keep them for longer."""

    reference: GroupRef
    group: Group
    attend: Callable[..., Tensor]  # `Step.attend`
    needs_gradients: bool


@dataclass
class Step:
    way: Way
    group: GroupRef
    streams: Streams
    build_dense: Callable[..., SPAttention]
    dense: SPAttention
    skipping: SPAttention | None
    timestep: Tensor | None  # for skip-softmax's gate
    is_check: bool  # of `verify`, which leaves approximations out
    needs_gradients: bool
    split_attention: bool = False  # whether any call was, in a model of which only attention is

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.group, self.group.resolve(), self.attend, self.needs_gradients)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None, scale: float | None, causal: bool, **rest: Any
    ) -> Tensor:
        is_plain = scale is None and not causal
        attention = self.dense if is_plain else self.build_dense(softmax_scale=scale, causal=causal)
        return attention(q, k, v, layout, **rest)


class CurrentStep:
    """One per model, so that two pipelines in a process share nothing."""

    def __init__(self) -> None:
        self.step: Step | None = None
        self._resumed: Step | None = None
        self.is_check = False
        self.forced_way: Way | None = None

    @contextmanager
    def checking(self, way: Way | None = None) -> Iterator[None]:
        """Forwards inside are those of `verify`."""
        before = self.is_check, self.forced_way
        self.is_check, self.forced_way = True, way
        try:
            yield
        finally:
            self.is_check, self.forced_way = before

    def running(self) -> Step:
        """For hooks, which are never compiled, so they can ask whether a backward is still running."""
        if self.step is self._resumed and not ModuleTracker().is_bw:
            self.step = None
        return self.get()

    def get(self) -> Step:
        if self.step is None:
            raise RuntimeError(
                "a part of a parallelized model ran outside the model's own call; use model(...), not "
                "model.forward(...) or a block alone. With gradient checkpointing, the loss must use its output."
            )
        return self.step

    def resume_in_backward(self, output: Any) -> None:
        """Checkpointed blocks run again in the backward, perhaps after later forwards of other sizes.

        Autograd finishes one forward's nodes before it starts on an earlier one's.
        """
        step = self.step

        def resume(gradient: Tensor) -> None:
            self.step = self._resumed = step

        for part in tensors_in(output):
            if part.requires_grad:
                part.register_hook(resume)
