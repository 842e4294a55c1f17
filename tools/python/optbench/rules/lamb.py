"""LAMB. The adapters of Apex's and DeepSpeed's follow their source: they need a GPU to run.

LAMB has Adam's moments m and v, after its own clipping to max_grad_norm. With c1 = 1 - b1^t and
c2 = sqrt(1 - b2^t), its three forms are:

apex          u = (m / c1) / (sqrt(v) / c2 + eps) + wd p    p = p - lr ratio u
deepspeed     u = m / (sqrt(v) + eps) + wd p                p = p - lr (c2 / c1) ratio u
bitsandbytes  u = m / (sqrt(v) + eps c2)                    p = p (1 - lr wd) - lr (c2 / c1) ratio u

The trust ratio is norm(p) / norm(u), held between min_ratio and max_ratio. It is 1 for a tensor
with no decay, unless always_adapt is set. timm's Lamb has the form apex, and torch-optimizer's has
the form deepspeed.
"""

import math
from typing import Any

import torch
from torch import Tensor

from optbench import shard_sums
from optbench.adapters.adapter import Adapter, EagerAdapter
from optbench.adapters.lookup import UnknownOptimizerError
from optbench.adapters.low_bit import BitsandbytesAdapter
from optbench.adapters.nvidia import GroupCountAdapter
from optbench.block_sums import BlockStep, BlockSums, Direction, Identities, summed, weight_slot
from optbench.specs import DTYPE_NAMES, Group, Rule
from optbench.whole_tensor import pieces_of

# The settings of those that neither clip the gradient nor spare a tensor with no decay.
_PLAIN = {"max_grad_norm": 0, "always_adapt": True}


def _refuse(variants: dict[str, Any]) -> None:
    """Takes, for each variant that optbench cannot judge, whether the optimizer is of it."""
    for words, applies in variants.items():
        if applies:
            raise UnknownOptimizerError(f"optbench knows no LAMB {words}")


class ApexAdapter(GroupCountAdapter):
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        _refuse(
            {
                "with adam_w_mode=False": not optimizer.adam_w_mode,
                # It then rounds the update to that dtype, in the gradient's memory.
                "on 16-bit weights in Apex": any(p.itemsize < 4 for _, p in self.parameters()),
                "that clips to a norm of 0": optimizer.defaults["max_grad_norm"] == 0,
            }
        )

    def settings(self, group: Group, param: Tensor) -> Group:
        own = {
            "max_grad_norm": self.optimizer.defaults["max_grad_norm"],
            "always_adapt": self.optimizer.use_nvlamb,
        }
        return super().settings(group | own, param)


class TimmAdapter(GroupCountAdapter):
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        keys = ("caution", "decoupled_decay")
        _refuse({f"with {key}": any(group.get(key) for group in self.groups()) for key in keys})

    def is_decoupled(self, group: Group) -> bool:
        return True

    def settings(self, group: Group, param: Tensor) -> Group:
        own = {
            "max_grad_norm": self.optimizer.defaults["max_grad_norm"] or 0,
            "max_ratio": float(group["trust_clip"]),
        }
        return super().settings(group | own, param)

    def math(self, group: Group, param: Tensor) -> str:
        return DTYPE_NAMES.get(param.dtype, "fp32")


class DeepSpeedAdapter(Adapter):
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        _refuse(
            {
                "with eps_inside_sqrt": optimizer.eps_mode == 0,
                # It then clips by norms that its caller hands to `step`.
                "with DeepSpeed's max_grad_norm": any(g["max_grad_norm"] for g in self.groups()),
            }
        )

    def settings(self, group: Group, param: Tensor) -> Group:
        limits = {"min_ratio": group["min_coeff"], "max_ratio": group["max_coeff"]}
        return super().settings(group | _PLAIN | limits | {"form": "deepspeed"}, param)


class TorchOptimizerAdapter(EagerAdapter):
    def settings(self, group: Group, param: Tensor) -> Group:
        optimizer = self.optimizer
        # With `adam` the ratio is 1, as it is for a weight whose norm is held to 0.
        ratio = float(optimizer.adam or optimizer.clamp_value == 0)
        own = {
            "form": "deepspeed",
            "bias_correction": optimizer.debias,
            "max_weight_norm": optimizer.clamp_value if optimizer.clamp_value < math.inf else 0,
            "min_ratio": ratio,
            "max_ratio": ratio,
        }
        return super().settings(group | _PLAIN | own, param)


