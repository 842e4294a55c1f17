"""Counts each parameter's updates apart from the optimizer, so that one that loses count shows."""

from torch import Tensor

from optbench.adapters.adapter import Adapter

MOST_PENDING = 64


class Counts:
    def __init__(self) -> None:
        self.applied: dict[int, int] = {}  # by id
        self.steps = 0  # that were applied, since the recorder was made
        self.pending: list[tuple[list[int], Tensor]] = []

    def with_gradients(self, adapter: Adapter, start: int | None) -> list[int]:
        """Their ids. A parameter that is new gets the optimizer's count; or `start`, if it has kept
        up with the others."""
        updated: dict[int, None] = {}
        new = {}
        for group, param in adapter.parameters():
            if id(param) not in self.applied:
                new[id(param)] = adapter.count(group, param)
            if adapter.gradient(param) is not None:
                updated[id(param)] = None
        most = max(new.values(), default=0)
        for key, count in new.items():
            has_kept_up = count == most and (count > 0 or key in updated)
            self.applied[key] = start if start is not None and has_kept_up else count
        return list(updated)

    def advance(self, updated: list[int], overflow: Tensor | None) -> None:
        """Reading a fused step's overflow flag waits for the GPU, so that is put off."""
        if overflow is None:
            self.steps += 1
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
        self.settle()
        self.applied.clear()
