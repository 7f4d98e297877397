"""Changing one trainer in place."""

import functools
from typing import Any

from sp_attn.comm.group import GroupRef
from sp_attn.comm.subgroups import node_of
from sp_attn.integrations.step_check import StepCheck
from sp_attn.integrations.transformers.install import parallelize
from sp_attn.integrations.transformers.trainer import grpo, support
from sp_attn.integrations.transformers.trainer.accelerator import GroupedAccelerator
from sp_attn.integrations.transformers.trainer.overrides import GroupedTrainer
from sp_attn.support.checks import integer


def install(trainer: Any, degree: int | None, options: dict[str, Any]) -> None:
    world = GroupRef(None).resolve()
    with StepCheck(None, {"timeout": options.get("timeout")}).step() as agreed:
        kind = support.kind_of(trainer)
        if "group" in options:
            raise TypeError("parallelize_trainer makes the groups itself; pass degree, not group")
        degree = world.size if degree is None else integer("degree", degree, 1)
        if world.size % degree:
            raise ValueError(f"degree must divide the number of ranks, {world.size}; got {degree}")
        models = [_without_adapter(m) for m in (trainer.model, getattr(trainer, "ref_model", None)) if m is not None]
        support.require_supported(trainer, kind, models, world.size)
        if kind == "GRPOTrainer":
            grpo.require_whole_prompts(trainer, world.size // degree)
        agreed.update({"trainer": kind, "degree": degree})

    group = node_of(world, degree).handle
    for model in models:
        parallelize(model, group, **options)
    accelerator = trainer.accelerator
    accelerator.__class__ = GroupedAccelerator  # others hold the object already
    accelerator.sp_attn_degree = degree
    # The trainer took the stock method when it was built.
    trainer.gather_function = functools.partial(
        accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
    overrides = grpo.GroupedGRPO if kind == "GRPOTrainer" else GroupedTrainer
    trainer.__class__ = type(type(trainer).__name__, (overrides, type(trainer)), {})
    if kind == "GRPOTrainer":
        grpo.resize_for_groups(trainer)


def _without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
