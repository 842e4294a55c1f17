"""Adagrad."""

from importlib import import_module
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter, TorchAdapter
from optbench.adapters.low_bit import BitsandbytesAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import Case, Groups, UnsupportedError, torch_subjects
from optbench.specs import Group


class TorchAdagradAdapter(TorchAdapter):
    def math(self, group: Group, param: Tensor) -> str:
        # Even the fused CPU kernel rounds the lr and eps to the weights' dtype. In fp16 the
        # default eps is then zero, and a zero gradient gives NaN.
        return super().math(group | ({"fused": False} if param.is_cpu else {}), param)


class DeepSpeedAdagradAdapter(Adapter):
    def own_state(self, param: Tensor) -> dict[str, Any]:
        own = super().own_state(param)
        return {"sum" if key == "exp_avg_sq" else key: value for key, value in own.items()}


CLASSES = {
    ("torch", "Adagrad"): TorchAdagradAdapter,
    ("deepspeed", "DeepSpeedCPUAdagrad"): DeepSpeedAdagradAdapter,
    ("bitsandbytes", "adagrad"): BitsandbytesAdapter,
}


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        rule = self.settings
        initial = rule["initial_accumulator_value"] if self.t == 1 else 0
        total = moments.keep("sum", 1, g * g + (0 if "sum" in moments.old else initial))
        lr: float = self.lr / (1 + (self.t - 1) * rule["lr_decay"])
        return g * lr / (total.root() + self.eps)


def _deepspeed(case: Case, groups: Groups) -> Any:
    if case.device != "cpu":
        raise UnsupportedError("it runs on the CPU")
    module = import_module("deepspeed.ops.adagrad")
    return module.DeepSpeedCPUAdagrad(groups, **case.arguments(set()))


SUBJECTS = torch_subjects("Adagrad") | {"deepspeed-cpu": _deepspeed}
