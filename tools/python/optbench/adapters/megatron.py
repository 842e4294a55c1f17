"""Megatron Core's optimizers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter, Declaration, Outcome
from optbench.placement import Place, local, place_of, rank_and_world
from optbench.specs import RULES, Group

# By package and class name: what `adapter` takes.
CLASSES = {("megatron", "MegatronOptimizer")}


def around(optimizer: Any) -> Any:
    """The outermost live object of CLASSES that steps `optimizer`, or None."""
    return None


def adapter(outer: Any, adapter_for: Callable[[Any], Adapter]) -> Adapter:
    return MegatronAdapter(outer, adapter_for)


class MegatronAdapter(Adapter):
    """It is seen from the optimizers that it wraps, so after it has unscaled and clipped."""

    def __init__(self, optimizer: Any, adapter_for: Callable[[Any], Adapter]) -> None:
        members = getattr(optimizer, "chained_optimizers", [optimizer])
        self.members = [
            adapter_for(member.optimizer)
            for member in members
            if not getattr(member, "is_stub_optimizer", False)
        ]
        super().__init__(optimizer, self.members[0].rule if self.members else RULES["adam"])
        self.owners = {
            id(param): member for member in self.members for _, param in member.parameters()
        }
        self.model_params: dict[int, Tensor] = {}

    def inner_optimizers(self) -> list[Any]:
        return [member.optimizer for member in self.members]

    def groups(self) -> list[Group]:
        return [group for member in self.members for group in member.groups()]

    def name_parameters(self, names: dict[int, str], params: dict[int, Tensor]) -> None:
        for key, param in params.items():
            main = getattr(param, "main_param", None)
            if main is None:
                continue
            names[id(main)] = names[key]
            if main.shape == param.shape and not getattr(param, "main_param_sharded", False):
                self.model_params[id(main)] = param

    def place(self, param: Tensor) -> Place | None:
        return place_of(param, (rank_and_world()[0],))

    def settings(self, group: Group, param: Tensor) -> Group:
        return self.owners[id(param)].settings(group, param)

    def gradient(self, param: Tensor) -> Tensor | None:
        return self.owners[id(param)].gradient(param)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        return self.owners[id(param)].own_state(param)

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots = self.owners[id(param)].state(param)
        if id(param) not in self.model_params:
            return slots
        return slots | {"master": slots["param"], "param": local(self.model_params[id(param)])}

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        return self.owners[id(param)].storage(param)

    def math(self, group: Group, param: Tensor) -> str:
        return self.owners[id(param)].math(group, param)

    def count(self, group: Group, param: Tensor) -> int:
        return self.owners[id(param)].count(group, param)

    def outcome(self, result: Any) -> Outcome:
        return Outcome(
            skipped=not result[0],
            warning="the norm, clipping and replicas not checked: Megatron's step is recorded "
            "after them, rank by rank",
        )
