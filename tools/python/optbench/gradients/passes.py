"""Opens a ledger for each recorded step, at its first backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from optbench.gradients import backward_calls
from optbench.gradients.ledger import Ledger
from optbench.gradients.loss_graph import stale_casts
from optbench.gradients.plain_sources import PlainSources
from optbench.live_objects import live_instances
from optbench.placement import local, rank_and_world
from optbench.trainee import Trainee

# The values that a ledger keeps, on a step with the full sample and on one with the small sample.
FULL_BUDGET = 1 << 20
SMALL_BUDGET = 1 << 16
# `check` holds all ranks' ledgers of a step at once, so more ranks than this share the budget.
RANKS_AT_FULL_BUDGET = 8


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
        self.steps = 0
        self.scalers: list[Any] | None = None
        self.see_backward = guarded(self._see_backward)
        backward_calls.listen(self)

    def _see_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        budget = self.budget_if_chosen()
        if budget is None or self.has_missed:
            self.has_missed = True
            return
        if self.ledger is None:
            self.ledger = Ledger(
                budget // max(1, rank_and_world()[1] // RANKS_AT_FULL_BUDGET), self.guarded
            )
            if not self.steps and self._has_gradient():
                self.ledger.give_up("a backward pass came before the recorder")
        if self.ledger.unseen:
            return
        named = self.trainee.named()
        sources = self.trainee.adapter.sources(named)
        if sources is None:
            own = {name: param for name, _, param in self.trainee.parameters(named)}
            sources = self.plain.find(own, named)
        self.ledger.begin_pass(sources, roots, seeds)
        self.ledger.stale |= stale_casts(roots, id(self), self.steps)

    def _has_gradient(self) -> bool:
        grads = (param.grad for _, param in self.trainee.adapter.parameters() if param.is_leaf)
        return any(grad is not None and local(grad).any() for grad in grads)

    def finish(self) -> Ledger | None:
        """The ledger of the step that is about to update, with its masters found."""
        if self.ledger is None and next(self.trainee.adapter.parameters(), None) is None:
            # A frozen pipeline stage makes no pass. Without its ledger, the others' are not judged.
            self.ledger = Ledger(SMALL_BUDGET, self.guarded)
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

    def ignore_the_rest(self) -> None:
        """Keeps the step's further passes out of its ledger."""
        self.has_missed = True
        if self.ledger is not None:
            self.ledger.release()

    def end_step(self) -> None:
        if self.ledger is not None:
            self.ledger.release()
        self.ledger, self.has_missed, self.steps = None, False, self.steps + 1
