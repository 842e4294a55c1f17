"""RAdam."""

import math

from optbench.adapters.adapter import TorchAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import torch_subjects

CLASSES = {("torch", "RAdam"): TorchAdapter}
SUBJECTS = torch_subjects("RAdam")


def _spread(rho: float) -> float:
    return max(rho - 4, 0) * (1 - 2 / max(rho, 4))


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        beta1, beta2 = self.settings["betas"]
        m, v = moments.average("exp_avg", beta1, g), moments.average("exp_avg_sq", beta2, g * g)
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * self.t * beta2**self.t / self.correction(2)
        plain = rectified = m * (self.lr / self.correction(1))
        if limit > 4:
            rectifier = math.sqrt(self.correction(2) * _spread(rho) / _spread(limit))
            rectified = plain * rectifier / (v.root() + self.eps)
        taken = rectified if rho > 5 else plain
        # This is more than computing rho in fp32 can move it, which may choose the other branch.
        is_open = abs(rho - 5) < 2**-19 / (1 - beta2) ** 2
        return Term(taken.value, plain.size + rectified.size) if is_open else taken
