"""A trained model with 9 and 3 heads against its stock self, in fp32. Runs on every rank of a torchrun launch."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.parity import rouge_l
from sp_attn.integrations.transformers import parallelize
from tests.distributed.harness import RANK
from tests.integrations.transformers_models import device, from_first_rank  # noqa: F401

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOG = (
    "The lighthouse log for March lists eleven storms. On the third, the lamp failed shortly after midnight and was "
    "relit within the hour. On the ninth, a fishing boat ran aground on the northern reef, and its crew of four walked "
    "ashore at low tide. Supplies came twice: flour, oil and coal on the twelfth, and rope, paint and letters on the "
    "twenty-sixth. The fog signal sounded for ninety hours in all, more than in any month since the station opened. "
    "The inspector, who arrived on the last day of the month, wrote in his report that the tower needed"
)
PROMPTS = ["Hi", "The capital of France is", "def fibonacci(n):\n    if n < 2:\n", _LOG[:150], _LOG[:512]]
CASES = {"one prompt": (PROMPTS[1:2], None), "five prompts": (PROMPTS, None), "chunks of 5": (PROMPTS[2:3], 5)}


def load():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, local_files_only=True)


@pytest.fixture(scope="module")
def model():
    model = parallelize(load())
    model.generation_config.eos_token_id = None  # all rows run for 32 tokens
    return model


@torch.no_grad()
def stock_logits_along(prompts, continuations):
    """[batch, 32, vocabulary]. If each step's largest is the next token, that is the stock model's greedy text.

    One pass over each unpadded text is quicker than generate(), and involves no cache.
    """
    stock = load()
    texts = (torch.cat([prompt, ids[:-1]]) for prompt, ids in zip(prompts, continuations, strict=True))
    return torch.cat([stock(text[None], logits_to_keep=32, use_cache=False).logits for text in texts])


@pytest.mark.parametrize("case", CASES)
def test_generation_equals_the_stock_models(model, case):
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", local_files_only=True)
    prompts, chunk = CASES[case]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    settings = {"max_new_tokens": 32, "do_sample": False, "prefill_chunk_size": chunk}
    outputs = model.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
    ids, logits = outputs.sequences[:, inputs.input_ids.shape[1] :], torch.stack(outputs.logits, 1)
    unpadded = [row[mask.bool()] for row, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
    stock_logits = from_first_rank(lambda: stock_logits_along(unpadded, ids))
    stock_ids = stock_logits.argmax(-1)
    assert ids.shape[1] == 32 and torch.equal(ids, stock_ids)

    top, stock_top = (x[:, :5].log_softmax(-1).topk(5) for x in (logits, stock_logits))
    gaps = float((logits - stock_logits).abs().max()), float((top.values - stock_top.values).abs().max())
    rouge = min(map(rouge_l, tokenizer.batch_decode(ids), tokenizer.batch_decode(stock_ids)))
    if RANK == 0:
        print(f"\n{case}: logits within {gaps[0]:.1e}, top-5 log-probabilities within {gaps[1]:.1e}, ROUGE-L {rouge}")
    assert torch.equal(top.indices.sort().values, stock_top.indices.sort().values)
    assert max(gaps) < 1e-3 and rouge > 0.99
