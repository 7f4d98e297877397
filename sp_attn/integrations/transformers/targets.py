"""What each token of the whole sequence predicts, from a forward's labels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.inputs import Inputs, check_ids


class Targets(NamedTuple):
    ids: Tensor  # [batch, tokens]: what each token of the whole sequence predicts
    divisor: Tensor | float


def next_ids(ids: Tensor, ignored: int = -100) -> Tensor:
    """What follows each token. The last has nothing to predict."""
    return torch.nn.functional.pad(ids[:, 1:], (0, 1), value=ignored)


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
        ids = next_ids(ids, ignored)
    counted = ids != ignored
    check_ids(name, ids * counted, model.config.get_text_config().vocab_size)
    divisor = inputs.get("num_items_in_batch")
    return Targets(ids, counted.sum() if divisor is None else divisor)
