"""Fused kernels in bf16, on a random model of head dim 128. Runs on every rank of a torchrun launch, over NCCL.

The yardstick is the stock bf16 model's distance from the same weights in fp32. Without a GPU, the CPU's kernels
stand in. The ratios are printed, and so are latencies, which nothing is asserted about.
"""

from itertools import combinations

import pytest
import torch
from transformers import DynamicCache, Trainer, TrainingArguments

from benchmarks.parity import latencies, random_model
from sp_attn.integrations.transformers import chunked_head, parallelize, parallelize_trainer
from tests.distributed.harness import ON_GPU, RANK
from tests.integrations.transformers_models import averaged, device, gradients, passed  # noqa: F401

BACKENDS, PROMPT, STEPS = (("fa3", "torch"), 1021, 4) if ON_GPU else (("reference", "torch"), 61, 2)
IDS = torch.randint(1, 512, (2, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def show(capsys):
    def printed(text):
        if RANK == 0:
            with capsys.disabled():
                print(f"\n{text}", flush=True)

    return printed


def contenders(device, backends):  # noqa: F811
    yield "fp32", random_model(torch.float32).to(device)
    yield "stock", random_model(torch.bfloat16).to(device)
    for backend in backends:
        yield backend, parallelize(random_model(torch.bfloat16).to(device), backend=backend)


def assert_as_accurate(show, subject, results):
    """Every pair of results is within twice the stock model's error."""
    distances = {(a, b): float((results[a].float() - results[b].float()).norm()) for a, b in combinations(results, 2)}
    stock_error = distances.pop(("fp32", "stock"))
    ratios = {f"{b} from {a}": round(distance / stock_error, 3) for (a, b), distance in distances.items()}
    relative = stock_error / float(results["fp32"].norm())
    show(f"{subject}: stock's relative error is {relative:.1e}; in units of it, {ratios}")
    assert relative < 0.1, "the yardstick itself is broken"
    assert all(distance <= 2 * stock_error for distance in distances.values()), ratios


@torch.no_grad()
def logits_by_phase(model, mask):
    """Of the real tokens. All models are fed the same tokens, whatever they predict."""
    ids, mask, past, logits = IDS.to(model.device), mask.to(model.device), DynamicCache(), []
    for start, stop in [(0, PROMPT), *((token, token + 1) for token in range(PROMPT, PROMPT + STEPS))]:
        outputs = model(ids[:, start:stop], attention_mask=mask[:, :stop], **passed(model, past))
        logits.append(outputs.logits[mask[:, start:stop]])
    return {"prefill": logits[0], "decode": torch.cat(logits[1:])}


def check_inference(show, subject, models, mask):
    results = {name: logits_by_phase(model, mask) for name, model in models}
    for phase in ("prefill", "decode"):
        assert_as_accurate(show, f"{subject} {phase}", {name: logits[phase] for name, logits in results.items()})


def test_named_backends(show, device):  # noqa: F811
    models = dict(contenders(device, BACKENDS))
    check_inference(show, "unpadded", models.items(), torch.ones_like(IDS, dtype=torch.bool))
    if ON_GPU:
        del models["fp32"]
        show("\n".join(latencies(models, IDS[:1, :PROMPT].to(device), STEPS + 1, rounds=3)))


def test_left_padding(show, device):  # noqa: F811
    mask = torch.arange(IDS.shape[1]) >= torch.tensor([[0], [PROMPT * 2 // 3]])
    check_inference(show, "left-padded", contenders(device, ["auto"]), mask)


@pytest.mark.parametrize("chunk_tokens", [7, PROMPT], ids=["loss in chunks", "whole loss"])
def test_a_training_step(show, device, monkeypatch, chunk_tokens):  # noqa: F811
    monkeypatch.setattr(chunked_head, "chunk_tokens", lambda *_: chunk_tokens)
    ids, losses, slopes = IDS[:, : PROMPT + 1].to(device), {}, {}
    for name, model in contenders(device, ["auto"]):
        loss = model.train()(ids, labels=ids).loss
        loss.backward()
        losses[name], slopes[name] = loss.item(), gradients(model).float()
    slopes["auto"] = averaged(slopes["auto"])
    assert_as_accurate(show, "gradients", slopes)
    # One number's error can be near 0 by chance, so the loss is held to a rounding of bf16.
    assert abs(losses["auto"] - losses["fp32"]) <= 2**-9 * losses["fp32"], losses


def test_the_trainer_follows_one_process(show, device, tmp_path, monkeypatch):  # noqa: F811
    """One process is the stock model in a plain loop. All that the model can learn is which 16 tokens occur."""
    monkeypatch.setattr(chunked_head, "chunk_tokens", lambda *_: 7)
    if ON_GPU:  # Trainer takes it for the GPU's number, and ranks may share one
        monkeypatch.setenv("LOCAL_RANK", str(device.index))
    rows = torch.randint(1, 17, (8, PROMPT), generator=torch.Generator().manual_seed(1))
    rate, expected = 0.02, []
    stock = random_model(torch.float32).to(device).train()
    optimizer = torch.optim.SGD(stock.parameters(), lr=rate)
    for ids in rows.to(device).split(1):
        with torch.autocast(device.type, torch.bfloat16):
            loss = stock(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    settings = {"optim": "sgd", "learning_rate": rate, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(str(tmp_path), bf16=True, use_cpu=not ON_GPU, **settings)
    samples = [{"input_ids": ids, "labels": ids} for ids in rows]
    trainer = parallelize_trainer(Trainer(random_model(torch.float32), arguments, train_dataset=samples))
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    show(f"losses under Trainer: {losses}\nof one process: {expected}")
    assert expected[-1] < 0.7 * expected[0], "the loss must fall by far more than the tolerance"
    assert losses == pytest.approx(expected, rel=2**-8)
