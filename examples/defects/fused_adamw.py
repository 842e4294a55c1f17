"""A correct script that meets a defect of PyTorch 2.13's fused AdamW on a CPU, and trains on.

It saves a checkpoint, and resumes it with the model in the channels-last memory format. The fused
kernel pairs weights and moments by address, so each weight then gets another's moments.

optbench watch -- python examples/defects/fused_adamw.py
optbench watch -- python examples/defects/fused_adamw.py --fix
"""

import argparse
import copy

import torch
from torch import nn


def make_job(memory_format: torch.memory_format) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 1))
    model.to(memory_format=memory_format)
    return model, torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1, fused=True)


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(10):
        images = torch.randn(64, 3, 8, 8)
        loss = nn.functional.mse_loss(model(images)[:, 0], 8 * images[:, 0].mean((1, 2)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="give the moments their weights' layout")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model, optimizer = make_job(torch.contiguous_format)
    train(model, optimizer)
    weights, moments = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    model, optimizer = make_job(torch.channels_last)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    if arguments.fix:
        for weight, state in optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.empty_like(weight).copy_(state[name])
    train(model, optimizer)


if __name__ == "__main__":
    main()
