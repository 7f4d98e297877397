"""Which trainers and settings are accepted. The others deal batches, count tokens or read logits in their own way."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.state import state_of

# Each is compared with its stock self in the tests. They go by name, since TRL need not be installed.
_KINDS = {
    "transformers.trainer": "Trainer",
    "trl.trainer.sft_trainer": "SFTTrainer",
    "trl.trainer.dpo_trainer": "DPOTrainer",
    "trl.trainer.grpo_trainer": "GRPOTrainer",
    "trl.trainer.reward_trainer": "RewardTrainer",
}
# What a subclass may override: none of these deals a batch, computes a loss or gathers a result.
_FREE_METHODS = {
    *("train", "log", "create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"),
    *("get_optimizer_cls_and_kwargs", "get_decay_parameter_names"),
    *("save_model", "_save", "_save_checkpoint", "create_model_card", "push_to_hub"),
}


class _Refusal(NamedTuple):
    setting: str
    is_set: Callable[[Any], object]  # takes the trainer
    reason_and_fix: str


def _argument(name: str, reason_and_fix: str) -> _Refusal:
    return _Refusal(name, lambda trainer: getattr(trainer.args, name, None), reason_and_fix)


_OUTSIDE_ROLLOUTS = "every rank of a group would run it, and they need not get the same answers. Drop it"
_REFUSALS = (
    _Refusal("deepspeed", lambda t: t.is_deepspeed_enabled, "it is not tested with groups. Use DDP or FSDP2"),
    _Refusal(
        "FSDP version 1",
        lambda t: t.is_fsdp_enabled and not t.accelerator.is_fsdp2,
        "it is not tested with groups. Set fsdp_config={'version': 2}",
    ),
    _Refusal(
        "parallelism_config",
        lambda t: t.accelerator.parallelism_config is not None,
        "it deals batches by a mesh of its own. Drop it, or call parallelize(model, mesh['sp']) in your own loop",
    ),
    _Refusal(
        "a model loaded with distributed_config",
        lambda t: getattr(t.model, "is_distributed_loading_by_transformers", False),
        "it averages gradients over a mesh of its own. Load it plainly, and set fsdp=True",
    ),
    _Refusal("model_init", lambda t: t.model_init, "train() would build a new, unsplit model. Pass model= instead"),
    _Refusal(
        "train_sampling_strategy='batch_rebalance'",
        lambda t: getattr(t.args, "train_sampling_strategy", None) == "batch_rebalance",
        "it gives each rank other samples. Use 'group_by_length'",
    ),
    _Refusal(
        "dataloader_in_order=False",
        lambda t: not getattr(t.args, "dataloader_in_order", True),
        "the ranks of a group would get their batches in different orders. Leave it True",
    ),
    _argument("auto_find_batch_size", "a rank that runs out of memory would start again alone. Set the batch size"),
    _argument("neftune_noise_alpha", "its noise would be scaled by a shard's length, not the sequence's. Drop it"),
    _argument("use_liger_kernel", "it replaces the model's forward when training starts. Drop it"),
)
_GRPO_REFUSALS = (
    _argument("use_vllm", "vLLM deals prompts by rank. Drop it, and the split model generates"),
    _argument("use_transformers_continuous_batching", "each rank would schedule its own batches. Drop it"),
    _Refusal("rollout_func", lambda t: t.rollout_func, _OUTSIDE_ROLLOUTS),
    _Refusal("environment_factory", lambda t: t.environment_factories, _OUTSIDE_ROLLOUTS),
    _Refusal("tools", lambda t: t.tools, _OUTSIDE_ROLLOUTS),
)


def kind_of(trainer: Any) -> str:
    """The name of the nearest class that we know among the trainer's bases."""
    if hasattr(getattr(trainer, "accelerator", None), "sp_attn_degree"):
        raise ValueError("this trainer is already parallelized; for another degree or other options, build it again")
    classes = type(trainer).__mro__
    known = next((each for each in classes if _KINDS.get(each.__module__) == each.__name__), None)
    if known is None:
        raise TypeError(f"parallelize_trainer takes a built Trainer, or one of TRL's; got {type(trainer).__name__}")
    for subclass in classes[: classes.index(known)]:
        overridden = [name for name in vars(subclass) if inspect.isfunction(getattr(known, name, None))]
        if risky := sorted(name for name in overridden if name not in _FREE_METHODS and not name.startswith("__")):
            raise UnsupportedError(
                f"{subclass.__name__} overrides {', '.join(risky)}, which may take each rank for a process with a "
                f"batch and whole logits of its own. Use one of {', '.join(_KINDS.values())}, with compute_loss_func "
                "or callbacks, or call parallelize(model) in your own loop."
            )
    return known.__name__


def require_supported(trainer: Any, kind: str, models: Sequence[Any], ranks: int) -> None:
    if trainer.accelerator.num_processes != ranks or trainer.args.n_gpu > 1:
        raise UnsupportedError(
            f"the trainer runs as {trainer.accelerator.num_processes} process(es) with {trainer.args.n_gpu} GPU(s) "
            f"each, in a job of {ranks} rank(s). Start one rank a GPU with torchrun; without GPUs, set use_cpu=True."
        )
    if any(state_of(model) is not None for model in models):
        raise ValueError("the model is already parallelized; give the trainer a stock one, which this call splits")
    for refusal in (*_REFUSALS, *(_GRPO_REFUSALS if kind == "GRPOTrainer" else ())):
        if refusal.is_set(trainer):
            raise UnsupportedError(f"parallelize_trainer does not take {refusal.setting}: {refusal.reason_and_fix}.")
