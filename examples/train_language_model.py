"""Train a causal language model with each sequence shared among ranks, under FSDP2.

    torchrun --nproc-per-node 2 examples/train_language_model.py
    torchrun --nproc-per-node 8 examples/train_language_model.py --model Qwen/Qwen3-0.6B --tokens 65536 --replicas 2

The data are packed documents that count upwards from a random token. Without --model, a tiny random Llama learns them.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

from sp_attn.integrations.transformers import parallelize


def load(name: str | None) -> Any:
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)  # the same weights on every rank
    sizes: Any = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=2))


def packed_batch(tokens: int, vocabulary: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    lengths = (tokens // 4, tokens - tokens // 4)
    positions = [torch.arange(length) for length in lengths]
    ids = torch.cat([(torch.randint(vocabulary, (), generator=generator) + run) % vocabulary for run in positions])
    position_ids = torch.cat(positions)
    labels = ids.masked_fill(position_ids == 0, -100)  # no document predicts the next one's first token
    return {"input_ids": ids[None], "position_ids": position_ids[None], "labels": labels[None]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a model's id or folder")
    parser.add_argument("--tokens", type=int, default=256, help="in one sequence")
    parser.add_argument("--replicas", type=int, default=1, help="groups of ranks, each with data of its own")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group()  # NCCL on GPUs, gloo on CPUs
    ranks = dist.get_world_size()
    if arguments.replicas < 1 or ranks % arguments.replicas:
        parser.error(f"--replicas must divide the number of ranks, {ranks}")
    mesh = init_device_mesh(device.type, (arguments.replicas, ranks // arguments.replicas), mesh_dim_names=("dp", "sp"))

    model = parallelize(load(arguments.model).train(), mesh["sp"])
    model.gradient_checkpointing_enable()
    everyone = init_device_mesh(device.type, (ranks,))  # gradients are averaged over both dimensions
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=everyone, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5 if arguments.model else 3e-3)

    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())  # the ranks of a replica read the same batches
    for step in range(arguments.steps):
        batch = packed_batch(arguments.tokens, model.config.vocab_size, data)
        loss = model(**{name: x.to(device) for name, x in batch.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
