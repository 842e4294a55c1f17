"""Adamax."""

from optbench.adapters.adapter import TorchAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import torch_subjects

CLASSES = {("torch", "Adamax"): TorchAdapter}
SUBJECTS = torch_subjects("Adamax")


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        beta1, beta2 = self.settings["betas"]
        old, new = moments["exp_inf"] * beta2, Term(g.value.abs(), g.size) + self.eps
        largest = Term(old.value.maximum(new.value), old.size.maximum(new.size))
        moments.keep("exp_inf", 0, largest)
        return moments.average("exp_avg", beta1, g) * (self.lr / self.correction(1)) / largest
