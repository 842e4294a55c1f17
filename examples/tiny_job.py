"""A small, ordinary job for the guide. It needs only PyTorch, and knows nothing of optbench.

optbench watch --trace trace -- python examples/tiny_job.py
optbench watch --trace trace -- python examples/tiny_job.py --resume out/step-20.pt
"""

import argparse
from pathlib import Path

import torch
from torch import nn

STEPS, SAVE_EVERY, MICROBATCHES, VOCABULARY = 40, 20, 4, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", type=Path, help="a checkpoint")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.LayerNorm(64), nn.Linear(64, VOCABULARY))
    optimizer = torch.optim.AdamW(model.named_parameters(), 1e-2, (0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, 1e-3)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if arguments.resume:
        for name, state in torch.load(arguments.resume).items():
            parts[name].load_state_dict(state)

    Path("out").mkdir(exist_ok=True)
    for step in range(scheduler.last_epoch + 1, STEPS + 1):
        torch.manual_seed(step)
        for tokens in torch.randint(VOCABULARY, (MICROBATCHES, 64)):
            loss = nn.functional.cross_entropy(model(tokens), (7 * tokens + 1) % VOCABULARY)
            (loss / MICROBATCHES).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            print(f"step {step}: loss {loss.item():.3f}")
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states, f"out/step-{step}.pt")


if __name__ == "__main__":
    main()
