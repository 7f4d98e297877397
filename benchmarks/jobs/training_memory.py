"""The peak memory of a fine-tuning step on Llama 3 8B's sizes."""

import gc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.jobs import language
from benchmarks.jobs.contest import Stage
from benchmarks.replay.report import markdown_table
from sp_attn.integrations.transformers import parallelize

_GIB = 2**30
_WINDOW = 256


class Case(NamedTuple):
    tokens: int
    windowed: bool  # all layers but the last
    offload: bool = False  # checkpoints, to the host


# A step on a million tokens takes minutes without windows. They leave the peak as it is, since checkpointing keeps the
# same of every layer, and the peak falls in the backward of the last. The first two cases show that.
CASES = (Case(2**17, False), Case(2**17, True), Case(2**19, True), Case(2**20, True, offload=True))


def memory_table(stage: Stage) -> str:
    titles = ["Tokens", "Layers that see all", "Checkpoints", "Peak GiB", "Reserved GiB", "The loss, GiB"]
    return markdown_table(titles, [_row(stage, case) for case in CASES])


def _row(stage: Stage, case: Case) -> list[str]:
    layers = language.layer_count(stage, language.ALL_LAYERS)
    full_layers = 1 if case.windowed else layers
    gc.collect()
    torch.cuda.empty_cache()
    row = [f"{case.tokens:,}", f"{full_layers} of {layers}", "offloaded" if case.offload else "on the GPU"]
    try:
        sizes = _one_step(_model(stage, layers, full_layers, case.offload), language.random_ids(stage, case.tokens))
    except torch.OutOfMemoryError:
        return [*row, "out of memory", "", ""]
    return [*row, *(f"{size / _GIB:.1f}" for size in sizes)]


def _model(stage: Stage, layers: int, full_layers: int, offload: bool) -> Any:
    """Ministral is Llama with a choice of window for each layer."""
    kinds = ["sliding_attention"] * (layers - full_layers) + ["full_attention"] * full_layers
    stock = language.build(stage, layers, "ministral", layer_types=kinds, sliding_window=_WINDOW)
    return language.for_fine_tuning(parallelize(stock), offload=offload)


def _one_step(model: Any, ids: Tensor) -> tuple[int, int, int]:
    """The most bytes allocated and reserved, and the most that the head and the loss add, forward or backward."""
    optimizer = language.optimizer_for(model)
    language.training_step(model, optimizer, ids[:, :1024])  # AdamW makes its state at its first step
    peaks, allocated_before_loss = [], []

    def end_phase(*_: Any) -> None:
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
        torch.cuda.reset_peak_memory_stats()

    def begin_loss(_module: Any, arguments: tuple[Tensor]) -> None:
        end_phase()
        allocated_before_loss.append(torch.cuda.memory_allocated())
        arguments[0].register_hook(end_phase)

    model.get_output_embeddings().register_forward_pre_hook(begin_loss)
    torch.cuda.reset_peak_memory_stats()
    language.training_step(model, optimizer, ids)
    end_phase()
    allocated, reserved = zip(*peaks, strict=True)
    return max(allocated), max(reserved), allocated[-2] - allocated_before_loss[-1]
