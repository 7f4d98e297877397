"""What the ranks compare before a forward."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.integrations.step_check import autocast_dtype

_RESIDUAL_CHANNELS = slice(None, None, 64)


def agreed_fields(model: nn.Module, arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The inputs, and whatever else decides which messages a rank sends in the forward and the backward."""
    inputs = dict(field for name, value in arguments.items() for field in _flattened(name, value))
    fields: dict[str, Any] = {
        "model": type(model).__name__,
        "autocast": autocast_dtype(device),
        "gradients enabled": torch.is_grad_enabled(),
    }
    if torch.is_grad_enabled():
        fields["gradient checkpointing"] = getattr(model, "gradient_checkpointing", False)
        fields["trainable parameters"] = [index for index, p in enumerate(model.parameters()) if p.requires_grad]
        fields["inputs that require gradients"] = [n for n, x in inputs.items() if getattr(x, "requires_grad", False)]
    if "hidden_states" in inputs:
        fields["hidden_states (the latents; seed the generator alike on all ranks)"] = inputs.pop("hidden_states")
    return {**fields, **inputs}


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}[{key!r}]", item)
    elif name.startswith("controlnet_") and isinstance(value, list | tuple) and value:
        # Together they are as large as all blocks' activations, so a sample stands for them.
        yield f"shapes of {name}", [tuple(x.shape) for x in value]
        yield name, torch.cat([x[..., _RESIDUAL_CHANNELS].flatten() for x in value])
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}[{index}]", item)
    elif isinstance(value, Tensor | int | float | str) or hasattr(value, "tolist"):
        yield name, value
    elif value is not None:
        yield name, type(value).__name__
