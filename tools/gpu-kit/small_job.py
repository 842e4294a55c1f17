"""A small mixed-precision job for the GPU kit to watch, and a twin of it with a known fault."""

import argparse

import torch

STEPS = 8
PASSES = 2


def train(device: str, clips_while_scaled: bool) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for _ in range(STEPS):
        for _ in range(PASSES):
            inputs = torch.randn(32, 64, device=device)
            with torch.autocast(device, dtype=torch.float16):
                loss = torch.nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
            scaler.scale(loss / PASSES).backward()
        if not clips_while_scaled:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cuda", "cpu"))
    parser.add_argument("--clip-while-scaled", action="store_true")
    arguments = parser.parse_args()
    train(arguments.device, arguments.clip_while_scaled)
