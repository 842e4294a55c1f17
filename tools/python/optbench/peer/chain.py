"""Several optimizers as one, for a case whose tensors follow several rules."""

from typing import Any

from torch import Tensor

from optbench.specs import Group


class Chain:
    def __init__(self, links: list[Any]) -> None:
        self.links = links

    @property
    def param_groups(self) -> list[Group]:
        return [group for link in self.links for group in link.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {param: own for link in self.links for param, own in link.state.items()}

    def step(self) -> None:
        for link in self.links:
            link.step()

    def state_dict(self) -> list[Any]:
        return [link.state_dict() for link in self.links]

    def load_state_dict(self, saved: list[Any]) -> None:
        for link, own in zip(self.links, saved, strict=True):
            link.load_state_dict(own)
