"""Fine-tunes a language model with Muon for its blocks' matrices, and AdamW for the rest.

optbench watch -- python examples/muon_fine_tune.py README.md
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--blocks", type=int, default=1, help="train only this many last blocks")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train().requires_grad_(False)
    blocks = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    params = list(blocks[-arguments.blocks :].requires_grad_(True).parameters())
    optimizers = [
        torch.optim.Muon([p for p in params if p.ndim == 2], lr=2e-3),
        torch.optim.AdamW([p for p in params if p.ndim != 2], lr=1e-4),
    ]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text(), verbose=False).input_ids)

    for step in range(1, arguments.steps + 1):
        batch = tokens[torch.randint(len(tokens) - 64, (4, 1)) + torch.arange(64)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
