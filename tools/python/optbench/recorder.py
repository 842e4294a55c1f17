"""The recorder: what a user calls, and what goes into a step's file."""

import os
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import DTYPE_NAMES, Outcome
from optbench.adapters.lookup import adapter_for, producer_of
from optbench.counts import Counts
from optbench.follower import Follower
from optbench.naming import named_parameters
from optbench.placement import is_dtensor, local, local_gradient, replica_ranks
from optbench.sampling import Sampler, sum_of_squares
from optbench.snapshot import Clipping, Snapshot, Tracked
from optbench.step_choice import Steps, chooser
from optbench.trace_folder import TraceFolder

VARIANTS = ("tensorflow-eps", "unscaled-decay", "no-bias-correction", "ties-away")


@dataclass
class Attempt:
    """What is known of the coming or current step."""

    is_edited: bool = False
    clippings: list[Clipping] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    updated: list[int] = field(default_factory=list)  # ids
    overflow: Tensor | None = None
    snapshot: Snapshot | None = None
    loss_scale: float = 1
    carried_scale: float = 1


class Recorder:
    """Saves an optimizer's steps in `folder`, from now on. It changes no bit of the training.

    model:        what names the parameters: a module, a list of them, or a dict of tensors.
    steps:        which to save, counting attempts from 1: numbers, a range, text such as "1-3,300",
                  a count, or a function of the number.
    scaler:       the GradScaler, so that skipped steps are seen.
    max_elements: of a tensor on a rank, beyond which it is sampled. None keeps all.
    start:        the updates that a resumed job has behind it. Without it, the optimizer's own
                  count is trusted once, at the first step.
    variants:     deliberate departures from the formula, as for `optbench check --variant`.
    replicated:   whether all ranks hold the same plain tensors under one name.
    """

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        folder: str | os.PathLike[str],
        steps: Steps = "1-3,300-301,3000-3001",
        *,
        scaler: Any = None,
        max_elements: int | None = 65536,
        start: int | None = None,
        variants: Iterable[str] = (),
        replicated: bool = True,
    ) -> None:
        self.coverage: float | None = None  # the share of this rank's elements in the last file
        self._adapter = adapter_for(optimizer)
        self._model = model
        self._is_chosen = chooser(steps)
        self._sampler = Sampler(max_elements)
        self._variants = [variants] if isinstance(variants, str) else list(variants)
        if unknown := set(self._variants) - set(VARIANTS):
            raise ValueError(f"unknown variant {unknown.pop()!r}; the choices are {VARIANTS}")
        if start is not None and start < 0:
            raise ValueError(f"start must not be negative, and is {start}")
        self._start = start
        self._replicas = replica_ranks(model, replicated and not self._adapter.is_private())
        self._counts = Counts()
        self._attempt = Attempt()
        self._has_begun = False
        self._last_saved = -1
        for item in self._tracked():
            if (dtype := local(item.param).dtype) not in DTYPE_NAMES:
                raise TypeError(f"{item.name} is {dtype}; optbench judges fp32, bf16 and fp16")
            self._adapter.settings(item.group, item.param)
        self._folder = TraceFolder(Path(folder).absolute(), start or 0)
        # Ranks could agree on one only through a collective.
        self._run_id = uuid.uuid4().hex if self._folder.world == 1 else ""
        self._follower = Follower(self._adapter, scaler, self._see_inputs, self._see_end)

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    def files(self) -> list[Path]:
        return self._folder.files

    def clip_grad_norm_(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        """torch.nn.utils.clip_grad_norm_, recorded."""
        return self.clipping(torch.nn.utils.clip_grad_norm_)(parameters, max_norm, *args, **kwargs)

    def clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function of (parameters, max_norm) that clips in place and gives the norm."""

        def recorded(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            sums = torch.compiler.disable(self._sums_if_chosen)(params)
            norm = clip(params, max_norm, *args, **kwargs)
            if sums is not None:
                is_l2 = float(kwargs.get("norm_type", args[0] if args else 2)) == 2
                torch.compiler.disable(self._note_clipping)(max_norm, norm if is_l2 else None, sums)
            return norm

        return recorded

    def edited(self, start: int | None = None) -> None:
        """Says that weights or state were changed on purpose, as by a clamp. After a rollback,
        `start` is the number of updates that the job now has behind it."""
        self._attempt.is_edited = True
        if start is not None:
            self._start = start
            self._counts.forget()

    def close(self) -> None:
        self._follower.patches.undo()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _tracked(self) -> list[Tracked]:
        named = named_parameters(self._model)
        names = {id(param): name for name, param in named}
        self._adapter.name_parameters(names, {id(param): param for _, param in named})
        tracked: dict[int, Tracked] = {}
        for number, (group, param) in enumerate(self._adapter.parameters()):
            name = names.get(id(param), f"unnamed.{number}")
            step = self._counts.applied.get(id(param), 0) + 1
            # One that is listed twice is updated twice, which its one entry then shows.
            tracked.setdefault(id(param), Tracked(name, group, param, step))
        return list(tracked.values())

    def _sums_if_chosen(self, params: list[Tensor]) -> dict[int, float] | None:
        if not self._follower.patches.is_active or not self._is_chosen(self._follower.ended + 1):
            return None
        with_grads = [param for param in params if param.grad is not None]
        return {
            id(param): sum_of_squares(local_gradient(param.grad, param)) for param in with_grads
        }

    def _note_clipping(self, max_norm: float, norm: Any, sums: dict[int, float]) -> None:
        if norm is None:
            self._attempt.warnings.append("the norm and clipping not checked: there is no L2 norm")
            return
        value = float(norm.full_tensor() if is_dtensor(norm) else norm)
        scale = self._follower.carried_scale()
        self._attempt.clippings.append(Clipping(float(max_norm), value, scale, sums))

    def _see_inputs(self) -> None:
        attempt, number = self._attempt, self._follower.ended + 1
        if not self._has_begun:
            self._has_begun = True
            counts = self._folder.begin(self._adapter, self._tracked(), not attempt.is_edited)
            self._counts.applied.update(counts if self._start is None else {})
        self._folder.require_own()
        attempt.updated = self._counts.with_gradients(self._adapter, self._start)
        self._start = None
        overflow = getattr(self._adapter.optimizer, "found_inf", None)
        attempt.overflow = overflow if isinstance(overflow, Tensor) else None
        if not self._is_chosen(number):
            return
        self._counts.settle()
        if self._last_saved != number - 1:
            self._sampler.start_stretch()
        self._last_saved = number
        attempt.loss_scale = self._follower.loss_scale()
        attempt.carried_scale = self._follower.carried_scale()
        needs_sums = bool(attempt.clippings) or self._follower.scaler is not None
        tracked = self._tracked()
        attempt.snapshot = Snapshot(
            self._adapter, tracked, self._sampler, self._replicas, needs_sums
        )
        self._warn_of_others({item.name for item in tracked})

    def _warn_of_others(self, names: set[str]) -> None:
        params = {id(param) for _, param in self._adapter.parameters()}
        others = [
            name
            for name, param in named_parameters(self._model)
            if name not in names and id(param) not in params and param.requires_grad
        ]
        if others:
            self._attempt.warnings.append(
                f"{len(others)} of the model's trainable tensors, such as {others[0]}, are in none "
                "of this optimizer's groups"
            )

    def _see_end(self, outcome: Outcome | None) -> None:
        attempt, self._attempt = self._attempt, Attempt()
        if outcome is None:
            self._attempt.is_edited = attempt.is_edited
            return
        if attempt.snapshot is not None:
            # What should have happened, whatever the optimizer was told.
            outcome.skipped |= attempt.overflow is not None and bool(attempt.overflow.item())
            outcome.skipped |= self._follower.scaler is not None and attempt.snapshot.has_overflow()
            self._save(attempt, attempt.snapshot, outcome)
        if not outcome.skipped:
            self._counts.advance(attempt.updated, attempt.overflow)

    def _save(self, attempt: Attempt, snapshot: Snapshot, outcome: Outcome) -> None:
        snapshot.copy_results()
        metadata: dict[str, Any] = {"producer": producer_of(self._adapter.optimizer)}
        clippings = attempt.clippings
        if len(clippings) == 1 and clippings[0].sums.keys() == snapshot.sums.keys():
            snapshot.add_sums(clippings[0], attempt.carried_scale)
            metadata |= {
                "grad_norm": repr(clippings[0].norm),
                "max_norm": repr(clippings[0].max_norm),
            }
        elif clippings:
            attempt.warnings.append(
                "the norm and clipping not checked: they cover other gradients than the step's"
            )
        if attempt.loss_scale not in (0, 1):
            metadata |= {"loss_scale": attempt.loss_scale, "grad_scale": 1 / attempt.carried_scale}
        optional = {
            "skipped": outcome.skipped,
            "edited": attempt.is_edited,
            "variants": self._variants,
            "run_id": self._run_id,
            "warnings": attempt.warnings + ([outcome.warning] if outcome.warning else []),
        }
        metadata |= {key: value for key, value in optional.items() if value}
        self.coverage = snapshot.coverage
        self._folder.save(self._follower.ended + 1, snapshot, metadata | snapshot.metadata())


record = Recorder
