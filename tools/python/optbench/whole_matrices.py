"""Chooses the tensors that are saved whole, since a sample says nothing of a matrix's update."""

import math
from collections import Counter
from collections.abc import Hashable

DEFAULT_BUDGET = 1 << 24
# Matrices are saved at these recorded steps of a launch, and at each multiple of _LATER. A
# warm-up may hide the first updates, and step 1 hides Nesterov.
_EARLY = (1, 2, 10)
_LATER = 20
# The share of the budget for the first occasion, and for a kind that has been saved before.
_SMALL_SHARE = 8


class WholeMatrices:
    """`budget` is the most elements of logical tensors that one step saves in this way. The choice
    depends only on names and logical shapes, so the ranks that share a tensor all make it."""

    def __init__(self, budget: int) -> None:
        if budget < 0:
            raise ValueError(f"matrix_elements must not be negative, and is {budget}")
        self.budget = budget
        self.recorded = 0
        self.turns: Counter[Hashable] = Counter()  # how often each name and each kind was chosen

    def choose(self, tensors: dict[str, tuple[tuple[int, ...], Hashable]]) -> set[str]:
        """`tensors` gives each one's shape, and whatever else makes it a kind of its own."""
        self.recorded += 1
        if self.recorded not in _EARLY and self.recorded % _LATER:
            return set()
        of_kind = {}
        for name in sorted(tensors, key=self.turns.__getitem__, reverse=True):
            of_kind[tensors[name]] = name
        chosen: set[str] = set()
        used = 0
        for kind in sorted(of_kind, key=lambda kind: (self.turns[kind], math.prod(kind[0]))):
            size = math.prod(kind[0])
            is_new = self.recorded > 1 and not self.turns[kind]
            if used + size <= self.budget // (1 if is_new or not chosen else _SMALL_SHARE):
                used += size
                chosen.add(of_kind[kind])
                self.turns[of_kind[kind]] += 1
                self.turns[kind] += self.recorded > 1
        return chosen
