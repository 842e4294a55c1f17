"""Finds how far an optimizer's lr scheduler has got."""

import gc
import weakref
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from optbench.adapters.adapter import Adapter


class Schedulers:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.found: list[weakref.ref[Any]] | None = None

    def position(self) -> int | None:
        """The `last_epoch` of its scheduler; of the furthest one, where several are composed."""
        groups = self.adapter.groups()
        # An optimizer does not know its schedulers, but each leaves this key. The search through
        # all objects takes a moment, so it is made once.
        if self.found is None and any("initial_lr" in group for group in groups):
            self.found = [
                weakref.ref(other)
                for other in gc.get_objects()
                if issubclass(type(other), LRScheduler) and self._drives_ours(other)
            ]
        schedulers = [reference() for reference in self.found or []]
        # A ChainedScheduler has no position of its own.
        positions = [getattr(scheduler, "last_epoch", None) for scheduler in schedulers]
        return max((int(position) for position in positions if position is not None), default=None)

    def _drives_ours(self, scheduler: Any) -> bool:
        theirs = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
        return any(group is self.adapter.groups()[0] for group in theirs)
