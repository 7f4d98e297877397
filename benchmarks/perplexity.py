"""A language model's perplexity on one long text, in each 8-bit mode and without.

    torchrun --nproc-per-node 2 -m benchmarks.perplexity

The model runs in fp32, under Ulysses. On a CPU the reference backend imitates the 8-bit kernels.
"""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from benchmarks.quantization import ACTIVATIONS_VERSION, MODES
from sp_attn import Quantization
from sp_attn.bench.flags import output_file
from sp_attn.bench.instruments import describe_machine
from sp_attn.bench.world import init_world
from sp_attn.integrations.transformers import parallelize, token_log_probs
from sp_attn.plan.flag_types import FORMATS_METAVAR, formats, positive_int

SAVED_QUERIES = 512


def save_activations(model: Any, ids: Tensor, path: Path) -> None:
    """Of an early, a middle and a late layer, in bf16: the last queries, and all keys and values."""
    count = model.config.num_hidden_layers
    layers: dict[str, list[Tensor]] = {}

    def recording(module: Any, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Any:
        if module.layer_idx in (count // 10, count // 2, count - 1 - count // 10):
            tensors = q[:, :, -SAVED_QUERIES:], k, v
            layers[f"layer {module.layer_idx}"] = [x.transpose(1, 2).bfloat16().contiguous().cpu() for x in tensors]
        return AttentionInterface()["sdpa"](module, q, k, v, *arguments, **options)

    AttentionInterface.register("recording", recording)
    model.set_attn_implementation("recording")
    model(ids, use_cache=False, logits_to_keep=1)
    torch.save({"version": ACTIVATIONS_VERSION, "layers": layers}, path)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the data model in Python's own manual")
    parser.add_argument("--tokens", type=positive_int, default=4096, help="from the text's start (default: 4096)")
    parser.add_argument("--modes", nargs="+", type=formats, default=[*map(formats, MODES)], metavar=FORMATS_METAVAR)
    parser.add_argument("--save-activations", type=output_file, metavar="FILE", help="for benchmarks.quantization")
    args = parser.parse_args(argv)
    text = args.text.read_text() if args.text else topics["specialnames"]
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[
        :, : args.tokens
    ]
    if ids.shape[1] < args.tokens:
        parser.error(f"the text has only {ids.shape[1]} tokens; lower --tokens, or give a longer --text")
    device = init_world(timeout_s=1800)
    if dist.get_world_size() == 1 and any(exchange for _, exchange in args.modes):
        parser.error("one rank exchanges nothing; start two or more with torchrun, or name --modes such as fp8-none")
    stock, ids = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device), ids.to(device)

    def say(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    if args.save_activations and dist.get_rank() == 0:
        save_activations(copy.deepcopy(stock), ids, args.save_activations)
    say(
        f"{args.model}, {args.tokens:,} tokens, {dist.get_world_size()} ranks on {describe_machine(device)['device']}\n"
    )
    say("| Kernel | Exchange | Perplexity | Change | Mean change of a token's log-probability |\n|---|---|---|---|---|")
    exact = None
    for kernel, exchange in [(None, None), *args.modes]:
        model = parallelize(copy.deepcopy(stock), strategy="ulysses", quantization=Quantization(kernel, exchange))
        log_probs = token_log_probs(model, ids)
        exact = log_probs if exact is None else exact
        perplexity, change = (-log_probs.mean()).exp(), (exact - log_probs).mean().expm1()
        by_token = (log_probs - exact).abs().mean()
        say(f"| {kernel or '-'} | {exchange or '-'} | {perplexity:.3f} | {change:+.2%} | {by_token:.4f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
