"""Covers the elements outside a sample, with sums over each block of 256.

The moments' updates are linear in the old moments and in g or g^2, so they hold for sums too; and
the weight's is linear in the direction that the new moments give. No copy of the state is needed.
Only the blocks that fit worst are saved, and `optbench check` holds them to a bound.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Group
from optbench.sampling import BLOCK
from optbench.whole_tensor import pieces_of

# The share of a sum's bound that comes from the change, over that from the old value, depends on
# the formats and the count. The worst block is taken at both ends of its range.
_CHANGE_WEIGHTS = (4, 4096)


@dataclass
class Sums:
    """For each block: of the values, and of their magnitudes."""

    signed: Tensor
    size: Tensor

    def times(self, factor: float) -> "Sums":
        return Sums(factor * self.signed, abs(factor) * self.size)

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self.signed + other.signed, self.size + other.size)


@functools.cache
def _shares(device: torch.device) -> Tensor:
    """Each place in a block has its own share, from 0.5 to 1. With equal ones, two errors of
    opposite sign would cancel, and so would two values that are swapped."""
    places = torch.arange(BLOCK, dtype=torch.float64, device="cpu")
    return (1 - (places * (math.sqrt(5) - 1) / 2).frac() / 2).to(device)


def _summed(terms: Callable[..., tuple[Tensor, ...]], *arrays: Tensor) -> list[Tensor]:
    """The block sums of each term. A last, partial block is left out: it is in every sample."""
    whole = arrays[0].numel() // BLOCK * BLOCK
    shares = _shares(arrays[0].device)
    parts = [
        [term @ shares for term in terms(*(piece.double().view(-1, BLOCK) for piece in pieces))]
        for pieces in zip(*(pieces_of(array.reshape(-1)[:whole]) for array in arrays), strict=True)
    ]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _sums_of(values: Tensor) -> Sums:
    return Sums(*_summed(lambda x: (x, x.abs()), values))


def _weight_slot(state: dict[str, Tensor]) -> str:
    return "master" if "master" in state else "param"


def _nearest_casts(master: Tensor, param: Tensor) -> tuple[Tensor, Tensor]:
    """The parameter as it should be, and as it is. A tie may go either way."""

    def terms(exact: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
        cast = exact.float().to(param.dtype).double()
        return torch.where((held - exact).abs() == (cast - exact).abs(), held, cast), held

    expected, actual = _summed(terms, master, param)
    return expected, actual


def _worst(slot: str, held: Sums, change: Sums, actual: Tensor) -> list[dict[str, Any]]:
    """`held` is what stays of the old value, and `change` what the step adds."""
    expected = held.signed + change.signed
    error = (actual - expected).abs()
    # Values that are not finite are counted apart, for the whole tensor.
    ratios = [
        torch.where(error.isfinite(), error / (held.size + weight * change.size + 1e-300), 0)
        for weight in _CHANGE_WEIGHTS
    ]
    columns = {"expected": expected, "actual": actual, "held": held.size, "change": change.size}
    return [
        {"slot": slot, "block": block} | {key: float(sums[block]) for key, sums in columns.items()}
        for block in sorted({int(ratio.argmax()) for ratio in ratios})
    ]


def suspect_in(worst: list[dict[str, Any]]) -> int | None:
    """A block that is further off than fp32 usually leaves it. This steers the next sample, and
    decides nothing."""
    for found in worst:
        if abs(found["actual"] - found["expected"]) > 1e-6 * found["held"] + 1e-3 * found["change"]:
            return int(found["block"])
    return None


class BlockSums:
    """Of one tensor, from before its update t. The gradient is to be multiplied by `scale`."""

    def __init__(
        self, state: dict[str, Tensor], grad: Tensor | None, rule: Group, t: int, scale: float
    ) -> None:
        self.rule, self.t = rule, t
        # By "before/SLOT", "after/SLOT" and "size/SLOT": over all blocks, to join adjacent steps.
        self.totals: dict[str, float] = {}
        weight = _weight_slot(state)
        self.before = {slot: _sums_of(state[slot]) for slot in state.keys() - {"param", "master"}}
        self.weight = _sums_of(state[weight])
        self.zero = Sums(
            *[torch.zeros((), device=self.weight.size.device).expand_as(self.weight.size)] * 2
        )
        self.gradient = self.square = self.zero
        if grad is None:
            return
        factor = -scale if rule["maximize"] else scale
        decay = 0 if rule.get("decoupled_weight_decay") else rule["weight_decay"]

        def terms(g: Tensor, p: Tensor | None = None) -> tuple[Tensor, ...]:
            g = g * factor
            if p is None:
                return g, g.abs(), g * g
            size = g.abs() + decay * p.abs()
            g = g + decay * p
            return g, size, g * g, size * size

        sums = _summed(terms, grad, *([state[weight]] if decay else []))
        self.gradient, self.square = Sums(*sums[:2]), Sums(sums[2], sums[-1])

    def worst(
        self, state: dict[str, Tensor], is_updated: bool, variants: list[str]
    ) -> list[dict[str, Any]]:
        """For each slot of the state after the step, the blocks that fit worst."""
        weight = _weight_slot(state)
        if not is_updated:
            kept = self.before | {weight: self.weight}
            identities = {slot: (sums, self.zero) for slot, sums in kept.items()}
        elif self.rule["optimizer"] == "sgd":
            identities = self._sgd(state)
        else:
            identities = self._adam(state, variants)
        found = []
        for slot, (held, change) in identities.items():
            if slot in state:
                (actual,) = _summed(lambda x: (x,), state[slot])
                found += _worst(slot, held, change, actual)
                old = self.weight if slot == weight else self.before.get(slot, self.zero)
                columns = {"before": old.signed, "after": actual, "size": old.size}
                self.totals |= {f"{key}/{slot}": float(x.sum()) for key, x in columns.items()}
        if weight == "master":
            expected, actual = _nearest_casts(state["master"], state["param"])
            found += _worst("param", Sums(expected, self.weight.size), self.zero, actual)
        return [entry for entry in found if math.isfinite(entry["actual"] - entry["expected"])]

    def _averaged(self, slot: str, beta: float, new: Sums) -> tuple[Sums, Sums]:
        # The old value keeps its whole size, since a lerp's error does not shrink with beta.
        old = self.before.get(slot, self.zero)
        return Sums(beta * old.signed, old.size), new

    def _sgd(self, state: dict[str, Tensor]) -> dict[str, tuple[Sums, Sums]]:
        slot, momentum = "momentum_buffer", self.rule["momentum"]
        identities, direction = {}, self.gradient
        if momentum and slot in state:
            is_fresh = slot not in self.before or self.t == 1
            share = 1 if is_fresh else 1 - self.rule["dampening"]
            new = self.gradient.times(share)
            identities[slot] = self._averaged(slot, 0 if is_fresh else momentum, new)
            buffer = _sums_of(state[slot])
            direction = direction.plus(buffer.times(momentum)) if self.rule["nesterov"] else buffer
        return identities | {_weight_slot(state): (self.weight, direction.times(-self.rule["lr"]))}

    def _adam(self, state: dict[str, Tensor], variants: list[str]) -> dict[str, tuple[Sums, Sums]]:
        rule, (beta1, beta2) = self.rule, self.rule["betas"]
        second = "max_exp_avg_sq" if rule["amsgrad"] else "exp_avg_sq"
        # Such a step fails for its settings, or for the state that it lacks.
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and {"exp_avg", second} <= state.keys()):
            return {}
        lr, eps, c = rule["lr"], rule["eps"], 1.0
        decay = rule["weight_decay"] if rule["decoupled_weight_decay"] else 0
        shrink = decay if "unscaled-decay" in variants and lr > 0 else lr * decay
        if rule["bias_correction"] and "no-bias-correction" not in variants:
            lr, c = lr / (1 - beta1**self.t), 1 / math.sqrt(1 - beta2**self.t)
            eps *= c if "tensorflow-eps" in variants else 1

        def terms(m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            ratio = m / v.sqrt().mul_(c).add_(eps)
            return ratio, ratio.abs()

        direction = Sums(*_summed(terms, state["exp_avg"], state[second]))
        kept = Sums((1 - shrink) * self.weight.signed, self.weight.size)
        return {
            "exp_avg": self._averaged("exp_avg", beta1, self.gradient.times(1 - beta1)),
            "exp_avg_sq": self._averaged("exp_avg_sq", beta2, self.square.times(1 - beta2)),
            _weight_slot(state): (kept, direction.times(-lr)),
        }
