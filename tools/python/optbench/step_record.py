"""All that is kept of one recorded step: its update, its clipping and its backward passes."""

import dataclasses
import math
from typing import Any

from torch import Tensor

from optbench import clipping
from optbench.adapters.adapter import Adapter, Outcome
from optbench.configuration import Configuration
from optbench.follower import Follower
from optbench.gradients.passes import Passes
from optbench.sampling import Sampler
from optbench.snapshot import StepSnapshot, Tracked
from optbench.specs import DTYPE_NAMES


class StepRecord:
    """It is made once the first gradients are final, and finished after the update."""

    def __init__(
        self,
        adapter: Adapter,
        tracked: list[Tracked],
        sampler: Sampler,
        follower: Follower,
        passes: Passes,
    ) -> None:
        self.ledger = passes.finish()
        loss_scale, self.carried = float(follower.loss_scale()), follower.carried_scale()
        # A scale that has collapsed may be too small to divide by.
        grad_scale = 1 / self.carried if self.carried else math.inf
        self.snapshot = StepSnapshot(adapter, tracked, sampler, grad_scale, self.ledger)
        self.metadata: dict[str, Any] = {}
        if loss_scale != 1:
            self.metadata = {"loss_scale": repr(loss_scale), "grad_scale": repr(grad_scale)}
        # The arrays and the metadata of the passes' file.
        self.passes: tuple[dict[str, Tensor], dict[str, Any]] | None = None
        self.scaling: dict[str, Any] = {}
        if self.ledger is not None:
            self.scaling["loss_scale"] = (
                loss_scale if loss_scale != 1 else passes.scale_in(self.ledger)
            )
            if (factor := adapter.factor()) is not None:
                self.scaling["factor"] = factor
            if self.ledger.compute is not None:
                self.metadata["compute"] = DTYPE_NAMES[self.ledger.compute]

    def finish(
        self,
        outcome: Outcome,
        calls: list[clipping.Clipping],
        asked: Configuration,
        variants: list[str],
    ) -> None:
        snapshot = self.snapshot
        snapshot.copy_results(outcome.skipped, variants)
        factors, clamps = clipping.factors_of(calls), clipping.clamps_of(calls)
        # A trainer that clips by itself has the last word. The job's own calls came before it, and
        # only explain the gradient that it was given.
        if asked.max_norm and outcome.grad_norm is not None:
            calls = []
        seen = clipping.described(calls, snapshot.sums, self.carried) if self.carried else {}
        snapshot.add_unclipped_sums(seen.pop("unclipped", {}))
        # Where no call showed the gradient before its clipping, the clipped one stands in for it.
        # That one rounds a little differently, so its error is doubled.
        estimate = 2 * clipping.norm_error(snapshot.norm_errors, snapshot.sums)
        norm_error = seen.pop("norm_error", estimate)
        settings = list(asked.settings)
        if asked.max_value:
            self.scaling["max_value"] = dataclasses.asdict(asked.max_value)
        if asked.max_norm and float(seen.get("max_norm", math.inf)) < clipping.NO_LIMIT:
            settings.append(dataclasses.replace(asked.max_norm, found=[float(seen["max_norm"])]))
        elif asked.max_norm and not outcome.skipped:
            # No one call shows the clipping, so `check` looks for it in the gradient.
            seen = {key: seen[key] for key in seen.keys() & {"clipping"}}
            seen |= {"max_norm": repr(asked.max_norm.value), "asked_by": asked.max_norm.name}
        if outcome.next_loss_scale is not None:
            self.scaling["next_loss_scale"] = outcome.next_loss_scale
        if outcome.grad_norm is not None:
            seen["grad_norm"] = repr(float(outcome.grad_norm))
            if not calls and not asked.max_norm:
                # Nothing clips, so the reported norm is that of the optimizer's gradient.
                snapshot.add_unclipped_sums(snapshot.sums)
        optional = {
            "skipped": outcome.skipped,
            "norm_error": repr(norm_error) if abs(norm_error) > 0 else None,
            "variants": variants,
            "asked": list(map(dataclasses.asdict, settings)),
            "warnings": seen.pop("warnings", []) + [outcome.warning] * bool(outcome.warning),
        }
        self.metadata |= seen | {key: value for key, value in optional.items() if value}
        if self.ledger is not None and not outcome.skipped:
            names = {id(item.param): item.name for item in snapshot.tracked}
            arrays, metadata = self.ledger.contents(names, factors, clamps)
            self.passes = arrays, metadata | {"scaling": self.scaling}
