"""Opens a ledger for each recorded step, at its first backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from optbench.gradients import backward_calls
from optbench.gradients.ledger import Ledger
from optbench.gradients.plain_sources import PlainSources
from optbench.live_objects import live_instances
from optbench.placement import local
from optbench.trainee import Trainee

# The values that a ledger keeps, on a step with the full sample and on one with the small sample.
FULL_BUDGET = 1 << 20
SMALL_BUDGET = 1 << 16


class Passes:
    """`budget_if_chosen` gives the coming step's budget, or None if that step is not recorded."""

    def __init__(
        self,
        trainee: Trainee,
        budget_if_chosen: Callable[[], int | None],
        guarded: Callable[..., Any],
    ) -> None:
        self.trainee, self.budget_if_chosen, self.guarded = trainee, budget_if_chosen, guarded
        self.plain = PlainSources(trainee.parallelism)
        self.ledger: Ledger | None = None
        self.has_missed = False  # a pass came before the step was chosen
        self.has_stepped = False
        self.scalers: list[Any] | None = None
        self.see_backward = guarded(self._see_backward)
        backward_calls.listen(self)

    def _see_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        budget = self.budget_if_chosen()
        if budget is None or self.has_missed:
            self.has_missed = True
            return
        if self.ledger is None:
            self.ledger = Ledger(budget, self.guarded)
            if not self.has_stepped and self._has_gradient():
                self.ledger.give_up("a backward pass came before the recorder")
        if self.ledger.unseen:
            return
        named = self.trainee.named()
        sources = self.trainee.adapter.sources(named)
        if sources is None:
            own = {name: param for name, _, param in self.trainee.parameters(named)}
            sources = self.plain.find(own, named)
        self.ledger.begin_pass(sources, roots, seeds)

    def _has_gradient(self) -> bool:
        grads = (param.grad for _, param in self.trainee.adapter.parameters() if param.is_leaf)
        return any(grad is not None and local(grad).any() for grad in grads)

    def finish(self) -> Ledger | None:
        """The ledger of the step that is about to update, with its masters found."""
        if self.ledger is not None:
            self.plain.match_masters(self.ledger.reached())
            self.ledger.index_holders()
        return self.ledger

    def scale_in(self, ledger: Ledger) -> float:
        """The scale of a GradScaler that multiplied the loss, even if it never unscales; or 1."""
        if self.scalers is None:
            self.scalers = live_instances("torch.amp.grad_scaler.GradScaler")
        factors = {factor for found in ledger.factors for factor in found.each}
        scales = [getattr(scaler, "_scale", None) for scaler in self.scalers]
        return next((float(s) for s in scales if isinstance(s, Tensor) and float(s) in factors), 1)

    def end_step(self) -> None:
        if self.ledger is not None:
            self.ledger.release()
        self.ledger, self.has_missed, self.has_stepped = None, False, True
