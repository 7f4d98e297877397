"""Tiny random models, and comparing a parallelized one with its stock self.

Checks come after a case's last collective, so a failure on one rank leaves the ranks in step.
"""

import copy
import inspect
from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers

from sp_attn.bench.world import init_world
from sp_attn.integrations.transformers import last_layout, parallelize
from tests.distributed.harness import RANK, SIZE

VOCABULARY = 64
FIVE = ("Llama", "Qwen3", "Mistral", "Gemma2", "GptOss")

_COMMON = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
    "initializer_range": 0.2,  # large enough for attention to be far from uniform
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "use_sliding_window": True}
_SPECIAL = {
    "Mistral": {"sliding_window": 5},
    "Gemma2": {**_MIXED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5},
    "GptOss": {**_MIXED, **_EXPERTS},
    "Mixtral": _EXPERTS,
    "Qwen2Moe": {**_MIXED, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 16},  # the window is in the mask alone
    "Qwen3Moe": {**_QWEN_EXPERTS, "sliding_window": 5},
    **dict.fromkeys(("Cohere2", "Gemma3", "Olmo3"), _MIXED),
}


@pytest.fixture(scope="session", autouse=True)
def device():
    yield from joined_world(timeout_s=120)


def joined_world(timeout_s):
    """Yields this rank's device while it is in the process group."""
    yield init_world(timeout_s=timeout_s)
    if dist.is_initialized():  # each file that imports this has a copy of its own
        dist.barrier()
        dist.destroy_process_group()


def build(family="Llama", seed=0, head="ForCausalLM", **changes):
    """Its attention is the library's plain maths, which has windows, softcap and sinks."""
    model_class = getattr(transformers, family + head)
    settings = copy.deepcopy({**_COMMON, **_SPECIAL.get(family, {}), **changes})
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**settings, attn_implementation="eager"))


@cache
def _built(family):
    return build(family)


def pair(family="Llama", group=None, config=None, **options):
    stock = build(family, **config) if config else copy.deepcopy(_built(family))
    return stock, parallelize(copy.deepcopy(stock), group, **options)


def tokens(batch, length, seed=0):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def left_padded(*lengths):
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}


def packed(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def passed(model, cache):
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def cache_of(outputs):
    return outputs["cache" if "cache" in outputs else "past_key_values"]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5)


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def averaged(x):
    dist.all_reduce(x)
    return x / SIZE


def from_first_rank(make):
    box = [make() if RANK == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def assert_trains_alike(stock, model, stock_inputs=None, rows=..., **inputs):
    """`rows` selects the tokens whose logits are defined."""
    expected, got = stock(**{**inputs, "use_cache": False, **(stock_inputs or {})}), model(**inputs)
    expected.loss.backward()
    got.loss.backward()
    logits, mean = last_layout(model).gather(got.logits.detach()), averaged(gradients(model))
    assert_close(got.loss, expected.loss)
    assert_close(logits[rows], expected.logits[rows])
    assert_close(mean, gradients(stock))
    return got


def assert_generates_alike(stock, model, **settings):
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, **settings}
    got, expected = model.eval().generate(**settings), stock.eval().generate(**settings)
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(got.logits, expected.logits)
