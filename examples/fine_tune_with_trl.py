"""Fine-tune SmolLM2 on packed text with TRL, with each sequence shared among ranks.

    torchrun --nproc-per-node 2 examples/fine_tune_with_trl.py
    torchrun --nproc-per-node 8 examples/fine_tune_with_trl.py --text book.txt --tokens 8192 --degree 4

Each paragraph of the text is a document. Without --text, it is the language reference that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from sp_attn.integrations.transformers import parallelize_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stock_trainer(text: Path | None, tokens: int, steps: int, output: str) -> SFTTrainer:
    whole = text.read_text(encoding="utf-8-sig") if text else "\n\n".join(topics.values())
    paragraphs = [paragraph for paragraph in whole.split("\n\n") if paragraph.strip()]
    on_gpu = torch.cuda.is_available()
    config = SFTConfig(
        output,
        packing=True,
        max_length=tokens,
        max_steps=steps,
        per_device_train_batch_size=1,  # for each group of ranks
        learning_rate=1e-3,
        logging_steps=1,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        report_to="none",
    )
    set_seed(0)  # the same adapter on every rank
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return SFTTrainer(MODEL, config, train_dataset=Dataset.from_dict({"text": paragraphs}), peft_config=adapter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=256, help="in one packed sequence")
    parser.add_argument("--degree", type=int, help="ranks that share a sequence; all by default")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--output", default="fine-tuned", help="the folder for checkpoints")
    arguments = parser.parse_args()

    trainer = stock_trainer(arguments.text, arguments.tokens, arguments.steps, arguments.output)
    parallelize_trainer(trainer, arguments.degree).train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
