"""Chooses which elements of a large tensor to keep. It draws no random numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A whole number of any optimizer's blocks.
BLOCK = 256
LEAST_BUDGET = 8 * BLOCK

Ranges = list[list[int]]


def spread(items: Sequence[int], count: int) -> set[int]:
    """Evenly, with both ends."""
    if len(items) <= count:
        return set(items)
    return {items[turn * (len(items) - 1) // (count - 1)] for turn in range(count)}


def live_blocks(grad: Tensor) -> list[int]:
    flat = grad.reshape(-1)
    whole = flat[: flat.numel() // BLOCK * BLOCK].view(-1, BLOCK)
    return list(whole.any(dim=1).nonzero().flatten().tolist())


class Sampler:
    """Half of a budget is spread over the tensor, and a quarter follows the live gradients of each
    step. The rest stays with those of a stretch's first step, so that a replay has some throughout.
    """

    def __init__(self, budget: int | None) -> None:
        if budget is not None and budget < LEAST_BUDGET:
            raise ValueError(f"max_elements must be None or at least {LEAST_BUDGET}, not {budget}")
        self.budget = budget
        self.first_live: dict[str, set[int]] = {}

    def start_stretch(self) -> None:
        self.first_live.clear()

    def ranges(self, name: str, length: int, grad: Tensor | None) -> Ranges | None:
        """None for all of it."""
        if self.budget is None or length <= self.budget:
            return None
        quarter = self.budget // BLOCK // 4
        blocks = spread(range(-(-length // BLOCK)), 2 * quarter)
        if grad is not None:
            live = spread(live_blocks(grad), quarter)
            self.first_live.setdefault(name, live)
            blocks |= live
        ranges: Ranges = []
        for block in sorted(blocks | self.first_live.get(name, set())):
            begin, end = block * BLOCK, min((block + 1) * BLOCK, length)
            if ranges and ranges[-1][1] == begin:
                ranges[-1][1] = end
            else:
                ranges.append([begin, end])
        return ranges


def sample(values: Tensor, ranges: Ranges | None) -> Tensor:
    """A contiguous copy on the host."""
    if ranges is not None:
        flat = values.reshape(-1)
        values = torch.cat([flat[begin:end] for begin, end in ranges])
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


def sum_of_squares(values: Tensor) -> float:
    """In double, a piece at a time."""
    pieces = values.reshape(-1).split(1 << 20)
    return float(sum(torch.linalg.vector_norm(piece, dtype=torch.float64) ** 2 for piece in pieces))
