"""Adadelta."""

from optbench.adapters.adapter import TorchAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import torch_subjects

CLASSES = {("torch", "Adadelta"): TorchAdapter}
SUBJECTS = torch_subjects("Adadelta")


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        rho, eps = self.settings["rho"], self.settings["eps"]
        v = moments.average("square_avg", rho, g * g)
        delta = g * (moments["acc_delta"] + eps).root() / (v + eps).root()
        moments.average("acc_delta", rho, delta * delta)
        return delta * float(self.settings["lr"])
