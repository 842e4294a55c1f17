"""Turns a job's steps, saves, loads and end into the files of a trace."""

import atexit
import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from optbench import clipping, guard, other_optimizers
from optbench.adapters.adapter import Outcome
from optbench.adapters.lookup import producer_of
from optbench.configuration import Configuration, configuration_of, lr_of, steps_behind, trainer_of
from optbench.counts import Counts
from optbench.follower import Follower
from optbench.gradients.passes import FULL_BUDGET, SMALL_BUDGET, Passes
from optbench.placement import is_capturing, is_dtensor, local
from optbench.sampling import Sampler
from optbench.schedulers import Schedulers
from optbench.snapshot import StateSnapshot, Tracked
from optbench.specs import VARIANTS
from optbench.step_choice import StepChoice, Steps
from optbench.step_record import StepRecord
from optbench.trace_folder import TraceFolder
from optbench.trainee import Trainee
from optbench.unmoved import Unmoved
from optbench.whole_matrices import DEFAULT_BUDGET
from optbench.whole_tensor import count_non_finite

MOST_LOGGED_GROUPS = 8

_LATEST: "weakref.WeakValueDictionary[Path, Observer]" = weakref.WeakValueDictionary()


@dataclass
class Options:
    """`Recorder` says what each means. `watch` is the id of the `optbench watch` that asked."""

    steps: Steps | None = None
    scaler: Any = None
    max_elements: int | None = 65536
    start: int | None = None
    variants: list[str] = field(default_factory=list)
    replicated: bool | None = None
    watch: int | None = None
    matrix_elements: int = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        if unknown := set(self.variants) - set(VARIANTS):
            raise ValueError(f"unknown variant {unknown.pop()!r}; the choices are {VARIANTS}")
        if self.start is not None and self.start < 0:
            raise ValueError(f"start must not be negative, and is {self.start}")
        self.choice = StepChoice(self.steps)
        Sampler(self.max_elements, matrix_budget=self.matrix_elements)


@dataclass
class Attempt:
    """What is known of the coming or current step."""

    is_edited: bool = False
    follows_load: bool = False
    has_overflowed: bool = False  # seen when unscaling, since a later clamp would hide it
    updated: dict[int, None] | None = None  # the ids of the parameters with gradients
    overflow: Tensor | None = None  # the flag that a fused step is given
    record: StepRecord | None = None
    # Set once the record is of the step's first gradient, and no later one may replace it.
    first_clipping: list[clipping.Clipping] | None = None


