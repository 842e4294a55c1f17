"""Fine-tunes a language model on a text file, and records its optimizer.

python examples/fine_tune.py TEXT trace/ && optbench check trace/ && optbench run --grads trace/
"""

import argparse
from pathlib import Path

import optbench
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every-step", action="store_true", help="for a replay with no resampling")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text(), verbose=False).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    if arguments.every_step:
        optbench.record(optimizer, model, arguments.trace, arguments.steps, max_elements=8192)
    else:
        optbench.record(optimizer, model, arguments.trace)

    for step in range(1, arguments.steps + 1):
        starts = torch.randint(len(tokens) - 64, (2,))
        batch = torch.stack([tokens[start : start + 64] for start in starts])
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
