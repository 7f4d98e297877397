"""TRL gives a model a forward of its own, `fused_lm_head=True`, which scores tokens in tiles. It runs on each shard."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_attn.integrations.transformers.current import current_step
from sp_attn.integrations.transformers.inputs import Inputs, setting
from sp_attn.integrations.transformers.targets import next_ids

_ALIGNED_WITH_LABELS = ("support_ids", "score_ids")


class _ShardedLater:
    """The layout is chosen when the decoder runs. After that, the first thing TRL does with ids is to call `to`."""

    def __init__(self, whole: Tensor) -> None:
        self._whole = whole

    def to(self, device: torch.device) -> Tensor:
        return current_step().layout.shard(self._whole).to(device)


def forward(model: Any, stock: Callable[..., Any], inputs: Inputs) -> Any:
    """Returns TRL's output with every per-token field whole, so the trainers' losses and metrics run unchanged."""
    shifts = inputs.get("shift_labels") is None
    ids = {name: inputs[name] for name in _ALIGNED_WITH_LABELS if inputs.get(name) is not None}
    if shifts:
        ids = {name: x.roll(-1, 1) for name, x in ids.items()}
        ids["shift_labels"] = next_ids(inputs["labels"])
    else:
        ids["shift_labels"] = inputs["shift_labels"]
    outputs = stock(**{**inputs, **{name: _ShardedLater(x) for name, x in ids.items()}})

    layout = current_step().layout
    length = layout.seq_len - 1 if shifts else layout.seq_len
    whole = {name: layout.gather(x)[:, :length].clone() for name, x in outputs.items() if x.ndim >= 2}
    count = inputs.get("num_items_in_batch")
    loss = -whole["log_probs"].sum() / (whole["label_mask"].sum().clamp(min=1) if count is None else count)
    if outputs.aux_loss is not None:  # from the router's logits of all tokens
        loss = loss + setting(model, inputs, "router_aux_loss_coef", 0.0) * outputs.aux_loss
    return dataclasses.replace(outputs, loss=loss, **whole)
