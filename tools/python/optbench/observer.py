"""Turns a job's steps, saves, loads and end into the files of a trace."""

import atexit
import contextlib
import math
import os
import sys
import uuid
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optbench import clipping, other_optimizers
from optbench.adapters.adapter import Adapter, Outcome
from optbench.adapters.lookup import producer_of
from optbench.counts import Counts
from optbench.follower import Follower
from optbench.job_log import JobLog
from optbench.naming import named_parameters
from optbench.placement import local
from optbench.sampling import Sampler
from optbench.schedulers import Schedulers
from optbench.snapshot import StateSnapshot, StepSnapshot, Tracked
from optbench.step_choice import StepChoice
from optbench.trace_folder import TraceFolder
from optbench.unmoved import Unmoved
from optbench.whole_tensor import count_non_finite

MOST_LOGGED_GROUPS = 8
MOST_LOGGED_ERRORS = 10

_LATEST: "weakref.WeakValueDictionary[Path, Observer]" = weakref.WeakValueDictionary()


class SharedFolderError(RuntimeError):
    pass


def _warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # The job turns warnings into errors.
        print(text, file=sys.stderr)


@dataclass
class Attempt:
    """What is known of the coming or current step."""

    is_edited: bool = False
    follows_load: bool = False
    has_overflowed: bool = False  # seen when unscaling, since a later clamp would hide it
    updated: list[int] | None = None  # the ids of the parameters with gradients
    overflow: Tensor | None = None  # the flag that a fused step is given
    snapshot: StepSnapshot | None = None
    metadata: dict[str, Any] | None = None


