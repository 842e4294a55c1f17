"""Follows each of the model's tensors until it first changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.other_optimizers import stepped_elsewhere
from optbench.placement import local
from optbench.snapshot import Tracked
from optbench.whole_tensor import digest


@dataclass
class Watched:
    param: Tensor
    digest: str
    master: Tensor | None = None  # a copy that the job keeps by hand for the optimizer
    since: int | None = None  # the job's update count when the tensor first had a gradient
    has_moved: bool = False


def _is_cast(master: Tensor, param: Tensor) -> bool:
    exact, values = local(master), local(param)
    # An empty tensor, as ZeRO-3 leaves in the model, would be the cast of any other.
    is_alike = exact.shape == values.shape and values.numel() > 0
    return bool(is_alike and torch.equal(exact.to(values), values))


def _has_gradient(*gradients: Any) -> bool:
    return any(isinstance(grad, Tensor) and bool(local(grad).any()) for grad in gradients)


class Unmoved:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.watched: dict[int, Watched] = {}
        self.in_model: set[int] = set()  # ids ever in the model, so never taken for masters

    def look(
        self, tracked: list[Tracked], named: list[tuple[str, Tensor]], updates: int
    ) -> dict[str, dict[str, Any]]:
        """By name, the tensors that have had a gradient and have never changed: for how many
        `updates`, and their `holder`, which is "optimizer", "master" or "none"."""
        still = {}
        for item in tracked:
            if self._is_still(item.param, True, updates):
                still[item.name] = (item.param, "optimizer")
        still |= self._outside(tracked, named, updates)
        return {
            name: {"updates": updates - since, "holder": holder}
            for name, (param, holder) in still.items()
            if (since := self.watched[id(param)].since) is not None
        }

    def _outside(
        self, tracked: list[Tracked], named: list[tuple[str, Tensor]], updates: int
    ) -> dict[str, tuple[Tensor, str]]:
        """The model's unmoved tensors that no optimizer holds, each with its holder."""
        own = {id(item.param) for item in tracked}
        self.in_model |= {id(param) for _, param in named}
        elsewhere = stepped_elsewhere(own)
        held = own | elsewhere | set(map(id, self.adapter.trained()))
        outside = {name: p for name, p in named if p.requires_grad and id(p) not in held}
        taken = self.in_model | {id(watched.master) for watched in self.watched.values()}
        masters = {id(item.param): item.param for item in tracked if id(item.param) not in taken}
        still = {}
        for name, param in outside.items():
            is_new = id(param) not in self.watched
            if not self._is_still(param, False, updates):
                continue
            watched = self.watched[id(param)]
            if is_new:
                watched.master = next((m for m in masters.values() if _is_cast(m, param)), None)
                masters.pop(id(watched.master), None)
            still[name] = watched
        # An unknown master may be moving by less than a 16-bit weight's spacing. So an unmoved
        # 16-bit weight is reported only if none of the tensors outside the optimizer moves.
        has_unknown_masters = bool(elsewhere - self.in_model) or any(
            self.adapter.gradient(master) is not None for master in masters.values()
        )
        excuses_narrow = has_unknown_masters and len(still) < len(outside)
        found = {}
        for name, watched in still.items():
            if watched.master is not None and not _is_cast(watched.master, watched.param):
                found[name] = (watched.param, "master")
            elif watched.master is None and not (excuses_narrow and watched.param.itemsize < 4):
                found[name] = (watched.param, "none")
        return found

    def _is_still(self, param: Tensor, is_own: bool, updates: int) -> bool:
        if id(param) in self.watched and self.watched[id(param)].has_moved:
            return False
        if is_own:
            state = self.adapter.state(param)
            weight = state.get("master", state["param"])
            values, grads = state.get("compensated_weight", weight), [self.adapter.gradient(param)]
        else:
            values, grads = local(param), [param.grad, getattr(param, "main_grad", None)]
        now = digest(values)
        watched = self.watched.setdefault(id(param), Watched(param, now))
        watched.has_moved = now != watched.digest
        if watched.since is None and _has_gradient(*grads):
            watched.since = updates
        return not watched.has_moved
