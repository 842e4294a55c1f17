"""An ordinary Hugging Face fine-tune, which knows nothing of optbench.

optbench watch -- python examples/hf_trainer.py TEXT
optbench watch -- python examples/hf_trainer.py TEXT --resume out/checkpoint-4
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--resume", help="a checkpoint's folder")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(), verbose=False).input_ids
    rows = [tokens[start : start + TOKENS] for start in range(0, len(tokens) - TOKENS, TOKENS)]
    settings = TrainingArguments(
        "out",
        max_steps=arguments.steps,
        save_steps=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-4,
        weight_decay=0.1,
    )
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, settings, train_dataset=dataset).train(arguments.resume)


if __name__ == "__main__":
    main()
