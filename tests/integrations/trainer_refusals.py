"""Ways to misuse `parallelize_trainer`, tried on four ranks."""

import torch.distributed as dist
import transformers

from sp_attn.integrations.transformers import parallelize, parallelize_trainer
from tests.integrations.trainer_cases import CASES, trainer_of


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.mean()


class OwnLog(transformers.Trainer):
    def log(self, logs, *args):
        super().log({**logs, "mine": 1}, *args)


def messages(model_folder, output_dir):
    """Each attempt's error, or None."""

    def built(case="trainer", **settings):
        return trainer_of(CASES[case], model_folder, output_dir, **settings)

    def with_split_model():
        trainer = built()
        parallelize(trainer.model)
        return trainer

    attempts = {
        "no trainer": lambda: parallelize_trainer(transformers.Trainer),
        "degree 3": lambda: parallelize_trainer(built(), 3),
        "degrees differ": lambda: parallelize_trainer(built(), 2 if dist.get_rank() else 4),
        "degree 0 on one rank": lambda: parallelize_trainer(built(), 2 if dist.get_rank() else 0),
        "group": lambda: parallelize_trainer(built(), group=dist.group.WORLD),
        "bad option": lambda: parallelize_trainer(built(), strategy="spiral"),
        "twice": lambda: parallelize_trainer(parallelize_trainer(built())),
        "split model": lambda: parallelize_trainer(with_split_model()),
        "own loss": lambda: parallelize_trainer(built(trainer_class=OwnLoss)),
        "own log": lambda: parallelize_trainer(built(trainer_class=OwnLog)),
        "neftune": lambda: parallelize_trainer(built(neftune_noise_alpha=5)),
        "batch size search": lambda: parallelize_trainer(built(auto_find_batch_size=True)),
        "unordered": lambda: parallelize_trainer(built(dataloader_in_order=False)),
        "rebalance": lambda: parallelize_trainer(built(train_sampling_strategy="batch_rebalance")),
        "cut prompts": lambda: parallelize_trainer(built("grpo", num_generations=8)),
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def error_of(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
