"""One training run of the study's language model, with a format in the loop."""

from collections.abc import Iterator
from pathlib import Path

import torch
from flat_adam import FlatAdam, FlatModel
from tasks import Task, lr_factor
from variants import Variant


class Training:
    """The seed picks the first weights, the batches and the stochastic roundings."""

    def __init__(self, build: Path, task: Task, variant: Variant, beta2: float, seed: int) -> None:
        self.task, self.peak_lr = task, task.lr * variant.lr_factor
        torch.manual_seed(seed)
        self.draws = torch.Generator().manual_seed(seed)
        self.flat = FlatModel(task.model())
        if variant.is_nudged:
            self.flat.weights.nextafter_(torch.tensor(torch.inf))
        self.adam = FlatAdam(build, self.flat, variant.flags, beta2, seed)
        self.adam.update_model()

    def steps(self, count: int) -> Iterator[float]:
        """Takes the steps, and yields each one's lr between its gradient and its update."""
        for done in range(count):
            self.flat.take_clipped_gradient(self.task.loss(self.flat.model, self.draws))
            lr = self.peak_lr * lr_factor(done, count)
            yield lr
            self.adam.step(lr)
            self.adam.update_model()

    def final_loss(self, steps: int) -> float:
        for _ in self.steps(steps):
            pass
        return self.task.held_out_loss(self.flat.model)
