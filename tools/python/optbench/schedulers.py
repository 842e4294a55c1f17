"""Finds how far an optimizer's lr scheduler has got."""

import weakref
from typing import Any

from optbench.adapters.adapter import Adapter
from optbench.live_objects import live_instances


class Schedulers:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.found: list[weakref.ref[Any]] | None = None

    def position(self) -> int | None:
        """The `last_epoch` of the optimizer's scheduler, or the largest if several are composed."""
        schedulers = [scheduler for reference in self.found or [] if (scheduler := reference())]
        # An optimizer does not know its schedulers, and searching all objects is slow. So the
        # search is repeated only if a scheduler has left "initial_lr" behind and none has been
        # found.
        has_key = any("initial_lr" in group for group in self.adapter.groups())
        if self.found is None or (has_key and not schedulers):
            every = live_instances("torch.optim.lr_scheduler.LRScheduler")
            schedulers = list(filter(self._drives_ours, every))
            self.found = list(map(weakref.ref, schedulers))
        # A ChainedScheduler has no position of its own.
        positions = [getattr(scheduler, "last_epoch", None) for scheduler in schedulers]
        return max((int(position) for position in positions if position is not None), default=None)

    def _drives_ours(self, scheduler: Any) -> bool:
        theirs = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
        return any(group is self.adapter.groups()[0] for group in theirs)
