"""What a model's hooks and layers share during one forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from sp_attn import SPAttention
from sp_attn.integrations.diffusers.streams import Streams


@dataclass
class Step:
    streams: Streams
    build_dense: Callable[..., SPAttention]
    dense: SPAttention
    skipping: SPAttention | None
    timestep: Tensor | None  # for skip-softmax's gate


class CurrentStep:
    """One per model, so that two pipelines in a process share nothing."""

    def __init__(self) -> None:
        self.step: Step | None = None
        self._resumed: Step | None = None

    def streams(self) -> Streams:
        """For hooks, which are never compiled, so they can ask whether a backward is still running."""
        if self.step is self._resumed and not ModuleTracker().is_bw:
            self.step = None
        return self.get().streams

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

        parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
        for part in parts:
            if isinstance(part, Tensor) and part.requires_grad:
                part.register_hook(resume)
