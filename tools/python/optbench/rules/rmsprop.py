"""RMSprop."""

from torch import Tensor

from optbench.adapters.adapter import TorchAdapter
from optbench.adapters.low_bit import BitsandbytesAdapter
from optbench.formula_sums import FormulaSums, Moments, Term
from optbench.peer.case import torch_subjects
from optbench.specs import Group


class BitsandbytesRmspropAdapter(BitsandbytesAdapter):
    def group_of(self, group: Group, param: Tensor) -> Group:
        group = super().group_of(group, param)
        return group | {"alpha": group["betas"][0], "momentum": group["betas"][1]}


CLASSES = {
    ("torch", "RMSprop"): TorchAdapter,
    ("bitsandbytes", "rmsprop"): BitsandbytesRmspropAdapter,
}
SUBJECTS = torch_subjects("RMSprop")


class Blocks(FormulaSums):
    def update(self, g: Term, moments: Moments) -> Term:
        rule = self.settings
        v = moments.average("square_avg", rule["alpha"], g * g)
        if rule["centered"]:
            mean = moments.average("grad_avg", rule["alpha"], g)
            v = v + mean * mean * -1
        direction = g / (v.root() + self.eps)
        if rule["momentum"]:
            direction = moments.keep("momentum_buffer", rule["momentum"], direction)
        return direction * self.lr
