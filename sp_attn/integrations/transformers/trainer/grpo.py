"""What `GRPOTrainer` derives from the number of ranks. All use of its private parts is here."""

import copy
import warnings
from collections import defaultdict, deque
from typing import Any
from unittest.mock import patch

from transformers import set_seed

from sp_attn.integrations.transformers.trainer.overrides import GroupedTrainer


class GroupedGRPO(GroupedTrainer):
    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """It gathers rewards and texts with functions that it imported, which would count each rank."""
        accelerator = self.accelerator
        by_group = {"gather": accelerator.gather, "gather_object": accelerator.gather_object}
        with accelerator.counting_groups(), patch.multiple("trl.trainer.grpo_trainer", **by_group):
            scored = super()._generate_and_score_completions(inputs)
        accelerator.align_random_state()  # the completions are shuffled next
        return scored


def require_whole_prompts(trainer: Any, groups: int) -> None:
    """A prompt's completions are ranked against each other, so they must be in one batch."""
    args = trainer.args
    if _generation_batch_size(args, groups) % trainer.num_generations:
        raise ValueError(
            f"num_generations ({trainer.num_generations}) must divide per_device_train_batch_size x groups x "
            f"steps_per_generation ({args.per_device_train_batch_size} x {groups} x {args.steps_per_generation}), "
            "since a group counts as one device. Raise the batch size or gradient_accumulation_steps."
        )
    if args.eval_strategy != "no" and args.per_device_eval_batch_size * groups % trainer.num_generations_eval:
        raise ValueError(
            f"num_generations_eval ({trainer.num_generations_eval}) must divide per_device_eval_batch_size x groups "
            f"({args.per_device_eval_batch_size} x {groups}), since a group counts as one device. Raise the batch size."
        )


def resize_for_groups(trainer: Any) -> None:
    args = trainer.args = copy.copy(trainer.args)  # the user may build another trainer from theirs
    size = _generation_batch_size(args, trainer.accelerator.group_count)
    # The config derives each of the two from the other, and forgets which it was given.
    if args.steps_per_generation != args.gradient_accumulation_steps and size != args.generation_batch_size:
        warnings.warn(
            f"steps_per_generation stays {args.steps_per_generation}, so generation_batch_size falls from "
            f"{args.generation_batch_size} to {size}: a group counts as one device. Size it by steps_per_generation.",
            stacklevel=4,
        )
    args.generation_batch_size = size
    for name, log in trainer._logs.items():  # each keeps the latest generation batch
        trainer._logs[name] = deque(maxlen=size) if isinstance(log, deque) else defaultdict(lambda: deque(maxlen=size))
    set_seed(args.seed + trainer.accelerator.group_index)  # TRL added the rank; a group must shuffle as one


def _generation_batch_size(args: Any, groups: int) -> int:
    return args.per_device_train_batch_size * groups * args.steps_per_generation
