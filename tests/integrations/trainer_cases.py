"""Tiny training jobs, each built alike for the stock trainer and for ours."""

import random
from dataclasses import dataclass, field

import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, SFTTrainer

from tests.integrations.transformers_models import VOCABULARY, build

WORDS = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCABULARY))]
# Batches and accumulation do not divide these, so each epoch and each evaluation has a ragged end.
TRAIN_ROWS, EVAL_ROWS = 13, 5
SETTINGS = {
    **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False},
    **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2},
    **{"num_train_epochs": 1, "logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no"},
    **{"learning_rate": 3e-3, "include_num_input_tokens_seen": "non_padding"},
    "ddp_find_unused_parameters": False,
    "adam_epsilon": 1e-3,  # or Adam would blow the rounding errors of zero gradients up to whole steps
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def text(draw, shortest=4, longest=12):
    return "".join(f" {word}" for word in draw.choices(WORDS[3:], k=draw.randint(shortest, longest))) + " "


def texts(*columns):
    return lambda draw: {column: text(draw) for column in columns}


def labelled(draw, length=None):
    ids = [draw.randrange(3, VOCABULARY) for _ in range(length or draw.randint(5, 19))]
    return {"input_ids": ids, "labels": [-100] * 2 + ids[2:]}


def metrics(prediction):
    """They change with any logit that is missing, doubled or out of place."""
    logits, labels = prediction.predictions, prediction.label_ids
    if logits.ndim < 3:
        return {"rows": len(logits), "by_place": float(logits[:, 0] @ np.arange(len(logits)))}
    counted = labels[:, 1:] > 0
    picked = np.take_along_axis(logits[:, :-1], labels[:, 1:, None].clip(0), 2)[..., 0]
    return {"rows": len(logits), "by_place": float((picked[counted] * np.arange(counted.sum())).mean())}


def reward(completion_ids, log_metric, **_):
    log_metric("first_token", completion_ids[0][0])
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def squared_log_probs(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch


@dataclass
class Case:
    trainer: type
    row: object
    settings: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)
    family: str = "Llama"
    lora: bool = False
    dropout: float = 0.0  # of LoRA
    fsdp: bool = False  # for our job. The stock one is the yardstick, and stays with DDP.
    streamed: bool = False
    resumed: bool = False  # our job also starts again from its checkpoint after step 1


