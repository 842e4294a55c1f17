"""The usual way, which is torch.optim's. Other families change parts of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optbench.placement import local
from optbench.specs import DTYPE_NAMES, Group, Rule

Declaration = dict[str, Any]


@dataclass
class Outcome:
    """What an optimizer that skips and clips by itself says of a step."""

    skipped: bool = False
    warning: str | None = None


class Adapter:
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        self.optimizer = optimizer
        self.rule = rule

    def inner_optimizers(self) -> list[Any]:
        """Those that `optimizer.step` calls once the gradients are final, if it is a wrapper."""
        return []

    def groups(self) -> list[Group]:
        return list(self.optimizer.param_groups)

    def parameters(self) -> Iterator[tuple[Group, Tensor]]:
        for group in self.groups():
            for param in group["params"]:
                yield group, param

    def name_parameters(self, names: dict[int, str], params: dict[int, Tensor]) -> None:
        """Adds names, by id, for what it updates in place of the model's parameters."""

    def is_private(self) -> bool:
        """Whether its ranks may hold different tensors under one name."""
        return False

    def is_decoupled(self, group: Group) -> bool:
        return bool(group.get("decoupled_weight_decay", True))

    def settings(self, group: Group, param: Tensor) -> Group:
        """The values in force, under PyTorch's names."""
        return self.rule.settings(group | {"decoupled_weight_decay": self.is_decoupled(group)})

    def gradient(self, param: Tensor) -> Tensor | None:
        return param.grad

    def own_state(self, param: Tensor) -> dict[str, Any]:
        # Indexing would add an entry, which some optimizers take for a sign of an earlier step.
        return dict(self.optimizer.state.get(param, {}))

    def state(self, param: Tensor) -> dict[str, Tensor]:
        """This rank's part of each slot that exists, decoded."""
        own, weight = self.own_state(param), local(param)
        return {"param": weight} | {
            slot: self.rule.for_each_weight(slot, local(own[slot]), weight)
            for slot in self.rule.moments
            if own.get(slot) is not None
        }

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        """The formats that the dtypes of `state` do not show."""
        return {}

    def math(self, group: Group, param: Tensor) -> str:
        return "fp32"

    def count(self, group: Group, param: Tensor) -> int:
        """The updates that it believes it has applied."""
        own = self.own_state(param)
        if not self.rule.spec.get("uses_count"):
            return int(self.rule.moments[0] in self.state(param))
        # Some keep one count for a whole group.
        return int((group | own).get("step", 0)) if own else 0

    def outcome(self, result: Any) -> Outcome:
        return Outcome()


class TorchAdapter(Adapter):
    def is_decoupled(self, group: Group) -> bool:
        is_adamw = isinstance(self.optimizer, torch.optim.AdamW)
        return is_adamw or bool(group.get("decoupled_weight_decay"))

    def math(self, group: Group, param: Tensor) -> str:
        # Only the fused kernels keep 16-bit values wide from one operation to the next.
        return "fp32" if group.get("fused") else DTYPE_NAMES.get(param.dtype, "fp32")


class ApexStyleAdapter(Adapter):
    """DeepSpeed's CPUAdam and FusedAdam, and the base of Apex's and Transformer Engine's."""

    def is_decoupled(self, group: Group) -> bool:
        return bool(self.optimizer.adam_w_mode)