class Observer:
    """`choose_folder` gets the tensors' names, at the first step; and again if the optimizer steps
    after another has taken that folder over. `on_step` is called at each step."""

    def __init__(
        self,
        trainee: Trainee,
        options: Options,
        choose_folder: Callable[[list[str]], Path],
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder: TraceFolder | None = None  # from the first step on
        self.trainee, self.adapter, self.options = trainee, trainee.adapter, options
        self.choose_folder, self.on_step = choose_folder, on_step
        self.choice, self.start = options.choice.fresh(), options.start
        self.sampler = Sampler(
            options.max_elements, self.choice.is_default, options.matrix_elements
        )
        self.coverage: float | None = None
        self.counts = Counts()
        self.attempt = Attempt()
        self.unmoved = Unmoved(self.adapter)
        self.schedulers = Schedulers(self.adapter)
        self.succession: other_optimizers.Succession | None = None
        self.has_ended = False
        self.error: str | None = None
        self.interruptions = 0  # steps that followed a load or a declared edit
        self.lrs: list[Any] = []  # each logged group's lr at the latest step
        self.process = os.getpid()
        self.last_version: tuple[Tensor, int] | None = None
        guarded = self.guarded = functools.partial(guard.guarded, self._fail)
        self.follower = Follower(
            self.adapter,
            options.scaler,
            guarded(self._see_inputs),
            guarded(self._see_unscaled),
            guarded(self._see_end),
            guarded,
        )
        self.adapter.is_observed = self._reads_state
        self.passes = Passes(trainee, self._budget_if_chosen, guarded)
        self.clips = clipping.ClipWatch(
            trainee, self.passes.plain.matches, self._scale_if_chosen, self._see_skip, guarded
        )
        self._after(self.adapter.optimizer, "state_dict", self._see_save)
        # Megatron's distributed checkpoints are made by this one.
        self._after(self.adapter.optimizer, "sharded_state_dict", self._see_save)
        for owner, method in self.adapter.loaders():
            self._after(owner, method, self._see_load)
        other_optimizers.note_recorded(self.adapter)

    def _fail(self, text: str) -> None:
        """Stops the recording for good, and leaves the trace with no verdict."""
        self.attempt.record = None
        if self.error is not None:
            return
        self.error = text
        guard.warn(f"optbench: {text}; the recording stops, and the job goes on")
        with contextlib.suppress(Exception):
            if self.folder is None:
                self.folder = TraceFolder(self.choose_folder([]), self.options.watch)
            self.folder.fail(text)
            # Reading a DTensor's gradient may be collective, so such a rank goes on looking.
            if not any(is_dtensor(param) for _, param in self.adapter.parameters()):
                self._detach()

    def _after(self, owner: Any, method: str, see: Callable[[], None]) -> None:
        see = self.guarded(see)

        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            see()
            return result

        if hasattr(owner, method):
            self.follower.patches.wrap(owner, method, around)

    def tracked(self) -> list[Tracked]:
        tracked: dict[int, Tracked] = {}
        for name, group, param in self.trainee.parameters(self.trainee.named()):
            item = Tracked(name, group, param, self.trainee.place(param))
            tracked.setdefault(id(param), item).listings += 1
        return list(tracked.values())

    @functools.cached_property
    def _trainer(self) -> Any:
        return trainer_of(self.adapter.groups())

    def _configuration(self) -> Configuration:
        return self.adapter.configuration() or configuration_of(
            self._trainer, self.adapter.groups()
        )

    def _is_chosen(self) -> bool:
        return self.follower.patches.is_active and self.choice.includes(self.follower.ended + 1)

    def _reads_state(self) -> bool:
        begins = self.folder is None or self.has_ended or self.attempt.follows_load
        return self._is_chosen() or (begins and self.follower.patches.is_active)

    def _scale_if_chosen(self) -> float | None:
        return self.follower.carried_scale() if self._is_chosen() else None

    def _budget_if_chosen(self) -> int | None:
        if not self._is_chosen():
            return None
        return (
            SMALL_BUDGET if self.choice.has_small_sample(self.follower.ended + 1) else FULL_BUDGET
        )

    def _see_unscaled(self, optimizer: Any) -> None:
        if self._is_chosen():
            grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
            self.attempt.has_overflowed = any(
                count_non_finite(local(grad)) for grad in grads if grad is not None
            )

    def _see_skip(self) -> None:
        """Logs a step that the job skipped without calling the optimizer. The Follower sees a
        GradScaler's skips."""
        if self.folder and self.follower.patches.is_active and not self.follower.scaler:
            self.follower.ended += 1
            self.folder.log_step(self.follower.ended, self.lrs, self.follower.loss_scale(), True)

    def _see_save(self) -> None:
        is_between_steps = not self.follower.is_stepping
        if self.folder and is_between_steps and self.choice.takes_save(self.follower.ended):
            self._save_state(self.folder, "save")

    def _see_load(self) -> None:
        self.attempt.follows_load = True
        self.choice.note_load(self.follower.ended)

    def _begin(self) -> TraceFolder:
        tracked = self.tracked()
        path = self.choose_folder([item.name for item in tracked])
        if earlier := _LATEST.get(path.resolve()):
            earlier.end()
        _LATEST[path.resolve()] = self
        folder = self.folder = TraceFolder(path, self.options.watch)
        self.has_ended = False
        self.choice.adds_steps &= folder.world == 1
        start = self.start or steps_behind(self._trainer) or None
        log = folder.begin(self.adapter, tracked, start, self.follower.ended)
        params = [item.param for item in tracked]
        self.succession = other_optimizers.Succession(params, type(self.adapter.optimizer), log)
        self._save_state(folder, "start", self.attempt.is_edited)
        return folder

    def _see_inputs(self, ready: list[Tensor] | None) -> None:
        """`ready` has the tensors whose gradients are final now; None for all of them."""
        if is_capturing():
            raise guard.NotRecordableError("the optimizer runs under a CUDA graph")
        attempt = self.attempt
        if attempt.first_clipping is not None:
            return
        if attempt.updated is None:
            self._begin_attempt(attempt)
        found = self.counts.with_gradients(self.adapter, self.start, ready)
        # A closure may be called several times in a step, and only the last call counts.
        attempt.updated = found if ready is None else (attempt.updated or {}) | found
        self.lrs = [lr_of(group) for group in self.adapter.groups()[:MOST_LOGGED_GROUPS]]
        overflow = getattr(self.adapter.optimizer, "found_inf", None)
        attempt.overflow = overflow if isinstance(overflow, Tensor) else None
        self.start = None
        if not self._is_chosen():
            return
        if attempt.record is None or ready is None:
            attempt.record = self._new_record()
        attempt.record.snapshot.copy_inputs(ready)
        # An unknown rule may move the weights and call its closure again, as LBFGS does. Only the
        # first call is at the weights that the step began with.
        rules = attempt.record.snapshot.rules.values()
        if ready is None and any(rule["optimizer"] == "unknown" for rule in rules):
            attempt.first_clipping = self.clips.take()
            self.passes.ignore_the_rest()

    def _begin_attempt(self, attempt: Attempt) -> None:
        self.on_step()
        if attempt.follows_load and not attempt.is_edited:
            # A load may rightly lower the count. The state file shows whether the count was lost.
            self.counts.forget()
        self.interruptions += attempt.follows_load or attempt.is_edited
        if self.folder is None or self.has_ended:
            attempt.follows_load = True
            self._begin()
        elif attempt.follows_load:
            self._save_state(self.folder, "load", attempt.is_edited)

    def _new_record(self) -> StepRecord:
        self.counts.settle()
        tracked = self.tracked()
        for item in tracked:
            item.step = self.counts.applied.get(id(item.param), 0) + 1
        self.sampler.is_small = self.choice.has_small_sample(self.follower.ended + 1)
        record = StepRecord(self.adapter, tracked, self.sampler, self.follower, self.passes)
        record.metadata |= self._facts_of(tracked)
        shared = other_optimizers.stepped_since(self.adapter)
        for item in (item for item in tracked if id(item.param) in shared):
            record.snapshot.entries[item.name]["stepped_elsewhere"] = True
        return record

    def _facts_of(self, tracked: list[Tracked]) -> dict[str, Any]:
        """The metadata that step files and state files have in common."""
        return {
            "producer": producer_of(self.adapter.optimizer),
            "unmoved": self.unmoved.look(tracked, self.trainee.named(), self.counts.steps),
        }

    def _see_end(self, outcome_of: Callable[[], Outcome] | None) -> None:
        attempt, self.attempt = self.attempt, Attempt()
        calls = self.clips.take()
        calls = calls if attempt.first_clipping is None else attempt.first_clipping
        self.passes.end_step()
        other_optimizers.note_step(self.adapter)
        if outcome_of is None or self.folder is None:
            self.attempt.is_edited = attempt.is_edited
            return
        outcome, number, record = outcome_of(), self.follower.ended + 1, attempt.record
        if record is not None:
            # Record whether the step should have been skipped, whatever the optimizer was told.
            is_finite = math.isfinite(sum(record.snapshot.sums.values()))
            outcome.skipped |= attempt.overflow is not None and bool(attempt.overflow.item())
            outcome.skipped |= self.follower.scaler is not None and not is_finite
        if not outcome.skipped:
            self.counts.advance(list(attempt.updated or ()), attempt.overflow)
        first = next((param for _, param in self.adapter.parameters()), None)
        self.last_version = None if first is None else (first, first._version)
        skipped = outcome.skipped or (attempt.overflow is not None and attempt.overflow)
        self.folder.log_step(number, self.lrs, self.follower.loss_scale(), skipped)
        if record is None:
            return
        self.choice.note_gradient(number, is_zero=not any(record.snapshot.sums.values()))
        variants = list(dict.fromkeys([*self.options.variants, *self.adapter.variants()]))
        record.finish(outcome, calls, self._configuration(), variants)
        optional = {
            "overflowed": attempt.has_overflowed or outcome.exceeds_limit,
            "edited": attempt.is_edited,
            "interruptions": self.interruptions,
            "loaded": attempt.follows_load,
        }
        record.metadata |= {key: value for key, value in optional.items() if value}
        self.coverage = record.snapshot.coverage
        self.folder.save_step(number, record)

    def _save_state(self, folder: TraceFolder, kind: str, is_edited: bool = False) -> None:
        self.counts.settle()
        folder.settle()
        tracked = self.tracked()
        for item in tracked:
            item.step = self.adapter.count(item.group, item.param) + 1
        metadata = self._facts_of(tracked) | {"edited": is_edited}
        lrs = [float(lr_of(group)) for group in self.adapter.groups()]
        metadata["schedule"] = {"lr": lrs, "position": self.schedulers.position()}
        folder.save_state(self.follower.ended, kind, StateSnapshot(self.adapter, tracked), metadata)

    def end(self) -> None:
        """Saves the state that the job ends with. No verdict depends on having it, so a failure,
        such as a deleted folder, is ignored."""
        if self.folder is None or self.has_ended or self.error or self.process != os.getpid():
            return
        self.has_ended = True
        # The garbage collector may call this at any time, even during a graph capture.
        if is_capturing():
            return
        with contextlib.suppress(Exception):
            self.folder.settle()
            # Weights that were written since the last step are no longer that step's result.
            if last := self.last_version:
                is_edited = self.attempt.follows_load or last[0]._version != last[1]
                self._save_state(self.folder, "end", is_edited)

    def _detach(self) -> None:
        self.clips.take()
        self.passes.end_step()
        self.follower.patches.undo()
        if self.succession is not None:
            self.succession.end()

    def close(self) -> None:
        self.end()
        self._detach()

    def __del__(self) -> None:
        self.end()


@atexit.register
def _end_all() -> None:
    for observer in list(_LATEST.values()):
        observer.end()