class BitsandbytesLambAdapter(BitsandbytesAdapter):
    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        _refuse(
            {
                # Its 8-bit kernels have no trust ratio, and its others each take another norm.
                "with bitsandbytes' 8-bit state": optimizer.args.optim_bits != 32,
                "in bitsandbytes on a GPU": any(not p.is_cpu for _, p in self.parameters()),
            }
        )

    def group_of(self, group: Group, param: Tensor) -> Group:
        """A max_unorm of 1 is the trust ratio, which the rule has."""
        own = super().group_of(group, param)
        limit = own.get("max_unorm", self.optimizer.args.max_unorm)
        _refuse({"with a max_unorm other than 1": limit != 1})
        return own | {"max_unorm": 0}

    def settings(self, group: Group, param: Tensor) -> Group:
        return super().settings(group | _PLAIN | {"form": "bitsandbytes", "max_ratio": 1}, param)


CLASSES = {
    ("apex", "FusedLAMB"): ApexAdapter,
    ("timm", "Lamb"): TimmAdapter,
    ("deepspeed", "FusedLamb"): DeepSpeedAdapter,
    ("torch_optimizer", "Lamb"): TorchOptimizerAdapter,
    ("bitsandbytes", "lamb"): BitsandbytesLambAdapter,
}


def _is_possible(settings: Group) -> bool:
    """A step with other betas fails for its settings."""
    return all(0 <= beta < 1 for beta in settings["betas"])


def _factor(v: Tensor, settings: Group, t: int) -> Tensor:
    """What the first moment is multiplied by to give the direction."""
    first, second = (1 - b**t if settings["bias_correction"] else 1 for b in settings["betas"])
    if settings["form"] == "apex":
        return 1 / first / ((v / second).sqrt() + settings["eps"])
    is_corrected = settings["form"] == "bitsandbytes"
    return 1 / (v.sqrt() + settings["eps"] * (math.sqrt(second) if is_corrected else 1))


def _new_weight(settings: Group) -> float:
    return float(1 - settings["betas"][0] if settings["grad_averaging"] else 1)


class ShardSums(shard_sums.ShardSums):
    """The update's norm needs the old weights, so the new moments are made here, in double."""

    def __init__(self, state: dict[str, Tensor], grad: Tensor, step: BlockStep) -> None:
        super().__init__(state)
        self.sums: dict[str, float] | None = None
        if not _is_possible(step.settings):
            return
        (beta1, beta2), w1 = step.settings["betas"], _new_weight(step.settings)
        zeros = grad.new_zeros(()).expand(grad.numel())
        moments = (state.get(slot, zeros) for slot in ("exp_avg", "exp_avg_sq"))
        arrays = (grad, state[weight_slot(state)], *moments)
        totals = grad.new_zeros(3, dtype=torch.float64)
        for pieces in zip(*map(pieces_of, arrays), strict=True):
            g, p, m, v = (piece.double() for piece in pieces)
            g = g * step.signed_scale
            factor = _factor(beta2 * v + (1 - beta2) * g * g, step.settings, step.t)
            d, size = (beta1 * m + w1 * g) * factor, (m.abs() + w1 * g.abs()) * factor
            totals += torch.stack([d @ d, d @ p, size @ size])
        self.sums = dict(
            zip(("directions", "products", "magnitudes"), totals.tolist(), strict=True)
        )
        self.sums |= {"weights": self.weights, "clip": step.clip}

    def finish(self, state: dict[str, Tensor]) -> dict[str, float] | None:
        return self.sums


class Blocks(BlockSums):
    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        if not (_is_possible(self.settings) and {"exp_avg", "exp_avg_sq"} <= state.keys()):
            return {}
        (beta1, beta2), w1 = self.settings["betas"], _new_weight(self.settings)

        def terms(m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            d = m * _factor(v, self.settings, self.t)
            return d, d.abs()

        direction = Direction(*summed(terms, state["exp_avg"], state["exp_avg_sq"]))
        return {
            "exp_avg": self.averaged("exp_avg", beta1, self.gradient.times(w1)),
            "exp_avg_sq": self.averaged("exp_avg_sq", beta2, self.square.times(1 - beta2)),
            weight_slot(state): (self.weight, direction),
        }


SUBJECTS: dict[str, Any] = {}
