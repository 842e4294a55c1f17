"""Presents several optimizers as one."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter, Declaration
from optbench.specs import RULES, Group, Rule


class CombinedAdapter(Adapter):
    """What concerns a tensor is answered by the adapter that owns it."""

    def __init__(self, outer: Any, inners: list[Adapter]) -> None:
        super().__init__(outer, inners[0].rule if inners else RULES["adam"])
        self.inners = inners
        self.owners = {id(param): inner for inner in inners for _, param in inner.parameters()}

    def groups(self) -> list[Group]:
        return [group for inner in self.inners for group in inner.groups()]

    def parameters(self) -> Iterator[tuple[Group, Tensor]]:
        return (entry for inner in self.inners for entry in inner.parameters())

    def variants(self) -> list[str]:
        return [name for inner in self.inners for name in inner.variants()]

    def rule_for(self, param: Tensor) -> Rule:
        return self.owners[id(param)].rule_for(param)

    def matrices(self, param: Tensor) -> Declaration | None:
        return self.owners[id(param)].matrices(param)

    def settings(self, group: Group, param: Tensor) -> Group:
        return self.owners[id(param)].settings(group, param)

    def gradient(self, param: Tensor) -> Tensor | None:
        return self.owners[id(param)].gradient(param)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        return self.owners[id(param)].own_state(param)

    def state(self, param: Tensor) -> dict[str, Tensor]:
        return self.owners[id(param)].state(param)

    def other_state(self, param: Tensor) -> dict[str, Any]:
        return self.owners[id(param)].other_state(param)

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        return self.owners[id(param)].storage(param)

    def math(self, group: Group, param: Tensor) -> str:
        return self.owners[id(param)].math(group, param)

    def count(self, group: Group, param: Tensor) -> int:
        return self.owners[id(param)].count(group, param)

    def counts_step(self, param: Tensor) -> bool:
        return self.owners[id(param)].counts_step(param)