CHECKPOINTED = {"gradient_checkpointing": True}
WITH_METRICS = {"compute_metrics": metrics}
STREAM = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 5}
PAIRS = texts("prompt", "chosen", "rejected")
GRPO = {"num_generations": 4, "max_completion_length": 5, "max_steps": 3, "eval_strategy": "no", "temperature": 0.8}
GRPO["include_num_input_tokens_seen"] = "no"  # its batches are prompts, and it counts tokens by itself
REWARDED = {"reward_funcs": reward}
CASES = {
    "trainer": Case(
        transformers.Trainer,
        labelled,
        {"num_train_epochs": 2, "ddp_find_unused_parameters": True},
        WITH_METRICS,
        resumed=True,
    ),
    "trainer-fsdp": Case(transformers.Trainer, labelled, CHECKPOINTED, WITH_METRICS, "Gemma2", fsdp=True, resumed=True),
    "trainer-lora": Case(transformers.Trainer, labelled, CHECKPOINTED, lora=True, resumed=True),
    "trainer-stream": Case(
        transformers.Trainer, lambda draw: labelled(draw, 11), STREAM, WITH_METRICS, streamed=True, resumed=True
    ),
    "trainer-own-loss": Case(
        transformers.Trainer,
        labelled,
        {"eval_use_gather_object": True, "train_sampling_strategy": "group_by_length"},
        {"compute_loss_func": squared_log_probs},
    ),
    "trainer-mean-of-means": Case(transformers.Trainer, labelled, {"average_tokens_across_devices": False}),
    "sft-packing": Case(SFTTrainer, texts("text"), {"packing": True, "max_length": 24}, lora=True),
    "sft-padding-free": Case(SFTTrainer, texts("text"), {"padding_free": True, "max_length": None}, resumed=True),
    "sft-completions": Case(SFTTrainer, texts("prompt", "completion"), {}, WITH_METRICS, "Gemma2"),
    "sft-experts": Case(SFTTrainer, texts("text"), {"router_aux_loss_coef": 0.1, "loss_type": "dft"}, family="Mixtral"),
    "sft-fsdp": Case(SFTTrainer, texts("text"), {"packing": True, "max_length": 24}, lora=True, fsdp=True),
    "sft-stream": Case(
        SFTTrainer, texts("text"), {**STREAM, "accelerator_config": {"dispatch_batches": False}}, streamed=True
    ),
    "dpo": Case(DPOTrainer, PAIRS, resumed=True),
    "dpo-lora": Case(DPOTrainer, PAIRS, {"use_weighting": True, "precompute_ref_log_probs": True}, lora=True),
    "dpo-fsdp": Case(DPOTrainer, PAIRS, fsdp=True),
    "grpo": Case(GRPOTrainer, texts("prompt"), {**GRPO, "beta": 0.1}, REWARDED, resumed=True),
    "grpo-lora": Case(
        GRPOTrainer,
        texts("prompt"),
        {
            **{**GRPO, "num_iterations": 2, "scale_rewards": "batch", "top_entropy_quantile": 0.5},
            **{"eval_strategy": "steps", "eval_steps": 3, "num_generations_eval": 2},
        },
        REWARDED,
        lora=True,
    ),
    "grpo-fsdp": Case(GRPOTrainer, texts("prompt"), GRPO, REWARDED, fsdp=True),
    "grpo-stream": Case(GRPOTrainer, texts("prompt"), GRPO, REWARDED, streamed=True),
    "grpo-dropout": Case(GRPOTrainer, texts("prompt"), {**GRPO, "beta": 0.1}, REWARDED, lora=True, dropout=0.5),
    "reward": Case(RewardTrainer, PAIRS, {"center_rewards_coefficient": 0.1}, resumed=True),
    "reward-fsdp": Case(RewardTrainer, PAIRS, lora=True, fsdp=True),
}


def save_model_and_data(case, folder):
    """TRL loads its reference model from where the model came."""
    build(case.family, eos_token_id=2).save_pretrained(folder)
    for seed, rows in enumerate((TRAIN_ROWS, EVAL_ROWS)):
        draw = random.Random(seed)
        datasets.Dataset.from_list([case.row(draw) for _ in range(rows)]).save_to_disk(folder / f"{rows}-rows")


def dataset(case, folder, rows):
    """From disk, since TRL's ranks pass precomputed log-probabilities through the dataset's folder."""
    table = datasets.load_from_disk(folder / f"{rows}-rows")
    return table.to_iterable_dataset() if case.streamed else table


def trainer_of(case, model_folder, output_dir, trainer_class=None, **settings):
    is_plain, scores = case.trainer is transformers.Trainer, case.trainer is RewardTrainer
    config = transformers.TrainingArguments if is_plain else getattr(trl, case.trainer.__name__[:-7] + "Config")
    args = config(str(output_dir), **{**SETTINGS, **case.settings, **settings})
    torch.manual_seed(0)
    loader = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(model_folder, attn_implementation="eager", **({"num_labels": 1} if scores else {}))
    if case.lora:
        task = "SEQ_CLS" if scores else "CAUSAL_LM"
        adapter = peft.LoraConfig(task_type=task, target_modules="all-linear", lora_alpha=32, lora_dropout=case.dropout)
        model = peft.get_peft_model(model, adapter)
    words = tokenizer()
    trainer = (trainer_class or case.trainer)(
        model,
        args=args,
        train_dataset=dataset(case, model_folder, TRAIN_ROWS),
        eval_dataset=dataset(case, model_folder, EVAL_ROWS),
        processing_class=words,
        **({"data_collator": transformers.DataCollatorForSeq2Seq(words)} if is_plain else {}),
        **case.arguments,
    )
    if case.trainer is DPOTrainer:  # a policy that equals its reference has rewards of 0, which rounding would rank
        draw = torch.Generator().manual_seed(0)
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data += 0.01 * torch.randn(weight.shape, generator=draw)
    return trainer
