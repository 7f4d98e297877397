"""The single-device loss, from sharded logits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.inputs import Inputs, check_ids

if TYPE_CHECKING:
    from sp_attn.integrations.transformers.step import Step


class Targets(NamedTuple):
    ids: Tensor  # [batch, tokens]: what each token of the whole sequence predicts
    divisor: Tensor | float


class ShardedLoss:
    """The model's `loss_function`. What the model adds to its result, such as a balancing loss, is counted once."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock = stock

    def __call__(self, *args: Any, sp_attn_step: "Step | None" = None, **kwargs: Any) -> Tensor:
        step = sp_attn_step
        if step is None or step.targets is None:  # the user's own call, on logits of their own
            return self.stock(*args, **kwargs)
        kwargs.update(shift_labels=step.layout.shard(step.targets.ids), num_items_in_batch=step.targets.divisor)
        loss = self.stock(*args, **kwargs)
        return step.sum_over_ranks(loss) if step.is_sharded else loss


def targets_of(model: Any, inputs: Inputs, shape: tuple[int, int]) -> Targets | None:
    if inputs.get("labels") is None:
        return None
    if getattr(model.loss_function, "stock", None) is not ForCausalLMLoss:
        raise UnsupportedError(
            "the model has a loss_function of its own, which may not be a sum over tokens. Call the model without "
            "labels, and apply that function to the logits."
        )
    keep = inputs.get("logits_to_keep", 0)
    if isinstance(keep, Tensor) or keep:
        raise UnsupportedError("logits_to_keep cannot be used with labels; set the labels that do not count to -100")
    ignored, name = inputs.get("ignore_index", -100), "labels" if inputs.get("shift_labels") is None else "shift_labels"
    ids = inputs[name]
    if not isinstance(ids, Tensor) or ids.shape != shape:
        raise ValueError(f"{name} must be a tensor [batch, tokens] = {list(shape)}, for the whole sequence")
    if name == "labels":
        ids = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=ignored)
    counted = ids != ignored
    check_ids(name, ids * counted, model.config.vocab_size)
    divisor = inputs.get("num_items_in_batch")
    return Targets(ids, counted.sum() if divisor is None else divisor)
