"""Adadelta."""

from optbench.adapters.adapter import TorchAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import torch_subjects

CLASSES = {("torch", "Adadelta"): TorchAdapter}
SUBJECTS = torch_subjects("Adadelta")


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        rho: float = self.settings["rho"]
        v = moments.average("square_avg", rho, g * g)
        delta = g * (moments["acc_delta"] + self.eps).root() / (v + self.eps).root()
        moments.average("acc_delta", rho, delta * delta)
        return delta * self.lr
