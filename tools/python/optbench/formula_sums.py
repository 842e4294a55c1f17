"""Block sums for a rule that is written as a formula (lib/reference/formula.h).

Its update need not be linear in anything, so each element's is computed before the step. Beside
each value goes its size: the value with no terms cancelling. `optbench check` derives from the
rule's formula what share of the sizes' sum an honest block may be off by.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from optbench.block_sums import BlockStep, BlockSums, Identities, Sums, summed, weight_slot
from optbench.specs import RULES

# The size at which one rounding in fp32 is as much as a few flushes to zero.
_LEAST_SIZE = 2.0**-100


@dataclass(frozen=True)
class Term:
    value: Tensor
    size: Tensor

    @staticmethod
    def exact(value: Tensor) -> "Term":
        return Term(value, value.abs())

    def __add__(self, other: "Term | float") -> "Term":
        if isinstance(other, Term):
            return Term(self.value + other.value, self.size + other.size)
        return Term(self.value + other, self.size + abs(other))

    def __mul__(self, other: "Term | float") -> "Term":
        if isinstance(other, Term):
            return Term(self.value * other.value, self.size * other.size)
        return Term(self.value * other, self.size * abs(other))

    def __truediv__(self, other: "Term") -> "Term":
        return Term(self.value / other.value, self.size * other.size / other.value.square())

    def root(self) -> "Term":
        # An error e moves the root by at most e / root, and by at most the root of e.
        root, size = self.value.clamp(min=0).sqrt(), self.size + _LEAST_SIZE
        return Term(root, size / torch.maximum(root, 2**-12 * size.sqrt()))


class Moments:
    """A piece of the moments before a step, and what the step makes of them."""

    def __init__(self, old: dict[str, Tensor], like: Tensor) -> None:
        self.old, self.zeros = old, torch.zeros_like(like)
        self.changes: dict[str, tuple[Term, Term]] = {}  # what stays, and what is added

    def __getitem__(self, slot: str) -> Term:
        return Term.exact(self.old.get(slot, self.zeros))

    def keep(self, slot: str, factor: float, added: Term) -> Term:
        # The old value keeps its whole size, since a lerp's error does not shrink with its factor.
        old = self[slot]
        held = Term(factor * old.value, old.size)
        self.changes[slot] = held, added
        return held + added

    def average(self, slot: str, beta: float, term: Term) -> Term:
        return self.keep(slot, beta, term * (1 - beta))


class FormulaSums(BlockSums):
    def __init__(self, state: dict[str, Tensor], grad: Tensor | None, step: BlockStep) -> None:
        # Without the gradient, the base class takes only the sums of the state.
        super().__init__(state, None, step)
        self.rule = RULES[self.settings["optimizer"]]
        self.lr, self.eps = float(self.settings["lr"]), float(self.settings["eps"])
        self.changes: Identities = {}
        self.descent = self.zero
        betas = self.settings.get("betas", [])
        # A step with such betas fails for its settings.
        if grad is not None and all(0 <= beta < 1 for beta in betas):
            self._sum_changes(state, grad, step.signed_scale)

    @abstractmethod
    def update(self, g: Term, moments: Moments) -> Term:
        """Renews the moments, and gives what the weight loses beside a decoupled decay."""

    def correction(self, beta: int) -> float:
        """1 - beta^t, for beta1 or beta2."""
        return float(1 - self.settings["betas"][beta - 1] ** self.t)

    def _sum_changes(self, state: dict[str, Tensor], grad: Tensor, scale: float) -> None:
        decay = 0 if self.rule.is_decoupled(self.settings) else self.settings["weight_decay"]
        slots = [slot for slot in self.rule.moments if slot in state]
        renewed: list[str] = []

        def terms(g: Tensor, p: Tensor, *old: Tensor) -> tuple[Tensor, ...]:
            moments = Moments(dict(zip(slots, old, strict=True)), g)
            update = self.update(Term.exact(g * scale) + Term.exact(decay * p), moments)
            if "compensated_weight" in moments.old:
                update = update + Term.exact(p - moments.old["compensated_weight"])
            renewed[:] = moments.changes
            parts = [update, *(part for pair in moments.changes.values() for part in pair)]
            return tuple(array for part in parts for array in (part.value, part.size))

        sums = summed(terms, grad, state[weight_slot(state)], *(state[slot] for slot in slots))
        update, *parts = (Sums(*sums[at : at + 2]) for at in range(0, len(sums), 2))
        self.descent = update.times(-1)
        self.changes = dict(zip(renewed, zip(parts[::2], parts[1::2], strict=True), strict=True))

    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        if not self.changes:
            return {}
        decay = self.settings["weight_decay"] if self.rule.is_decoupled(self.settings) else 0
        weights = (weight_slot(state), "compensated_weight")
        return self.changes | dict.fromkeys(weights, (self.decayed(decay, variants), self.descent))
