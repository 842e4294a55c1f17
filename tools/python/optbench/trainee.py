"""An optimizer together with its model: the names and places of what it trains."""

from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.parallelism import Parallelism
from optbench.placement import Place, local
from optbench.specs import DTYPE_NAMES, Group


class Trainee:
    def __init__(self, adapter: Adapter, model: Any, replicated: bool | None) -> None:
        self.adapter, self.model = adapter, model
        self.parallelism = Parallelism(adapter, replicated)
        for name, group, param in self.parameters(self.named()):
            if (dtype := local(param).dtype) not in DTYPE_NAMES:
                raise TypeError(f"{name} is {dtype}; optbench judges fp32, bf16 and fp16")
            adapter.settings(group, param)

    def named(self) -> list[tuple[str, Tensor]]:
        """The model's parameters."""
        shards = self.parallelism.fsdp2_params.shards()
        return [(name, shards.get(id(p), p)) for name, p in self.adapter.named(self.model)]

    def parameters(self, named: list[tuple[str, Tensor]]) -> list[tuple[str, Group, Tensor]]:
        """The optimizer's tensors, each as often as its groups list it."""
        names = {id(param): name for name, param in named}
        self.adapter.name_parameters(names, {id(param): param for _, param in named})
        return [
            (names.setdefault(id(param), f"unnamed.{number}"), group, param)
            for number, (group, param) in enumerate(self.adapter.parameters())
        ]

    def place(self, param: Tensor) -> Place:
        return self.adapter.place(param) or self.parallelism.place(param)
