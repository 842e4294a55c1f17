"""Counts each parameter's updates independently, to catch an optimizer that loses count."""

from torch import Tensor

from optbench.adapters.adapter import Adapter

MOST_PENDING = 64


class Counts:
    def __init__(self) -> None:
        self.applied: dict[int, int] = {}  # each parameter's updates, by its id
        self.steps = 0  # steps applied since the recorder was made
        self.pending: list[tuple[list[int], Tensor]] = []

    def with_gradients(
        self, adapter: Adapter, start: int | None, ready: list[Tensor] | None
    ) -> dict[int, None]:
        """Returns the ids of the parameters that have a gradient, among `ready` if that is given.
        A parameter seen for the first time takes the optimizer's count, or `start` if it has kept
        up with the others."""
        new = {
            id(param): adapter.count(group, param)
            for group, param in adapter.parameters()
            if id(param) not in self.applied
        }
        params = [param for _, param in adapter.parameters()] if ready is None else ready
        updated = {id(param): None for param in params if adapter.counts_step(param)}
        most = max(new.values(), default=0)
        for key, count in new.items():
            has_kept_up = count == most and (count > 0 or key in updated or ready is not None)
            self.applied[key] = start if start is not None and has_kept_up else count
        return updated

    def advance(self, updated: list[int], overflow: Tensor | None) -> None:
        """Counts a step; a fused one later, since reading its overflow flag waits for the GPU."""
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
