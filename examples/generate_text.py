"""Generate from a causal language model whose prompt and cache are shared among ranks.

    torchrun --nproc-per-node 2 examples/generate_text.py
    torchrun --nproc-per-node 2 examples/generate_text.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Without --model, a tiny random Llama continues the prompt's bytes with noise.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, DynamicCache, LlamaConfig

from sp_attn.integrations.transformers import parallelize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a model's id or folder")
    parser.add_argument("--prompt", default="The three longest rivers in the world are")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--chunk", type=int, help="prefill this many tokens at a time")
    parser.add_argument("--sample", action="store_true")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group()  # NCCL on GPUs, gloo on CPUs
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    if arguments.model:
        tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    else:
        torch.manual_seed(0)  # the same weights on every rank
        tokenizer = ByT5Tokenizer(extra_ids=0)
        sizes: Any = {"vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 256}
        config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model = parallelize(model.to(device).eval())

    cache: Any = DynamicCache()  # passed only to read its size below
    ids = model.generate(
        **tokenizer(arguments.prompt, return_tensors="pt").to(device),
        past_key_values=cache,
        max_new_tokens=arguments.new_tokens,
        prefill_chunk_size=arguments.chunk,
        do_sample=arguments.sample,
    )
    if dist.get_rank() == 0:
        print(repr(tokenizer.decode(ids[0], skip_special_tokens=True)))
        held = sum(layer.nbytes for layer in cache.layers)
        print(f"{cache.get_seq_length()} tokens cached, in {held:,} bytes on this rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
