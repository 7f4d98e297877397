"""The public methods of `Trainer` that must count groups, and not ranks."""

from typing import Any

from accelerate.utils import recursively_apply
from torch import Tensor
from transformers import Trainer

from sp_attn.integrations.transformers.install import last_layout


class GroupedTrainer(Trainer):
    """Goes in front of the trainer's own class, so `super()` is that class."""

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.counting_groups():  # the loss is scaled by the number of processes
            return super().compute_loss(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        self.accelerator.align_random_state()
        return loss

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.accelerator.sp_attn_degree

    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's share, as the trainer sums it over the ranks."""
        return super().floating_point_ops(inputs) / self.accelerator.sp_attn_degree

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.dispatch_by_group(super().get_resumed_dataloader(dataloader, num_batches))

    def prediction_step(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """A forward with labels returns this rank's tokens, and metrics need all."""
        loss, predictions, labels = super().prediction_step(*args, **kwargs)
        layout = last_layout(self.model)
        own_tokens = len(layout.positions())

        def whole(x: Tensor) -> Tensor:
            return layout.gather(x) if x.ndim >= 3 and x.shape[1] == own_tokens else x

        return loss, recursively_apply(whole, predictions), labels
