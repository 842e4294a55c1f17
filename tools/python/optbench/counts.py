"""Counts each parameter's updates apart from the optimizer, so that one that loses count shows."""

from torch import Tensor

MOST_PENDING = 64


class Counts:
    def __init__(self) -> None:
        self.applied: dict[int, int] = {}  # by id
        self.pending: list[tuple[list[int], Tensor]] = []

    def advance(self, updated: list[int], overflow: Tensor | None) -> None:
        """Reading a fused step's overflow flag waits for the GPU, so that is put off."""
        if overflow is None:
            for key in updated:
                self.applied[key] += 1
            return
        self.pending.append((updated, overflow.detach().clone()))
        if len(self.pending) == MOST_PENDING:
            self.settle()

    def settle(self) -> None:
        pending, self.pending = self.pending, []
        for updated, overflow in pending:
            if not overflow.item():
                self.advance(updated, None)

    def forget(self) -> None:
        self.applied.clear()
        self.pending.clear()
