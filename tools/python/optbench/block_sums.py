"""Covers the elements outside a sample, with sums over each block of 256.

The moments' updates are linear in the old moments and in g or g^2, so they hold for sums too; and
the weight's is linear in the direction that the moments give. No copy of the state is needed.
Only the blocks that fit worst are saved, and `optbench check` holds them to a bound.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optbench.sampling import BLOCK
from optbench.specs import RULES, Group
from optbench.whole_tensor import pieces_of

# The share of a sum's bound that comes from the change, over that from the old value, depends on
# the formats and the count. The worst block is taken at both ends of its range.
_CHANGE_WEIGHTS = (4, 4096)


@dataclass
class Sums:
    """For each block: of the values, and of their magnitudes."""

    signed: Tensor
    size: Tensor
    # How far an honest sum may be from `signed` where a rounding decides between distant outcomes.
    leeway: Tensor | float = 0.0

    def times(self, factor: float) -> "Sums":
        return Sums(factor * self.signed, abs(factor) * self.size, abs(factor) * self.leeway)

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self.signed + other.signed, self.size + other.size, self.leeway + other.leeway)


class Direction(Sums):
    """A change without its factor. That comes of sums over all ranks' shards, as may the decay, so
    `check` supplies both."""


# For each slot, what stays of the old value and what the step adds.
Identities = dict[str, tuple[Sums, Sums]]


@functools.cache
def _shares(device: torch.device) -> Tensor:
    """Each place in a block has its own share, from 0.5 to 1. With equal ones, two errors of
    opposite sign would cancel, and so would two values that are swapped."""
    places = torch.arange(BLOCK, dtype=torch.float64, device="cpu")
    return (1 - (places * (math.sqrt(5) - 1) / 2).frac() / 2).to(device)


def summed(terms: Callable[..., tuple[Tensor, ...]], *arrays: Tensor) -> list[Tensor]:
    """The block sums of each term. A last, partial block is left out: it is in every sample."""
    whole = arrays[0].numel() // BLOCK * BLOCK
    shares = _shares(arrays[0].device)
    parts = [
        [term @ shares for term in terms(*(piece.double().view(-1, BLOCK) for piece in pieces))]
        for pieces in zip(*(pieces_of(array.reshape(-1)[:whole]) for array in arrays), strict=True)
    ]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def sums_of(values: Tensor) -> Sums:
    return Sums(*summed(lambda x: (x, x.abs()), values))


def weight_slot(state: dict[str, Tensor]) -> str:
    return "master" if "master" in state else "param"


def line_moments(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those that have a value for each row or column, and not for each weight. A file has all of
    each, so they need no sums over blocks."""
    length = state["param"].numel()
    return {slot: values for slot, values in state.items() if values.numel() != length}


