"""NAdam."""

import functools
import math
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import TorchAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import torch_subjects
from optbench.specs import Group, Rule


class NadamAdapter(TorchAdapter):
    """The product of the earlier steps' momenta follows from beta1, unless a schedule such as
    OneCycleLR changes that. Only then is the optimizer's own product taken on trust."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        self.is_scheduled = False

    def begin_step(self) -> None:
        usual = self.optimizer.defaults["betas"][0]
        self.is_scheduled |= any(group["betas"][0] != usual for group in self.groups())

    def settings(self, group: Group, param: Tensor) -> Group:
        self.begin_step()
        product = float(self.own_state(param).get("mu_product", 0)) if self.is_scheduled else 0
        return super().settings(group | {"mu_product": product if product < 1 else 0}, param)


CLASSES = {("torch", "NAdam"): NadamAdapter}
SUBJECTS = torch_subjects("NAdam")


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        beta1, beta2 = self.settings["betas"]
        m, v = moments.average("exp_avg", beta1, g), moments.average("exp_avg_sq", beta2, g * g)
        mu, following = self._momentum(self.t), self._momentum(self.t + 1)
        blend = g * ((1 - mu) / (1 - self._product)) + m * (
            following / (1 - self._product * following)
        )
        return blend * self.lr / (v.root() * (1 / math.sqrt(self.correction(2))) + self.eps)

    def _momentum(self, t: int) -> float:
        return float(
            self.settings["betas"][0] * (1 - 0.96 ** (t * self.settings["momentum_decay"]) / 2)
        )

    @functools.cached_property
    def _product(self) -> float:
        """Of the momenta up to this step's."""
        recorded: float = self.settings["mu_product"]
        product = recorded or 1
        for t in range(self.t if recorded else 1, self.t + 1):
            if (product := product * self._momentum(t)) < 2**-60:
                break
        return product
