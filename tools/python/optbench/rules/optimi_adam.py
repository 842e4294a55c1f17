"""Adam and AdamW as the package optimi keeps them.

The slot compensated_weight is the weight plus its Kahan compensation, so it must follow the update
even where the 16-bit weight does not move. optimi does not compensate the decay, so a decay below
half of the weight's spacing cannot be verified.
"""

from importlib import import_module
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import EagerAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import Case, Groups
from optbench.placement import local
from optbench.specs import Group


def optimi_settings(group: Group) -> Group:
    """The settings that a group of optimi's Adam has under other names."""
    decay = group["weight_decay"]
    # A decay that is decoupled from the lr is one that is relative to the largest lr.
    if decay and group["decouple_lr"]:
        decay /= group["max_lr"]
    return {
        "betas": (group["beta1"], group["beta2"]),
        "weight_decay": decay,
        "decoupled_weight_decay": bool(group["decouple_wd"] or group["decouple_lr"]),
    }


class OptimiAdapter(EagerAdapter):
    def is_decoupled(self, group: Group) -> bool:
        return bool(optimi_settings(group)["decoupled_weight_decay"])

    def settings(self, group: Group, param: Tensor) -> Group:
        # Unless it is turned off, the first step turns Kahan summation on for 16-bit weights.
        is_kahan = group["kahan_sum"] is not False and param.itemsize == 2
        return super().settings(group | optimi_settings(group) | {"kahan_sum": is_kahan}, param)

    def state(self, param: Tensor) -> dict[str, Tensor]:
        """The compensation depends on which way the weight was rounded. Their sum does not."""
        slots, owed = super().state(param), self.own_state(param).get("kahan_comp")
        if owed is not None and owed.is_floating_point():
            slots["compensated_weight"] = slots["param"].float() + local(owed)
        return slots

    # One count serves a whole group, and rises even for a tensor that has no gradient.

    def count(self, group: Group, param: Tensor) -> int:
        return int(group.get("step", 0))

    def counts_step(self, param: Tensor) -> bool:
        return True


CLASSES = {("optimi", "Adam"): OptimiAdapter}


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        beta1, beta2 = (1 - (1 - beta) / (1 - beta**self.t) for beta in self.settings["betas"])
        m, v = moments.average("exp_avg", beta1, g), moments.average("exp_avg_sq", beta2, g * g)
        return m * self.lr / (v.root() + self.eps)


def _optimi(case: Case, groups: Groups) -> Any:
    arguments = {"kahan_sum": False} | case.arguments({"decoupled_weight_decay", "kahan_sum"})
    decoupled = arguments.pop("decoupled_weight_decay", True)
    return import_module("optimi").Adam(groups, **arguments, decouple_wd=decoupled)


SUBJECTS = {"optimi": _optimi}
