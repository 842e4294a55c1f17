"""Lion."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter, EagerAdapter
from optbench.adapters.lookup import UnknownOptimizerError
from optbench.adapters.low_bit import BitsandbytesAdapter
from optbench.block_sums import BlockStep, BlockSums, Identities, Sums, summed, weight_slot
from optbench.peer.case import Case, Groups, UnsupportedError
from optbench.specs import Group, Rule

# In roundoffs of |m| + |g|, this is more than the step bound lets the sign's argument be off.
_OPEN_SIGN = 8


class LionPytorchAdapter(EagerAdapter):
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        if any(
            group.get("cautious_factor", 1) != 1 or group.get("cautious_wd")
            for group in self.groups()
        ):
            raise UnknownOptimizerError(
                "a cautious Lion follows a rule that optbench does not know"
            )

    def settings(self, group: Group, param: Tensor) -> Group:
        values = super().settings(group, param)
        # What the package calls a decoupled decay is one that is relative to the first lr.
        if getattr(self.optimizer, "decoupled_wd", False):
            values["weight_decay"] /= self.optimizer._init_lr
        return values


class EmergingOptimizersAdapter(EagerAdapter):
    """The Lion that Megatron uses."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        # An independent decay is the variant unscaled-decay, which the job may declare.
        if (method := optimizer.weight_decay_method) not in ("decoupled", "independent"):
            raise UnknownOptimizerError(f"optbench knows no Lion whose decay is {method!r}")


CLASSES = {
    ("emerging_optimizers", "Lion"): EmergingOptimizersAdapter,
    ("lion_pytorch", "Lion"): LionPytorchAdapter,
    ("bitsandbytes", "lion"): BitsandbytesAdapter,
    ("deepspeed", "DeepSpeedCPULion"): Adapter,
    ("deepspeed", "FusedLion"): Adapter,
}


class Blocks(BlockSums):
    def __init__(self, state: dict[str, Tensor], grad: Tensor | None, step: BlockStep) -> None:
        super().__init__(state, grad, step)
        self.direction = self.zero
        if grad is None:
            return
        beta1, limits = self.settings["betas"][0], torch.finfo(step.math)

        def terms(g: Tensor, m: Tensor | None = None) -> tuple[Tensor, ...]:
            g = g * step.signed_scale
            m = torch.zeros_like(g) if m is None else m
            blend, size = beta1 * m + (1 - beta1) * g, m.abs() + g.abs()
            is_open = (size > 0) & (
                blend.abs() <= _OPEN_SIGN * (limits.eps / 2 * size + limits.tiny)
            )
            return blend.sign(), (size > 0).double(), 2 * is_open.double()

        # The direction comes from the old moment, so it must be summed before the step.
        self.direction = Sums(
            *summed(terms, grad, *([state["exp_avg"]] if "exp_avg" in state else []))
        )

    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        beta2 = self.settings["betas"][1]
        kept = self.decayed(self.settings["weight_decay"], variants)
        return {
            "exp_avg": self.averaged("exp_avg", beta2, self.gradient.times(1 - beta2)),
            weight_slot(state): (kept, self.direction.times(-self.settings["lr"])),
        }


def _bitsandbytes(case: Case, groups: Groups) -> Any:
    return import_module("bitsandbytes.optim").Lion8bit(groups, **case.arguments(set()))


def _deepspeed(case: Case, groups: Groups) -> Any:
    if case.device != "cpu":
        raise UnsupportedError("it runs on the CPU")
    return import_module("deepspeed.ops.lion").DeepSpeedCPULion(groups, **case.arguments(set()))


SUBJECTS = {"bitsandbytes-8bit": _bitsandbytes, "deepspeed-cpu": _deepspeed}