class Observer:
    def __init__(
        self,
        adapter: Adapter,
        model: Any,
        folder: Path,
        choice: StepChoice,
        sampler: Sampler,
        *,
        scaler: Any,
        start: int | None,
        variants: list[str],
        replicas: list[int],
    ) -> None:
        self.log: JobLog | None = None  # from the first step on
        self.adapter, self.model, self.choice, self.sampler = adapter, model, choice, sampler
        self.start, self.variants, self.replicas = start, variants, replicas
        self.coverage: float | None = None
        self.counts = Counts()
        self.attempt = Attempt()
        self.unmoved = Unmoved(adapter)
        self.schedulers = Schedulers(adapter)
        self.succession: other_optimizers.Succession | None = None
        self.has_begun = self.has_ended = self.is_superseded = False
        self.errors = 0
        self.interruptions = 0  # steps that followed a load or a declared edit
        self.lrs: list[Any] = []  # each logged group's lr at the latest step
        self.process = os.getpid()
        self.last_version: tuple[Tensor, int] | None = None
        self.folder = TraceFolder(folder)
        # Several ranks get no run id, since agreeing on one would take a collective.
        self.run_id = uuid.uuid4().hex if self.folder.world == 1 else ""
        guarded = self.guarded
        self.follower = Follower(
            adapter,
            scaler,
            guarded(self._see_inputs),
            guarded(self._see_unscaled),
            guarded(self._see_end),
        )
        self.clips = clipping.ClipWatch(
            adapter, replicas, self._scale_if_chosen, self._see_skip, guarded
        )
        self._after("state_dict", self._see_save)
        self._after("load_state_dict", self._see_load)
        other_optimizers.note_recorded(adapter)

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `function` so that its failure leaves no verdict, but never ends the job."""

        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except SharedFolderError:
                raise
            except Exception as error:
                self.attempt.snapshot = None
                self.errors += 1
                text = str(error) if isinstance(error, OSError) else repr(error)
                if self.errors <= MOST_LOGGED_ERRORS:
                    if self.log is not None:
                        self.log.add_event("error", text=text)
                    _warn(f"optbench: {text}")
                return None

        uncompiled: Callable[..., Any] = torch.compiler.disable(call)
        return uncompiled

    def _after(self, method: str, see: Callable[[], None]) -> None:
        see = self.guarded(see)

        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            see()
            return result

        if hasattr(self.adapter.optimizer, method):
            self.follower.patches.wrap(self.adapter.optimizer, method, around)

    def tracked(self) -> list[Tracked]:
        named = named_parameters(self.model)
        names = {id(param): name for name, param in named}
        self.adapter.name_parameters(names, {id(param): param for _, param in named})
        tracked: dict[int, Tracked] = {}
        for number, (group, param) in enumerate(self.adapter.parameters()):
            name = names.get(id(param), f"unnamed.{number}")
            step = self.counts.applied.get(id(param), 0) + 1
            tracked.setdefault(id(param), Tracked(name, group, param, step)).listings += 1
        return list(tracked.values())

    def _is_chosen(self) -> bool:
        return self.follower.patches.is_active and self.choice.includes(self.follower.ended + 1)

    def _scale_if_chosen(self) -> float | None:
        return self.follower.carried_scale() if self._is_chosen() else None

    def _see_unscaled(self, optimizer: Any) -> None:
        if self._is_chosen():
            grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
            self.attempt.has_overflowed = any(
                count_non_finite(local(grad)) for grad in grads if grad is not None
            )

    def _see_skip(self) -> None:
        """Logs a step that the job skipped without calling the optimizer. The Follower sees a
        GradScaler's skips."""
        if self.log is not None and self.follower.patches.is_active and not self.follower.scaler:
            self.follower.ended += 1
            self._log_step(self.follower.ended, True)

    def _log_step(self, attempt: int, skipped: Any) -> None:
        if self.log is not None and self.folder.rank == 0:
            self.log.add_step(
                self.folder.base + attempt, self.lrs, self.follower.loss_scale(), skipped
            )

    def _see_save(self) -> None:
        is_between_steps = self.log is not None and not self.follower.is_stepping
        if is_between_steps and self.choice.takes_save(self.follower.ended):
            self._save_state("save")

    def _see_load(self) -> None:
        self.attempt.follows_load = True
        self.choice.note_load(self.follower.ended)

    def _begin(self) -> None:
        self.has_begun = True
        place = self.folder.path.resolve()
        if earlier := _LATEST.get(place):
            earlier.end()
            earlier.is_superseded = True
        _LATEST[place] = self
        tracked = self.tracked()
        self.log = self.folder.begin(self.adapter, tracked, self.start)
        params = [item.param for item in tracked]
        self.succession = other_optimizers.Succession(
            params, type(self.adapter.optimizer), self.log
        )
        self._save_state("start", self.attempt.is_edited)

    def _see_inputs(self) -> None:
        attempt = self.attempt
        if self.is_superseded:
            raise SharedFolderError(
                f"two optimizers record into {self.folder.path}; give each its own folder"
            )
        # A closure may be called several times in a step.
        is_first_look = attempt.updated is None
        if is_first_look and attempt.follows_load and not attempt.is_edited:
            # A load may rightly lower the count. The state file shows whether the count was lost.
            self.counts.forget()
        attempt.updated = self.counts.with_gradients(self.adapter, self.start)
        self.lrs = [group.get("lr", 0) for group in self.adapter.groups()[:MOST_LOGGED_GROUPS]]
        overflow = getattr(self.adapter.optimizer, "found_inf", None)
        attempt.overflow = overflow if isinstance(overflow, Tensor) else None
        self.interruptions += is_first_look and (attempt.follows_load or attempt.is_edited)
        if not self.has_begun:
            attempt.follows_load = True
            self._begin()
        elif is_first_look and attempt.follows_load:
            self._save_state("load", attempt.is_edited)
        self.start = None
        if self.log is not None and self._is_chosen():
            self._take_snapshot(attempt)

    def _take_snapshot(self, attempt: Attempt) -> None:
        self.counts.settle()
        self.sampler.is_small = self.choice.has_small_sample(self.follower.ended + 1)
        loss_scale, carried = float(self.follower.loss_scale()), self.follower.carried_scale()
        # A scale that has collapsed may be too small to divide by.
        grad_scale = 1 / carried if carried else math.inf
        tracked = self.tracked()
        snapshot = StepSnapshot(self.adapter, tracked, self.replicas, self.sampler, grad_scale)
        metadata = clipping.described(self.clips.calls, snapshot.sums, carried) if carried else {}
        snapshot.add_unclipped_sums(metadata.pop("unclipped", {}))
        if loss_scale != 1:
            metadata |= {"loss_scale": repr(loss_scale), "grad_scale": repr(grad_scale)}
        attempt.metadata = metadata | self._facts_of(tracked)
        attempt.snapshot = snapshot

    def _facts_of(self, tracked: list[Tracked]) -> dict[str, Any]:
        """The metadata that step files and state files have in common."""
        return {
            "producer": producer_of(self.adapter.optimizer),
            "unmoved": self.unmoved.look(tracked, named_parameters(self.model), self.counts.steps),
        }

    def _see_end(self, outcome_of: Callable[[], Outcome] | None) -> None:
        attempt, self.attempt = self.attempt, Attempt()
        self.clips.take()
        if outcome_of is None:
            self.attempt.is_edited = attempt.is_edited
            return
        outcome, number = outcome_of(), self.follower.ended + 1
        if attempt.snapshot is not None:
            # Record whether the step should have been skipped, whatever the optimizer was told.
            is_finite = math.isfinite(sum(attempt.snapshot.sums.values()))
            outcome.skipped |= attempt.overflow is not None and bool(attempt.overflow.item())
            outcome.skipped |= self.follower.scaler is not None and not is_finite
        if not outcome.skipped:
            self.counts.advance(attempt.updated or [], attempt.overflow)
        first = next((param for _, param in self.adapter.parameters()), None)
        self.last_version = None if first is None else (first, first._version)
        self._log_step(
            number, outcome.skipped or (attempt.overflow is not None and attempt.overflow)
        )
        if attempt.snapshot is not None:
            self.choice.note_gradient(number, is_zero=not any(attempt.snapshot.sums.values()))
            self._save_step(attempt, attempt.snapshot, outcome)

    def _save_step(self, attempt: Attempt, snapshot: StepSnapshot, outcome: Outcome) -> None:
        snapshot.copy_results(outcome.skipped, self.variants)
        metadata = attempt.metadata or {}
        optional = {
            "skipped": outcome.skipped,
            "overflowed": attempt.has_overflowed,
            "edited": attempt.is_edited,
            "interruptions": self.interruptions,
            "loaded": attempt.follows_load,
            "variants": self.variants,
            "run_id": self.run_id,
            "warnings": metadata.get("warnings", []) + [outcome.warning] * bool(outcome.warning),
        }
        metadata |= {key: value for key, value in optional.items() if value}
        self.coverage = snapshot.coverage
        self.folder.save_step(self.follower.ended + 1, snapshot, metadata)

    def _save_state(self, kind: str, is_edited: bool = False) -> None:
        self.counts.settle()
        if self.log is not None:
            self.log.settle()
        tracked = self.tracked()
        for item in tracked:
            item.step = self.adapter.count(item.group, item.param) + 1
        metadata = self._facts_of(tracked) | {"edited": is_edited}
        lrs = [float(group.get("lr", 0)) for group in self.adapter.groups()]
        metadata["schedule"] = {"lr": lrs, "position": self.schedulers.position()}
        snapshot = StateSnapshot(self.adapter, tracked, self.replicas)
        self.folder.save_state(self.follower.ended, kind, snapshot, metadata)

    def end(self) -> None:
        """Saves the state that the job ends with. No verdict depends on having it, so a failure,
        such as a deleted folder, is ignored."""
        if self.log is None or self.has_ended or self.process != os.getpid():
            return
        self.has_ended = True
        # The garbage collector may call this at any time, and a wait would break a graph capture.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        with contextlib.suppress(Exception):
            self.log.settle()
            # Weights that were written since the last step are no longer that step's result.
            if self.last_version:
                self._save_state("end", self.last_version[0]._version != self.last_version[1])

    def close(self) -> None:
        self.end()
        self.clips.take()
        self.follower.patches.undo()
        if self.succession is not None:
            self.succession.end()

    def __del__(self) -> None:
        self.end()


@atexit.register
def _end_all() -> None:
    for observer in list(_LATEST.values()):
        observer.end()
