"""SGD with momentum."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import TorchAdapter
from optbench.adapters.low_bit import BitsandbytesAdapter
from optbench.adapters.nvidia import FusedSgdAdapter
from optbench.block_sums import BlockSums, Identities, sums_of, weight_slot
from optbench.peer.case import TORCH_MODES, Case, Groups, UnsupportedError
from optbench.specs import Group


class BitsandbytesSgdAdapter(BitsandbytesAdapter):
    def group_of(self, group: Group, param: Tensor) -> Group:
        group = super().group_of(group, param)
        return group | {"momentum": group["betas"][0], "dampening": group["betas"][1]}


CLASSES = {
    ("torch", "SGD"): TorchAdapter,
    ("bitsandbytes", "momentum"): BitsandbytesSgdAdapter,
    ("apex", "FusedSGD"): FusedSgdAdapter,
    ("transformer_engine", "FusedSGD"): FusedSgdAdapter,
}


class Blocks(BlockSums):
    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        slot, momentum = "momentum_buffer", self.settings["momentum"]
        identities, direction = {}, self.gradient
        if momentum and slot in state:
            is_fresh = slot not in self.before or self.t == 1
            share = 1 if is_fresh else 1 - self.settings["dampening"]
            new = self.gradient.times(share)
            identities[slot] = self.averaged(slot, 0 if is_fresh else momentum, new)
            buffer = sums_of(state[slot])
            direction = (
                direction.plus(buffer.times(momentum)) if self.settings["nesterov"] else buffer
            )
        return identities | {
            weight_slot(state): (self.weight, direction.times(-self.settings["lr"]))
        }


def _torch(case: Case, groups: Groups) -> Any:
    return torch.optim.SGD(groups, **case.arguments(), **TORCH_MODES[case.subject])


def _bitsandbytes(case: Case, groups: Groups) -> Any:
    module = import_module("bitsandbytes.optim")
    arguments = case.arguments(set())
    if not arguments["momentum"]:
        raise UnsupportedError("it has no SGD without momentum")
    return module.SGD8bit(groups, **arguments)


SUBJECTS = {**dict.fromkeys(TORCH_MODES, _torch), "bitsandbytes-8bit": _bitsandbytes}
