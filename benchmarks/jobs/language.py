"""Jobs on Llama 3 8B's sizes. "One GPU" is sp_attn on one rank, whose kernels are faster than the stock model's."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, LogitsProcessorList

from benchmarks.jobs.contest import ONE_GPU, OURS, Contender, Stage, group_of_one, twin_of
from sp_attn.bench.instruments import synchronize
from sp_attn.integrations.transformers import generation, parallelize

ALL_LAYERS, FEW_LAYERS = 32, 4
_DECODING_LAYERS = 16  # so that the caches of all contenders fit in 80 GB
TOKENS = 2**17

_SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
_TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
_COMMON = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**21, "eos_token_id": None}
_TINY_TOKENS_DIVISOR = 2**11
_UNTIMED_STEPS, _TIMED_STEPS = 2, 16


def build(stage: Stage, layers: int, family: str = "llama", **config: Any) -> Any:
    settings = _COMMON | (_SIZES if stage.on_gpu else _TINY) | config
    with stage.device:
        model_config = AutoConfig.for_model(family, num_hidden_layers=layers, **settings)
        return AutoModelForCausalLM.from_config(model_config, dtype=stage.dtype).eval().requires_grad_(False)


def layer_count(stage: Stage, usual: int) -> int:
    return stage.layers or (usual if stage.on_gpu else 2)


def random_ids(stage: Stage, tokens: int) -> Tensor:
    sizes, length = (_SIZES, tokens) if stage.on_gpu else (_TINY, tokens // _TINY_TOKENS_DIVISOR)
    return torch.randint(sizes["vocab_size"], (1, length), device=stage.device)


def for_fine_tuning(model: Any, **checkpointing: Any) -> Any:
    """LoRA on every linear layer of the blocks, in the model's dtype, and checkpointing of every block."""
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    adapted.gradient_checkpointing_enable(**checkpointing)
    return adapted.train()


def training_step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def optimizer_for(model: Any) -> torch.optim.Optimizer:
    """It does its work and moves nothing, since replay's messages make the gradients noise."""
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)


def _groups() -> dict[str, Any]:
    return {ONE_GPU: group_of_one(), OURS: None}


def prefill(stage: Stage) -> Iterator[Contender]:
    stock, ids = build(stage, layer_count(stage, FEW_LAYERS)), random_ids(stage, TOKENS)
    for name, group in _groups().items():
        model = parallelize(twin_of(stock), group)
        yield Contender("eager", name, partial(torch.no_grad()(model), ids, use_cache=True, logits_to_keep=1))


def training(stage: Stage) -> Iterator[Contender]:
    stock, ids = build(stage, layer_count(stage, FEW_LAYERS)), random_ids(stage, TOKENS)
    for name, group in _groups().items():
        model = for_fine_tuning(parallelize(twin_of(stock), group))
        yield Contender("eager", name, partial(training_step, model, optimizer_for(model), ids))


def decoding(stage: Stage) -> Iterator[Contender]:
    stock, ids = build(stage, layer_count(stage, _DECODING_LAYERS)), random_ids(stage, TOKENS)
    for name, group in _groups().items():
        for graphs in stage.graph_choices:
            steps = _GeneratedSteps(parallelize(twin_of(stock), group, cuda_graphs=graphs), ids)
            yield Contender("CUDA graphs" if graphs else "eager", name, steps.run, _TIMED_STEPS, steps.seconds)


class _GeneratedSteps:
    """generate() goes on from one prompt's cache again and again. Its set-up and first steps are not timed."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        self._model, self._ids = model, ids
        self._step_ends: list[float] = []
        with torch.no_grad():
            outputs = model(ids[:, :-1], use_cache=True, logits_to_keep=1)
        self._cache = outputs.past_key_values

    def run(self) -> None:
        self._step_ends.clear()
        steps = _UNTIMED_STEPS + _TIMED_STEPS
        processors = LogitsProcessorList([self._note_time])
        with patch.object(generation, "align_random_state"):  # replay would deliver noise for a generator's state
            self._model.generate(
                self._ids, past_key_values=self._cache, max_new_tokens=steps, logits_processor=processors
            )
        self._cache.crop(-steps)

    def seconds(self) -> float:
        return self._step_ends[-1] - self._step_ends[_UNTIMED_STEPS - 1]

    def _note_time(self, _ids: Tensor, scores: Tensor) -> Tensor:
        if len(self._step_ends) + 1 in (_UNTIMED_STEPS, _UNTIMED_STEPS + _TIMED_STEPS):
            synchronize(scores.device)
        self._step_ends.append(time.perf_counter())
        return scores
