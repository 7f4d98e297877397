"""`python -m tests.integrations.trainer_jobs FOLDER JOB...` runs jobs, and stores each rank's result of each.

A job is `CASE.stock.PROCESSES`, `CASE.split.DEGREE`, `CASE.resumed.DEGREE` or `CASE.refusals.DEGREE`. The ranks are
forked, since importing the trainers takes longer than running them.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import datasets
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

from sp_attn.integrations.transformers import chunked_head, parallelize_trainer
from tests.integrations import trainer_refusals
from tests.integrations.trainer_cases import CASES, save_model_and_data, trainer_of
from tests.integrations.transformers_models import VOCABULARY

RANKS = 4


def ranks_of(job):
    _, kind, number = job.split(".")
    return int(number) if kind == "stock" else RANKS


def run_all(folder, count, jobs):
    """A job that fails ends its ranks, and new ones go on with the next."""
    while jobs:
        with tempfile.TemporaryDirectory(dir=folder) as store:
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=run_rank, args=(folder, store, rank, count, jobs)) for rank in range(count)]
            for rank in ranks:
                rank.start()
            while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
                wait([rank.sentinel for rank in alive])
            for rank in alive:
                rank.terminate()
                rank.join()
        jobs = [job for job in jobs if len(list(folder.glob(f"{job}-rank-*.pt"))) < count][1:]


def run_rank(folder, store, rank, count, jobs):
    if count > 1:
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
        timeout = timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}/store", timeout, world_size=count, rank=rank)
    for job in jobs:
        torch.save(run_job(folder, job), folder / f"{job}-rank-{rank}.pt")
        if count > 1:
            dist.barrier()  # until the job's checkpoints and results are written
    if count > 1:
        dist.destroy_process_group()


def run_job(folder, job):
    name, kind, number = job.split(".")
    case, degree = CASES[name], int(number)
    if kind == "stock":
        return train(trainer_of(case, folder / name, folder / job))
    if kind == "refusals":
        return trainer_refusals.messages(folder / name, folder / job)
    saving = {"save_strategy": "steps", "save_steps": 1} if case.resumed and kind == "split" else {}
    checkpoint = str(folder / f"{name}.split.{degree}" / "checkpoint-1") if kind == "resumed" else None
    with fsdp_on_the_cpu() if case.fsdp else contextlib.nullcontext():
        return train(parallelize_trainer(trainer_of(case, folder / name, folder / job, **saving), degree), checkpoint)


def fsdp_on_the_cpu():
    """Accelerate turns FSDP2 on only where it finds an accelerator. The rest of its code for FSDP2 runs on a CPU."""
    stock = transformers.Trainer.create_accelerator_and_postprocess

    def with_fsdp(trainer):
        stock(trainer)
        state = trainer.accelerator.state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            reshard_after_forward=True,
            state_dict_type="FULL_STATE_DICT",
        )
        trainer.is_fsdp_enabled = True

    return patch.object(transformers.Trainer, "create_accelerator_and_postprocess", with_fsdp)


def weights_of(model):
    trained = (p.detach() for p in model.parameters() if p.requires_grad)
    return torch.cat([(p.full_tensor() if hasattr(p, "full_tensor") else p).flatten() for p in trained])


def train(trainer, checkpoint=None):
    before = weights_of(trainer.model)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(checkpoint)
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()  # FSDP keeps some weights whole after an evaluation
    logs = getattr(trainer, "_logs", {})  # GRPO's table of completions
    return {
        "moved": float((weights_of(trainer.model) - before).abs().max()),
        "weights": weights_of(trainer.model),
        "log": trainer.state.log_history,
        "batch": trainer.get_total_train_batch_size(trainer.args),
        "completions": list(logs.get("completion", ())),
        "wrapper": type(trainer.model_wrapped).__name__,
    }


def main(folder, *jobs):
    folder = Path(folder)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    chunked_head.CPU_CHUNK_LOGITS = 2 * VOCABULARY  # so that even these losses have several chunks
    for name in {job.split(".")[0] for job in jobs}:
        save_model_and_data(CASES[name], folder / name)
    for count in (1, 2, RANKS):
        run_all(folder, count, [job for job in jobs if ranks_of(job) == count])


if __name__ == "__main__":
    main(*sys.argv[1:])
