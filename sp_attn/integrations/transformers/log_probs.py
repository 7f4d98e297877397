"""`token_log_probs`: what preference and reinforcement learning need of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers import chunked_head
from sp_attn.integrations.transformers.install import last_layout
from sp_attn.integrations.transformers.loss import ShardedLoss
from sp_attn.integrations.transformers.state import state_of
from sp_attn.integrations.transformers.targets import next_ids

_FIXED_INPUTS = ("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep", "return_dict")


def token_log_probs(model: nn.Module, input_ids: Tensor, **inputs: Any) -> Tensor:
    """Fp32 [batch, tokens - 1]: the log-probability of each next token, whole on every rank. Collective.

    `model` is parallelized, and may be wrapped in DDP, FSDP2 or an adapter. `inputs` go to its forward.
    """
    parallelized: Any = next((module for module in model.modules() if state_of(module) is not None), None)
    if parallelized is None:
        raise ValueError("token_log_probs takes a parallelized model; call parallelize(model) first")
    if not parallelized.can_generate():
        raise UnsupportedError(f"{type(parallelized).__name__} predicts no next token; use a causal language model")
    if not isinstance(parallelized.loss_function, ShardedLoss):
        raise UnsupportedError("the model's loss_function was replaced after parallelize; put it back for this call")
    try:
        _check_inputs(input_ids, inputs)
    except TypeError:
        with parallelized._sp_attn_state.check.step():  # the other ranks wait for this one at the start of the step
            raise
    # With labels the logits stay on their ranks. With all of them ignored, the model's own loss computes no chunk.
    no_labels = torch.full_like(input_ids, -100)
    logits = model(input_ids=input_ids, labels=no_labels, return_dict=True, **inputs).logits
    layout = last_layout(model)
    return layout.gather(chunked_head.log_probs(logits, layout.shard(next_ids(input_ids))))[:, :-1]


def _check_inputs(input_ids: Any, inputs: dict[str, Any]) -> None:
    if not isinstance(input_ids, Tensor):
        raise TypeError(f"input_ids must be a tensor [batch, tokens]; got a {type(input_ids).__name__}")
    if fixed := [name for name in _FIXED_INPUTS if name in inputs]:
        raise TypeError(f"token_log_probs scores every token; drop {', '.join(fixed)}, and mask its result")
