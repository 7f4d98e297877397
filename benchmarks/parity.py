"""Greedy generation by one language model under two settings: same tokens, log-probability gap, ROUGE-L, latency.

    torchrun --nproc-per-node 2 -m benchmarks.parity stock strategy=ring --model HuggingFaceTB/SmolLM2-135M-Instruct
    torchrun --nproc-per-node 2 -m benchmarks.parity backend=fa3 backend=torch --dtype bfloat16

A setting is `stock` (the model as loaded, on each rank alone) or options of `parallelize`, joined by commas.
Without --model it is a random Llama of head dim 128 on random tokens, which needs no network.
"""

import argparse
import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from sp_attn.bench.instruments import describe_machine, spread
from sp_attn.bench.timing import sample_in_turns
from sp_attn.bench.world import init_world, shares_gpus
from sp_attn.integrations.transformers import parallelize
from sp_attn.plan.flag_types import positive_int

PROMPT = "Explain in a few sentences why the sky is blue.\n"


def random_model(dtype: torch.dtype) -> Any:
    """Its weights are the same in every dtype, and large enough for attention to be far from uniform."""
    sizes = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    settings: dict[str, Any] = {**sizes, **heads, "pad_token_id": 0, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**settings, max_position_embeddings=2**20), dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.copy_((0.05 * torch.randn(weight.shape, generator=generator)).bfloat16())
    return model.eval()


def rouge_l(a: Sequence, b: Sequence) -> float:
    """F1 of the longest common subsequence; of characters, if given strings."""
    lengths = [0] * (len(b) + 1)
    for item in a:
        above = lengths.copy()
        for column, other in enumerate(b):
            lengths[column + 1] = above[column] + 1 if item == other else max(above[column + 1], lengths[column])
    return 2 * lengths[-1] / (len(a) + len(b)) if a or b else 1.0


def compare(tokens: Sequence[Tensor], logits: Sequence[Tensor]) -> tuple[int, float]:
    """Of two runs' [steps] and [steps, vocabulary]: the leading tokens alike, and the largest log-probability gap.

    The gap covers the steps up to the first unequal token, after which the runs have different inputs.
    """
    steps = min(map(len, tokens))
    alike = int((tokens[0][:steps] == tokens[1][:steps]).cumprod(0).sum())
    first, second = (x[: min(alike + 1, steps)].float().log_softmax(-1) for x in logits)
    return alike, float((first - second).abs().max())


def latencies(models: dict[str, Any], prompt: Tensor, new_tokens: int, rounds: int) -> list[str]:
    """Lines that give each model's time to its first token, and to its last. Collective."""
    calls: dict[str, Any] = {
        f"{name}, {count} new token(s)": partial(_greedy, model, prompt, min_new_tokens=count, max_new_tokens=count)
        for count in (1, new_tokens)
        for name, model in models.items()
    }
    samples = sample_in_turns("generate", calls, rounds, prompt.device, lambda _: None)
    return [
        f"median latency of {rounds} round(s) after {prompt.shape[1]} prompt tokens:",
        *(f"  {name}: {statistics.median(ms):.1f} ms (spread {spread(ms):.0%})" for name, ms in samples.items()),
    ]


def _greedy(model: Any, prompt: Tensor, **settings: Any) -> Any:
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, num_beams=1, **settings)


def _setting(text: str) -> tuple[str, dict[str, Any] | None]:
    if text == "stock":
        return text, None
    options: dict[str, Any] = {}
    for option in text.split(","):
        name, equals, value = option.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"expected stock, or options as in strategy=ring,backend=fa3; got {text}")
        options[name] = {"True": True, "False": False}.get(value, value)
        with suppress(ValueError):
            options[name] = int(value)
    return text, options


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs=2, type=_setting, metavar="SETTING")
    parser.add_argument("--model", help="a model's id or folder")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", help="a text; needs --model")
    prompt.add_argument("--prompt-tokens", type=positive_int, help="this many random tokens (512 without --model)")
    parser.add_argument("--new-tokens", type=positive_int, default=20)
    parser.add_argument("--rounds", type=positive_int, default=5, help="timed rounds, after a warm-up")
    arguments = parser.parse_args(argv)
    if arguments.prompt is not None and not arguments.model:
        parser.error("--prompt needs --model, since the random model has no tokenizer; use --prompt-tokens")
    return arguments


def report(arguments: argparse.Namespace, device: torch.device) -> str:
    dtype, tokenizer = getattr(torch, arguments.dtype), None
    load = partial(random_model, dtype)
    if arguments.model:
        load = partial(AutoModelForCausalLM.from_pretrained, arguments.model, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    models = [load() if options is None else parallelize(load(), **options) for _, options in arguments.settings]
    if tokenizer is None or arguments.prompt_tokens:
        shape, generator = (1, arguments.prompt_tokens or 512), torch.Generator().manual_seed(0)
        prompt = torch.randint(models[0].config.vocab_size, shape, generator=generator).to(device)
    else:
        prompt = tokenizer(arguments.prompt or PROMPT, return_tensors="pt").input_ids.to(device)

    settings = {"max_new_tokens": arguments.new_tokens, "return_dict_in_generate": True, "output_logits": True}
    outputs = [_greedy(model.to(device), prompt, **settings) for model in models]
    tokens = [output.sequences[0, prompt.shape[1] :] for output in outputs]
    alike, gap = compare(tokens, [torch.cat(output.logits) for output in outputs])
    texts = [x.tolist() if tokenizer is None else tokenizer.decode(x) for x in tokens]
    names = [f"{number}. {name}" for number, (name, _) in enumerate(arguments.settings, 1)]

    machine = describe_machine(device)["device"] + (", shared by the ranks" if shares_gpus() else "")
    lines = [
        f"{arguments.model or 'random Llama'} in {arguments.dtype}, {prompt.shape[1]} prompt tokens, "
        f"{dist.get_world_size()} rank(s) on {machine}",
        *(f"{name}: {text!r}" for name, text in zip(names, texts, strict=True)),
        f"token ids: {'identical' if torch.equal(*tokens) else f'differ after {alike}'}",
        f"largest log-probability gap: {gap:.2e}",
        f"ROUGE-L of the {'token ids' if tokenizer is None else 'characters'}: {rouge_l(*texts):.4f}",
        *latencies(dict(zip(names, models, strict=True)), prompt, arguments.new_tokens, arguments.rounds),
    ]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _arguments(argv)
    text = report(arguments, init_world(timeout_s=600))
    if dist.get_rank() == 0:
        print(text)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
