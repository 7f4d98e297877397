"""The single-device loss, from sharded logits."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from sp_attn.integrations.transformers import chunked_head
from sp_attn.integrations.transformers.current import current
from sp_attn.integrations.transformers.deferred_logits import is_deferred
from sp_attn.integrations.transformers.step import Step


class ShardedLoss:
    """The model's `loss_function`. What the model adds to its result, such as a balancing loss, is counted once."""

    def __init__(self, stock: Callable[..., Tensor], chunked: bool) -> None:
        self.stock = stock
        self.chunked = chunked

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        step = current()
        if not isinstance(step, Step) or step.targets is None:  # the user's own call, on logits of their own
            return self.stock(*args, **kwargs)
        logits = args[0] if args else kwargs["logits"]
        ids, divisor = step.layout.shard(step.targets.ids), step.targets.divisor
        if is_deferred(logits):
            total = -chunked_head.log_probs(logits, ids, kwargs.get("ignore_index", -100)).sum()
            loss = total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)
        else:
            if self.wants_chunks(step, logits.shape[-1]):
                warnings.warn(
                    "the loss holds all logits of this rank's tokens, since the model's head is not a plain "
                    "nn.Linear, or a hook or the model has read them. That is exact; chunked_loss=False accepts it.",
                    stacklevel=1,
                )
            loss = self.stock(*args, **{**kwargs, "shift_labels": ids, "num_items_in_batch": divisor})
        return step.sum_over_ranks(loss) if step.is_sharded else loss

    def wants_chunks(self, step: Step, vocabulary: int) -> bool:
        tokens = len(step.valid) * step.positions.shape[-1]
        return self.chunked and chunked_head.needs_chunks(tokens, vocabulary, step.positions.device)


def deferring_logits(model: Any, step: Step) -> AbstractContextManager[None]:
    """The model's head runs inside. If its logits are many, they are left for the loss to compute in chunks."""
    if step.targets is None or not model.loss_function.wants_chunks(step, model.config.get_text_config().vocab_size):
        return nullcontext()
    return chunked_head.deferring(model.get_output_embeddings() or nn.Identity())
