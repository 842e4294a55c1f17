"""A small PyTorch job, for the tests of the recorder."""

import math

import optbench
import torch
from trace_harness import TraceTest


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 80), torch.nn.Tanh(), torch.nn.Linear(80, 3)]
    return torch.nn.Sequential(*layers).to(dtype)


def loss_of(model):
    return model(torch.randn(16, 64).to(next(model.parameters()).dtype)).float().square().mean()


def train(model, optimizer, steps=4, before=None, after=None):
    """`before` and `after` get each step's number, between backward and step, and after both."""
    for step in range(1, steps + 1):
        model.zero_grad()
        loss_of(model).backward()
        if before:
            before(step)
        optimizer.step()
        if after:
            after(step)


def scaled_run(model, optimizer, scaler, clip=None, overflows=(2,), unscales=True):
    for step in range(1, 6):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (math.inf if step in overflows else 1)).backward()
        if clip:
            if unscales:
                scaler.unscale_(optimizer)
            clip(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()


class RecorderTest(TraceTest):
    def record(self, optimizer, model, steps=9, **options):
        folder = self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        return optbench.record(optimizer, model, folder, steps, **options)

    def recorded(self, make_optimizer, dtype=torch.float32, **options):
        model = network(dtype)
        optimizer = make_optimizer(model.parameters())
        recorder = self.record(optimizer, model, **options)
        train(model, optimizer)
        return recorder.folder