def _nearest_casts(master: Tensor, param: Tensor) -> tuple[Tensor, Tensor]:
    """The parameter as it should be, and as it is. A tie may go either way."""

    def terms(exact: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
        cast = exact.float().to(param.dtype).double()
        return torch.where((held - exact).abs() == (cast - exact).abs(), held, cast), held

    expected, actual = summed(terms, master, param)
    return expected, actual


def _fitted(old: Sums, direction: Sums, actual: Tensor) -> tuple[Sums, Sums]:
    """Both, times the factors with which they come nearest to `actual`."""
    terms = torch.stack([old.signed, direction.signed, actual], dim=1).nan_to_num(0, 0, 0).cpu()
    kept, moved = torch.linalg.lstsq(terms[:, :2], terms[:, 2:], driver="gelsd").solution
    return Sums(float(kept) * old.signed, old.size), direction.times(float(moved))


def _worst(slot: str, held: Sums, change: Sums, actual: Tensor) -> list[dict[str, Any]]:
    """`held` is what stays of the old value, and `change` what the step adds."""
    parts, count = {}, 1
    if isinstance(change, Direction):
        parts = {"old": held.signed, "direction": change.signed, "direction_size": change.size}
        # The fitted factors only choose the blocks. A wrong block pulls them its way, and may then
        # not be the very worst.
        (held, change), count = _fitted(held, change, actual), min(3, len(actual))
    expected = held.signed + change.signed
    if isinstance(change.leeway, Tensor):
        expected = actual.clamp(expected - change.leeway, expected + change.leeway)
    error = (actual - expected).abs()
    # Values that are not finite are counted apart, for the whole tensor.
    ratios = [
        torch.where(error.isfinite(), error / (held.size + weight * change.size + 1e-300), 0)
        for weight in _CHANGE_WEIGHTS
    ]
    columns = {"expected": expected, "actual": actual, "held": held.size, "change": change.size}
    columns |= parts
    worst = [ratio.topk(count).indices if count > 1 else ratio.argmax()[None] for ratio in ratios]
    return [
        {"slot": slot, "block": block} | {key: float(sums[block]) for key, sums in columns.items()}
        for block in sorted(set(torch.cat(worst).tolist()))
    ]


def suspect_in(worst: list[dict[str, Any]]) -> int | None:
    """A block that is further off than fp32 usually leaves it. This steers the next sample, and
    decides nothing."""
    for found in worst:
        if abs(found["actual"] - found["expected"]) > 1e-6 * found["held"] + 1e-3 * found["change"]:
            return int(found["block"])
    return None


@dataclass(frozen=True)
class BlockStep:
    settings: Group
    t: int  # of the update
    scale: float  # what the gradient is to be multiplied by
    math: torch.dtype  # what each operation rounds to
    shape: tuple[int, ...] = ()  # of the logical tensor
    clip: float = 1.0  # a further factor on the gradient, by which the optimizer itself clips

    @property
    def signed_scale(self) -> float:
        return (-self.scale if self.settings["maximize"] else self.scale) * self.clip


class BlockSums(ABC):
    """The sums of one tensor, from before an update. Each rule has a subclass."""

    def __init__(self, state: dict[str, Tensor], grad: Tensor | None, step: BlockStep) -> None:
        self.settings, self.t = step.settings, step.t
        # By "before/SLOT", "after/SLOT" and "size/SLOT": over all blocks, to join adjacent steps.
        self.totals: dict[str, float] = {}
        weight = weight_slot(state)
        lines = line_moments(state)
        moments = state.keys() - {"param", "master", *lines}
        self.before = {slot: sums_of(state[slot]) for slot in moments}
        for slot, values in lines.items():
            self.totals[f"before/{slot}"] = float(values.sum(dtype=torch.float64))
            self.totals[f"size/{slot}"] = float(values.abs().sum(dtype=torch.float64))
        self.weight = sums_of(state[weight])
        self.zero = Sums(
            *[torch.zeros((), device=self.weight.size.device).expand_as(self.weight.size)] * 2
        )
        self.gradient = self.square = self.zero
        if grad is None:
            return
        is_decoupled = RULES[self.settings["optimizer"]].is_decoupled(self.settings)
        decay = 0 if is_decoupled else self.settings["weight_decay"]

        def terms(g: Tensor, p: Tensor | None = None) -> tuple[Tensor, ...]:
            g = g * step.signed_scale
            if p is None:
                return g, g.abs(), g * g
            size = g.abs() + decay * p.abs()
            g = g + decay * p
            return g, size, g * g, size * size

        sums = summed(terms, grad, *([state[weight]] if decay else []))
        self.gradient, self.square = Sums(*sums[:2]), Sums(sums[2], sums[-1])

    def worst(
        self, state: dict[str, Tensor], is_updated: bool, variants: list[str]
    ) -> list[dict[str, Any]]:
        """For each slot of the state after the step, the blocks that fit worst."""
        weight = weight_slot(state)
        if not is_updated:
            kept = self.before | {weight: self.weight}
            identities = {slot: (sums, self.zero) for slot, sums in kept.items()}
        else:
            identities = self.identities(state, variants)
        for slot, values in line_moments(state).items():
            self.totals = {f"before/{slot}": 0.0, f"size/{slot}": 0.0} | self.totals
            self.totals[f"after/{slot}"] = float(values.sum(dtype=torch.float64))
        found = []
        for slot, (held, change) in identities.items():
            if slot in state:
                (actual,) = summed(lambda x: (x,), state[slot])
                found += _worst(slot, held, change, actual)
                old = self.weight if slot == weight else self.before.get(slot, self.zero)
                columns = {"before": old.signed, "after": actual, "size": old.size}
                self.totals |= {f"{key}/{slot}": float(x.sum()) for key, x in columns.items()}
        if weight == "master":
            expected, actual = _nearest_casts(state["master"], state["param"])
            found += _worst("param", Sums(expected, self.weight.size), self.zero, actual)
        return [entry for entry in found if math.isfinite(entry["actual"] - entry["expected"])]

    @abstractmethod
    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        """What the update makes of each slot's sums. `state` is that after it."""

    def decayed(self, decay: float, variants: list[str]) -> Sums:
        """What a decoupled decay leaves of the weight."""
        lr = self.settings["lr"]
        shrink = decay if "unscaled-decay" in variants else lr * decay
        return Sums((1 - shrink) * self.weight.signed, self.weight.size)

    def averaged(self, slot: str, beta: float, new: Sums) -> tuple[Sums, Sums]:
        # The old value keeps its whole size, since a lerp's error does not shrink with beta.
        old = self.before.get(slot, self.zero)
        return Sums(beta * old.signed, old.size), new
