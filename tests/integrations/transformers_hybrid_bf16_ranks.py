"""A model with Qwen3.5's layers in bf16, on fla's kernels. Runs on every rank of a torchrun launch, over NCCL.

The reference is one device in fp32, and the yardstick its distance from one device in bf16. Both run Transformers'
PyTorch kernels, so fla is not compared with itself, and tunes for one shape only. Without a GPU a small model runs on
those kernels throughout.
"""

import copy
import inspect
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from sp_attn.features.recurrent import scans
from sp_attn.integrations.transformers import parallelize
from tests.distributed.harness import ON_GPU
from tests.integrations.transformers_bf16_ranks import assert_as_accurate, show  # noqa: F401
from tests.integrations.transformers_models import averaged, cache_of, joined_world, passed

PROMPT, STEPS = (4093, 4) if ON_GPU else (253, 2)
WIDTH, HEAD_DIM, KEY_HEADS = (1024, 128, 16) if ON_GPU else (64, 8, 2)
IDS = torch.randint(1, 512, (1, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="session", autouse=True)
def device():
    """fla tunes its kernels for minutes, and one rank may wait that long for another."""
    yield from joined_world(timeout_s=900 if ON_GPU else 120)


@pytest.fixture(scope="module")
def models(device):
    config = transformers.Qwen3_5TextConfig(
        **{"vocab_size": 512, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 4},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 2 * HEAD_DIM},
        **{"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": 2 * KEY_HEADS},
        **{"linear_key_head_dim": HEAD_DIM, "linear_value_head_dim": HEAD_DIM},
    )
    torch.manual_seed(0)
    stock = transformers.Qwen3_5ForCausalLM(config)
    for layer in stock.model.layers[:3]:  # states that last for hundreds of tokens, and so cross the shards' edges
        torch.nn.init.uniform_(layer.linear_attn.A_log, -8, -4)
    stock = stock.to(device, torch.bfloat16)
    return {"fp32": copy.deepcopy(stock).float(), "stock": stock, "split": parallelize(copy.deepcopy(stock))}


def choices_for(name):
    """Transformers' own `torch_function` for a kernel, and the `implementation` that it prefers."""
    kernel = getattr(qwen, name)
    if isinstance(kernel, torch.nn.Module):  # the package `kernels`, if installed, wraps it in one
        kernel = inspect.getclosurevars(kernel.forward).nonlocals["func"]
    return inspect.getclosurevars(kernel).nonlocals


def results_of(models, run):
    """`run(model)` for each."""
    results = {}
    with ExitStack() as stack:
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            stack.enter_context(patch.object(qwen, name, choices_for(name)["torch_function"]))
        results |= {name: run(models[name]) for name in ("fp32", "stock")}
    with patch.object(scans, "by_passing_states", wraps=scans.by_passing_states) as passing:
        results["split"] = run(models["split"])
    assert passing.call_count == 3
    return results


@pytest.mark.skipif(not ON_GPU, reason="fla's kernels need a GPU")
def test_the_model_calls_fla():
    """Transformers falls back to its PyTorch kernels if fla is missing or does not import."""
    assert choices_for("torch_chunk_gated_delta_rule")["implementation"].__module__.startswith("fla.")


@pytest.mark.parametrize("steps", [0, STEPS], ids=["prefill", "decode"])
@torch.no_grad()
def test_inference(models, show, steps):  # noqa: F811
    def run(model):
        ids = IDS.to(model.device)
        outputs = model.eval()(ids[:, :PROMPT], use_cache=True)
        past = passed(model, cache_of(outputs))
        decoded = [model(ids[:, token : token + 1], **past).logits for token in range(PROMPT, PROMPT + steps)]
        return torch.cat(decoded, 1) if steps else outputs.logits

    assert_as_accurate(show, "decode" if steps else "prefill", results_of(models, run))


@pytest.fixture(scope="module")
def slopes(models):
    """Of one training step, by model and weight."""

    def run(model):
        ids = IDS[:, :PROMPT].to(model.device)
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        return {name: weight.grad.float() for name, weight in model.named_parameters()}

    results = results_of(models, run)
    return results | {"split": {name: averaged(x) for name, x in results["split"].items()}}


# The gates' gradients are small beside the others, and would hide among them.
@pytest.mark.parametrize("part", ["", "in_proj_qkv", "in_proj_a", "in_proj_b", "conv1d"])
def test_a_training_step(slopes, show, part):  # noqa: F811
    chosen = {who: [x.flatten() for name, x in found.items() if part in name] for who, found in slopes.items()}
    assert_as_accurate(show, f"gradients of {part or 'all'}", {who: torch.cat(x) for who, x in chosen.items()})
