"""AdEMAMix."""

import math
from importlib import import_module
from typing import Any

from torch import Tensor

from optbench.adapters.lookup import UnknownOptimizerError
from optbench.adapters.low_bit import BitsandbytesAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import Case, Groups
from optbench.specs import Group, Rule


class AdemamixAdapter(BitsandbytesAdapter):
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        if all(kind.__name__ != "AdEMAMix" for kind in type(optimizer).__mro__):
            raise UnknownOptimizerError(
                f"bitsandbytes' {type(optimizer).__name__} has no room for a slow moment"
            )

    def group_of(self, group: Group, param: Tensor) -> Group:
        group = super().group_of(group, param)
        return group | {key: group.get(key) or 0 for key in ("t_alpha", "t_beta3")}

    def own_state(self, param: Tensor) -> dict[str, Any]:
        """The package stacks the fast and the slow moment in its first state."""
        own = super().own_state(param)
        for name in {"state", "absmax"} & {key.removesuffix("1") for key in own}:
            own[f"{name}1"], own[f"{name}3"] = own[f"{name}1"]
        return own | ({"qmap3": own["qmap1"]} if "qmap1" in own else {})


CLASSES = {("bitsandbytes", "ademamix"): AdemamixAdapter}


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        rule, (beta1, beta2, beta3) = self.settings, self.settings["betas"]
        if (share := self._warmed_up("t_beta3")) < 1:
            inverse = (1 - share) / math.log(beta1) + share / math.log(beta3)
            beta3 = min(beta3, math.exp(1 / inverse))
        m, v = moments.average("exp_avg", beta1, g), moments.average("exp_avg_sq", beta2, g * g)
        slow = moments.average("exp_avg_slow", beta3, g)
        mix = m * (1 / self.correction(1)) + slow * (
            float(rule["alpha"]) * self._warmed_up("t_alpha")
        )
        return mix * self.lr / (v.root() * (1 / math.sqrt(self.correction(2))) + self.eps)

    def _warmed_up(self, length: str) -> float:
        return min(self.t / float(self.settings[length] or self.t), 1)


def _bitsandbytes(case: Case, groups: Groups) -> Any:
    module = import_module("bitsandbytes.optim")
    return module.AdEMAMix8bit(groups, **case.arguments({"t_alpha", "t_beta3"}))


SUBJECTS = {"bitsandbytes-8bit": _bitsandbytes}
