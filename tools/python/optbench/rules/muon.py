"""Muon."""

import math
from typing import Any

import torch
from torch import Tensor

from optbench.adapters import muons
from optbench.adapters.lookup import ANY_PACKAGE
from optbench.block_sums import BlockSums, Identities, Sums, weight_slot
from optbench.peer.case import Case, Groups, UnsupportedError

CLASSES = {
    ("torch", "Muon"): muons.TorchMuon,
    ("emerging_optimizers", "Muon"): muons.EmergingMuon,
    ("megatron", "TensorParallelMuon"): muons.MegatronMuon,
    (ANY_PACKAGE, "Muon"): muons.pasted_muon,
    (ANY_PACKAGE, "SingleDeviceMuon"): muons.KellerMuon,
    (ANY_PACKAGE, "MuonWithAuxAdam"): muons.KellerMuon,
    (ANY_PACKAGE, "SingleDeviceMuonWithAuxAdam"): muons.KellerMuon,
}


class Blocks(BlockSums):
    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        momentum = self.settings["momentum"]
        new = self.gradient.times(1 if self.settings["sums_gradients"] else 1 - momentum)
        # No sum bounds the weights' update. Their sums still join one step to the next.
        unknown = Sums(self.zero.signed, self.zero.size, self.zero.size + math.inf)
        return {
            "momentum_buffer": self.averaged("momentum_buffer", momentum, new),
            weight_slot(state): (self.weight, unknown),
        }


def _torch(case: Case, groups: Groups) -> Any:
    case.arguments(set(case.rule.options) - {"maximize", "sums_gradients"})
    asked = case.settings
    scales = {("shape_scaling", 1): "original", ("spectral", 0.2): "match_rms_adamw"}
    scale = scales.get((asked["scale_mode"], asked["extra_scale_factor"]))
    if asked["coefficient_type"] != "simple" or scale is None:
        raise UnsupportedError(
            "it has only the simple coefficients, with shape_scaling or with 0.2 times spectral"
        )
    keys = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "eps")
    return torch.optim.Muon(
        groups,
        **{key: asked[key] for key in keys},
        ns_coefficients=tuple(asked["ns_coefficients"]),
        adjust_lr_fn=scale,
    )


SUBJECTS = {"torch": _torch}
