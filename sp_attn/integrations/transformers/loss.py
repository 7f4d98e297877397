"""The single-device loss, from sharded logits."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sp_attn.integrations.transformers.current import current
from sp_attn.integrations.transformers.step import Step


class ShardedLoss:
    """The model's `loss_function`. What the model adds to its result, such as a balancing loss, is counted once."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        step = current()
        if not isinstance(step, Step) or step.targets is None:  # the user's own call, on logits of their own
            return self.stock(*args, **kwargs)
        kwargs.update(shift_labels=step.layout.shard(step.targets.ids), num_items_in_batch=step.targets.divisor)
        loss = self.stock(*args, **kwargs)
        return step.sum_over_ranks(loss) if step.is_sharded else loss
