"""The usual way, which is torch.optim's. Other families change parts of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optbench.configuration import Configuration
from optbench.gradients.source import Source
from optbench.naming import named_parameters
from optbench.placement import Place, local
from optbench.specs import DTYPE_NAMES, Group, Rule
from optbench.whole_tensor import error_of_torch_norm

Declaration = dict[str, Any]


@dataclass
class Outcome:
    """What an optimizer that skips and clips by itself says of a step."""

    skipped: bool = False
    exceeds_limit: bool = False  # the norm is one at which the configuration asks for a skip
    grad_norm: float | Tensor | None = None  # before clipping. It is read only on a recorded step.
    warning: str | None = None
    next_loss_scale: float | None = None  # if the optimizer changes its scale within the step


class Adapter:
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        self.optimizer = optimizer
        self.rule = rule
        # Whether the state that the coming step starts from will be read. The observer sets this.
        self.is_observed: Callable[[], bool] = lambda: True

    def inner_optimizers(self) -> list[Any]:
        """Those that `optimizer.step` calls once the gradients are final, if it is a wrapper."""
        return []

    def begin_step(self) -> None:
        """Is called as each step begins, before a wrapper has touched its groups."""

    def loaders(self) -> list[tuple[Any, str]]:
        """The methods that load a checkpoint, each as its owner and its name."""
        return [(self.optimizer, "load_state_dict")]

    def ready(self, inner: Any) -> list[Tensor] | None:
        """The tensors that the coming step of an inner optimizer updates, for a wrapper that makes
        its gradients a group at a time. None if all are final by the first such step."""
        return None

    def groups(self) -> list[Group]:
        return list(self.optimizer.param_groups)

    def parameters(self) -> Iterator[tuple[Group, Tensor]]:
        for group in self.groups():
            for param in group["params"]:
                yield group, param

    def model(self) -> Any:
        """The model, if the optimizer knows it."""
        return None

    def named(self, model: Any) -> list[tuple[str, Tensor]]:
        """The model's parameters, under the names that they have on every rank."""
        return named_parameters(model)

    def trained(self) -> list[Tensor]:
        """The model's parameters that it updates through other tensors, on any rank."""
        return []

    def name_parameters(self, names: dict[int, str], params: dict[int, Tensor]) -> None:
        """Adds names, by id, for what it updates in place of the model's parameters."""

    # A trainer that shards, reduces, scales or clips by itself answers the next five. With None,
    # the recorder looks for PyTorch's own wrappers, and for a Trainer.

    def place(self, param: Tensor) -> Place | None:
        return None

    def sources(self, named: list[tuple[str, Tensor]]) -> list[Source] | None:
        """Each of the model's trained tensors, also those of which another rank has the state."""
        return None

    def factor(self) -> float | None:
        """What it undertakes to multiply the sum of all ranks' passes by, apart from unscaling
        and clipping: 1 / ranks for a mean."""
        return None

    def loss_scale(self) -> float | Tensor | None:
        """The scale that the step's passes carry, and that it removes before an inner step. This
        is read as each step begins, so it must not wait for the GPU."""
        return None

    def configuration(self) -> Configuration | None:
        return None

    def rule_for(self, param: Tensor) -> Rule:
        """An optimizer may give some of its tensors to a second rule, as Muon's give to Adam."""
        return self.rule

    def matrices(self, param: Tensor) -> Declaration | None:
        """How a rule such as Muon cuts the logical tensor into matrices, as a trace declares it.
        None if the shape implies that."""
        return None

    def variants(self) -> list[str]:
        """The departures from its rules that belong to the optimizer's own definition."""
        return []

    def is_dealt(self, param: Tensor) -> bool:
        """Whether one rank alone updates the tensor, and then sends it to the others."""
        return False

    def is_decoupled(self, group: Group) -> bool:
        return bool(group.get("decoupled_weight_decay", True))

    def settings(self, group: Group, param: Tensor) -> Group:
        """The values in force, under PyTorch's names."""
        decay = {"decoupled_weight_decay": self.is_decoupled(group)}
        return self.rule_for(param).settings(group | decay)

    def gradient(self, param: Tensor) -> Tensor | None:
        return param.grad

    def error_of_norm(self, param: Tensor, grad: Tensor, squares: float) -> float:
        """What the trainer's way of taking a norm adds to `squares`, the exact sum for `grad`."""
        return error_of_torch_norm(grad, squares)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        # Indexing would add an entry, which some optimizers take for a sign of an earlier step.
        return dict(self.optimizer.state.get(param, {}))

    def state(self, param: Tensor) -> dict[str, Tensor]:
        """This rank's part of each slot that exists, decoded."""
        own, weight, rule = self.own_state(param), local(param), self.rule_for(param)
        return {"param": weight} | {
            slot: rule.shaped(slot, local(own[slot]), weight)
            for slot in rule.moments
            if own.get(slot) is not None
        }

    def other_state(self, param: Tensor) -> dict[str, Any]:
        """The state that no rule's slot holds. A trace has only a digest of each entry."""
        return {}

    def moves_weights_between_steps(self) -> bool:
        return False

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        """The formats that the dtypes of `state` do not show."""
        return {}

    def math(self, group: Group, param: Tensor) -> str:
        return "fp32"

    def count(self, group: Group, param: Tensor) -> int:
        """The updates that it believes it has applied."""
        own, rule = self.own_state(param), self.rule_for(param)
        if not rule.spec.get("uses_count"):
            return int(rule.moments[0] in self.state(param))
        # Some keep one count for a whole group.
        return int((group | own).get("step", 0)) if own else 0

    def counts_step(self, param: Tensor) -> bool:
        """Whether the coming step should raise the tensor's count."""
        return self.gradient(param) is not None

    def outcome(self, result: Any) -> Outcome:
        return Outcome()


class EagerAdapter(Adapter):
    """An optimizer written in PyTorch's operations, each of which rounds to the tensors' dtype."""

    def math(self, group: Group, param: Tensor) -> str:
        return DTYPE_NAMES.get(param.dtype, "fp32")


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
