"""Megatron's HybridDeviceOptimizer, which steps some tensors as copies on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.placement import local
from optbench.specs import RULES, Group


class OffloadAdapter(Adapter):
    """The settings and the gradient are those that the hybrid optimizer is given, and the state is
    that of the optimizers within it. So whatever it fails to pass on to them shows."""

    def __init__(self, optimizer: Any, adapter_for: Callable[[Any], Adapter]) -> None:
        self.adapter_for = adapter_for
        inners = optimizer.sub_optimizers
        super().__init__(optimizer, adapter_for(inners[0]).rule if inners else RULES["adam"])
        self.copies: dict[Tensor, Tensor] = {}  # by parameter: what is stepped for it
        self.owners: dict[int, Adapter] = {}  # by a copy's id

    def _stepped(self, param: Tensor) -> tuple[Adapter, Tensor]:
        # Each load makes the inner optimizers and the copies anew.
        if self.copies is not self.optimizer.param_to_inner_param:
            self.copies = self.optimizer.param_to_inner_param
            inners = map(self.adapter_for, self.optimizer.sub_optimizers)
            self.owners = {id(copy): inner for inner in inners for _, copy in inner.parameters()}
        copy = self.copies[param]
        return self.owners[id(copy)], copy

    def inner_optimizers(self) -> list[Any]:
        return list(self.optimizer.sub_optimizers)

    def settings(self, group: Group, param: Tensor) -> Group:
        owner, copy = self._stepped(param)
        return owner.settings(owner.optimizer.defaults | group, copy)

    def gradient(self, param: Tensor) -> Tensor | None:
        return getattr(param, "decoupled_grad", param.grad)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        owner, copy = self._stepped(param)
        return owner.own_state(copy)

    def state(self, param: Tensor) -> dict[str, Tensor]:
        owner, copy = self._stepped(param)
        slots = {slot: values.to(param.device) for slot, values in owner.state(copy).items()}
        if param.dtype != torch.float32 and copy.dtype == torch.float32:
            slots["master"] = slots["param"]
        return slots | {"param": local(param)}

    def math(self, group: Group, param: Tensor) -> str:
        owner, copy = self._stepped(param)
        return owner.math(group, copy)

    def count(self, group: Group, param: Tensor) -> int:
        owner, copy = self._stepped(param)
        return owner.count(group, copy)
