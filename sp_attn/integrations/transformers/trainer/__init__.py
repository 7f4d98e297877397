"""Making a `Trainer`, or one of TRL's, treat each group of ranks as one process. See docs/training.md."""

from typing import Any, TypeVar

Trainer = TypeVar("Trainer")


def parallelize_trainer(trainer: Trainer, degree: int | None = None, **options: Any) -> Trainer:
    """Share each sequence among `degree` consecutive ranks (None: all), and return the trainer. Collective.

    Each such group then trains as one process of the stock trainer would. `options` are those of `parallelize`.
    """
    from sp_attn.integrations.transformers.trainer.install import install  # only this needs accelerate

    install(trainer, degree, options)
    return trainer
