"""Chooses which elements of a large tensor to keep. It draws no random numbers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from optbench.whole_matrices import DEFAULT_BUDGET, WholeMatrices

# Samples are made of blocks of this length, which any optimizer's own block length divides.
BLOCK = 256
LEAST_BUDGET = 8 * BLOCK
SMALL_SHARE = 32
# With the default steps, all tensors together get this many elements, in the full and in the small
# sample. That keeps 100,000 steps under 1 GiB. A tensor's metadata, probes and share of the saved
# states take as many bytes as OVERHEAD elements do.
FULL_RATION = 1 << 21
SMALL_RATION = 1 << 17
LEAST_RATION = 1 << 14
OVERHEAD = 200

Ranges = list[list[int]]


def spread(items: Sequence[int], count: int) -> set[int]:
    """Picks `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return set(items)
    return {items[turn * (len(items) - 1) // max(count - 1, 1)] for turn in range(count)}


def live_blocks(grad: Tensor) -> list[int]:
    flat = grad.reshape(-1)
    whole = flat[: flat.numel() // BLOCK * BLOCK].view(-1, BLOCK)
    return list(whole.any(dim=1).nonzero().flatten().tolist())


def _ranges_of(blocks: Iterable[int], length: int) -> Ranges:
    ranges: Ranges = []
    for block in sorted(blocks):
        begin, end = block * BLOCK, min((block + 1) * BLOCK, length)
        if ranges and ranges[-1][1] == begin:
            ranges[-1][1] = end
        else:
            ranges.append([begin, end])
    return ranges


def both_ends(length: int) -> Ranges | None:
    """The first and the last block, which every sample has. None for all of a short tensor."""
    return _ranges_of({0, (length - 1) // BLOCK}, length) if length > 2 * BLOCK else None


class Sampler:
    """Spreads half of the budget over the tensor, and a quarter over the blocks whose gradient is
    not zero in this step. The rest stays on those of the first step, so that a replay can
    follow some throughout."""

    def __init__(
        self, budget: int | None, is_rationed: bool = False, matrix_budget: int = DEFAULT_BUDGET
    ) -> None:
        if budget is not None and budget < LEAST_BUDGET:
            raise ValueError(f"max_elements must be None or at least {LEAST_BUDGET}, not {budget}")
        self.budget, self.is_rationed = budget, is_rationed
        self.allotted: dict[str, int] = {}  # by name: the tensor's budget in this step
        self.is_small = False
        self.whole_matrices = WholeMatrices(matrix_budget)
        self.idle: set[str] = set()  # the tensors that had no gradient in the last recorded step
        self.first_live: dict[str, list[int]] = {}
        # By tensor name: a block whose sums looked wrong. The next sample includes it, to show why.
        self.suspects: dict[str, int] = {}

    def allot(self, lengths: dict[str, int]) -> None:
        """Shares a step's ration out. If that leaves a tensor less than its two ends, an even
        spread of the tensors gets those, and the others are covered by their block sums alone."""
        if self.budget is None:
            return
        each = max(LEAST_BUDGET, self.budget // SMALL_SHARE) if self.is_small else self.budget
        ration = SMALL_RATION - OVERHEAD * len(lengths) if self.is_small else FULL_RATION
        ration = max(ration, LEAST_RATION)

        def total() -> int:
            return sum(min(length, each) for length in lengths.values())

        while self.is_rationed and total() > ration and each > 2 * BLOCK:
            each = max(each // 2, 2 * BLOCK)
        self.allotted = dict.fromkeys(lengths, each)
        if self.is_rationed and total() > ration:
            kept = spread(range(len(lengths)), ration // each)
            self.allotted = {name: each * (n in kept) for n, name in enumerate(lengths)}

    def ranges(self, name: str, length: int, grad: Tensor | None) -> Ranges | None:
        """The ranges of a tensor's elements to save, or None to save all of them."""
        if self.budget is None or length <= max(budget := self.allotted[name], 2 * BLOCK):
            return None
        every = range(-(-length // BLOCK))
        suspects = {block for block in [self.suspects.pop(name, -1)] if block in every}
        if budget < LEAST_BUDGET:
            # A last, partial block has no sums, so it is always kept.
            partial = {every[-1]} if length % BLOCK else set()
            inner = [block for block in self.first_live.get(name, [])[1:-1] if block in every]
            blocks = {0, every[-1], *spread(inner, budget // BLOCK - 2)} if budget else set()
            return _ranges_of(blocks | suspects | partial, length)
        small = min(budget, max(LEAST_BUDGET, self.budget // SMALL_SHARE))
        quarter, small_quarter = budget // BLOCK // 4, small // BLOCK // 4
        # The small sample's blocks are in the large one too. The two spreads share their ends.
        blocks = spread(every, 2 * small_quarter) | spread(every, 2 * (quarter - small_quarter + 1))
        if grad is not None:
            live = live_blocks(grad)
            if live and name not in self.first_live:
                self.first_live[name] = sorted(spread(live, quarter))
            blocks |= spread(live, quarter - len(suspects))
        kept = {block for block in spread(self.first_live.get(name, []), quarter) if block in every}
        return _ranges_of(blocks | suspects | kept, length)


def sample(values: Tensor, ranges: Ranges | None) -> Tensor:
    """A contiguous copy, on the host, of the elements in `ranges`."""
    if ranges is not None:
        flat = values.reshape(-1)
        values = torch.cat([flat[begin:end] for begin, end in ranges or [[0, 0]]])
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)
