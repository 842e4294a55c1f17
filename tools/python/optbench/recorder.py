"""Follows an optimizer's steps, and saves the chosen ones."""

import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optbench import trace_file
from optbench.adapters.adapter import Outcome
from optbench.adapters.lookup import adapter_for, producer_of
from optbench.continuation import counts_after
from optbench.counts import Counts
from optbench.patches import Patches
from optbench.placement import is_dtensor, local, local_gradient, rank_and_world, replica_ranks
from optbench.sampling import Sampler, sum_of_squares
from optbench.snapshot import Clipping, Snapshot, Tracked
from optbench.step_choice import Steps, chooser

VARIANTS = ("tensorflow-eps", "unscaled-decay", "no-bias-correction", "ties-away")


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
        self.folder = Path(folder).absolute()
        self.files: list[Path] = []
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
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._rank, self._world = rank_and_world()
        self._replicas = replica_ranks(model, replicated and not self._adapter.is_private())
        self._counts = Counts()
        self._attempts = 0
        self._base = start or 0  # a file's number, less its attempt's
        self._last_saved = -1
        self._run_id = uuid.uuid4().hex if self._world == 1 else ""
        self._is_edited = self._is_stepping = False
        self._clear_step()
        self._require_recordable()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._patches = Patches()
        self._patches.wrap(optimizer, "step", self._step)
        for inner in self._adapter.inner_optimizers():
            self._patches.wrap(inner, "step", self._inner_step)
        if self._scaler is not None:
            self._patches.wrap(scaler, "step", self._scaler_step)
            self._patches.wrap(scaler, "unscale_", self._unscale)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        """torch.nn.utils.clip_grad_norm_, recorded."""
        return self.clipping(torch.nn.utils.clip_grad_norm_)(parameters, max_norm, *args, **kwargs)

    def clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function of (parameters, max_norm) that clips in place and gives the norm."""

        def recorded(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            if not self._patches.is_active or not self._is_chosen(self._attempts + 1):
                return clip(parameters, max_norm, *args, **kwargs)
            params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            sums = {
                id(param): sum_of_squares(local_gradient(param.grad, param))
                for param in params
                if param.grad is not None
            }
            norm = clip(params, max_norm, *args, **kwargs)
            if float(kwargs.get("norm_type", args[0] if args else 2)) == 2 and norm is not None:
                value = float(norm.full_tensor() if is_dtensor(norm) else norm)
                self._clippings.append(
                    (Clipping(float(max_norm), value, sums), self._carried_scale())
                )
            else:
                self._warnings.append("the norm and clipping not checked: there is no L2 norm")
            return norm

        return recorded

    def edited(self) -> None:
        """Says that weights or state were changed on purpose, as by a clamp or a rollback."""
        self._is_edited = True
        self._counts.forget()

    def close(self) -> None:
        self._patches.undo()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _clear_step(self) -> None:
        self._is_unscaled = False
        self._clippings: list[tuple[Clipping, float]] = []  # each with the scale at that time
        self._warnings: list[str] = []
        self._updated: list[int] | None = None  # ids; None until the gradients are final
        self._overflow: Tensor | None = None
        self._snapshot: Snapshot | None = None
        self._loss_scale = 1.0

    def _require_recordable(self) -> None:
        for item in self._tracked():
            if (dtype := local(item.param).dtype) not in trace_file.DTYPES:
                raise TypeError(f"{item.name} is {dtype}; optbench judges fp32, bf16 and fp16")
            self._adapter.settings(item.group, item.param)

    def _tracked(self) -> list[Tracked]:
        if isinstance(self._model, Mapping):
            named = list(self._model.items())
        elif isinstance(self._model, list | tuple):
            named = [
                (f"{number}.{name}", param)
                for number, part in enumerate(self._model)
                for name, param in part.named_parameters()
            ]
        elif hasattr(self._model, "named_parameters"):
            is_ddp = isinstance(self._model, torch.nn.parallel.DistributedDataParallel)
            named = list((self._model.module if is_ddp else self._model).named_parameters())
        else:
            raise TypeError("model must be a module, a list of them, or a dict of tensors")
        names = {id(param): name for name, param in named}
        self._adapter.name_parameters(names, {id(param): param for _, param in named})
        tracked: dict[int, Tracked] = {}
        for number, (group, param) in enumerate(self._adapter.parameters()):
            name = names.get(id(param), f"unnamed.{number}")
            step = self._counts.applied.get(id(param), 0) + 1
            # One that is listed twice is updated twice, which its one entry then shows.
            tracked.setdefault(id(param), Tracked(name, group, param, step))
        return list(tracked.values())

    def _carried_scale(self) -> float:
        if self._scaler is not None:
            return 1.0 if self._is_unscaled else float(self._scaler.get_scale())
        scale = getattr(self._adapter.optimizer, "grad_scale", None)
        return float(scale) if isinstance(scale, Tensor) else 1.0

    def _unscale(self, unscale: Callable[..., Any], optimizer: Any) -> Any:
        self._is_unscaled |= optimizer is self._adapter.optimizer
        return unscale(optimizer)

    def _scaler_step(
        self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        attempts = self._attempts
        result = step(optimizer, *args, **kwargs)
        # An unfused skip never reaches the optimizer.
        if optimizer is self._adapter.optimizer and self._attempts == attempts:
            self._attempts += 1
            self._finish(Outcome(skipped=True))
        return result

    def _inner_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping and self._updated is None:
            self._see_inputs()
        return step(*args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping:
            return step(*args, **kwargs)
        self._attempts += 1
        self._is_stepping = True
        optimizer = self._adapter.optimizer
        hook = None
        try:
            if callable(kwargs.get("closure")):
                kwargs["closure"] = self._then_see_inputs(kwargs["closure"])
            elif args and callable(args[0]):
                args = (self._then_see_inputs(args[0]), *args[1:])
            elif getattr(optimizer, "_optimizer_step_pre_hooks", None):
                # The user's hooks may still change the gradients, so this one goes last.
                hook = optimizer.register_step_pre_hook(lambda *_: self._see_inputs_once())
            elif not self._adapter.inner_optimizers():
                self._see_inputs()
            result = step(*args, **kwargs)
            self._finish(self._adapter.outcome(result))
        finally:
            self._is_stepping = False
            self._clear_step()
            if hook is not None:
                hook.remove()
        return result

    def _then_see_inputs(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def recorded() -> Any:
            loss = closure()
            self._see_inputs()
            return loss

        return recorded

    def _see_inputs_once(self) -> None:
        if self._updated is None:
            self._see_inputs()

    def _see_inputs(self) -> None:
        if self._attempts == 1:
            self._join_earlier_trace()
        applied = self._counts.applied
        self._updated = []
        for group, param in self._adapter.parameters():
            if id(param) not in applied:
                told = self._start if self._attempts == 1 else None
                applied[id(param)] = self._adapter.count(group, param) if told is None else told
            if self._adapter.gradient(param) is not None:
                self._updated.append(id(param))
        overflow = getattr(self._adapter.optimizer, "found_inf", None)
        self._overflow = overflow if isinstance(overflow, Tensor) else None
        if not self._is_chosen(self._attempts):
            return
        self._counts.settle()
        if self._last_saved != self._attempts - 1:
            self._sampler.start_stretch()
        self._loss_scale = self._carried_scale()
        needs_sums = bool(self._clippings) or self._scaler is not None
        self._snapshot = Snapshot(
            self._adapter, self._tracked(), self._sampler, self._replicas, needs_sums
        )

    def _join_earlier_trace(self) -> None:
        files = trace_file.files_of(self.folder, self._rank)
        if not files or max(files) <= self._base:
            return
        last = max(files)
        counts = counts_after(files[last], self._adapter, self._tracked())
        if self._start is None:
            self._counts.applied.update(counts or {})
        # With other weights it is not the next step, and a gap keeps the two apart.
        self._base = last if counts is not None else last + 1

    def _finish(self, outcome: Outcome) -> None:
        if self._updated is None:
            self._see_inputs()
            outcome.skipped = True
        snapshot, overflow = self._snapshot, self._overflow
        if snapshot is not None:
            # What should have happened, whatever the optimizer was told.
            outcome.skipped |= overflow is not None and bool(overflow.item())
            outcome.skipped |= self._scaler is not None and snapshot.has_overflow()
            snapshot.copy_results()
            self._save(snapshot, outcome)
        if not outcome.skipped:
            self._counts.advance(list(dict.fromkeys(self._updated or ())), overflow)
        self._is_edited = False
        self._clear_step()

    def _norm_metadata(self, snapshot: Snapshot) -> dict[str, Any]:
        if not self._clippings:
            return {}
        clipping, scale = self._clippings[0]
        if len(self._clippings) > 1 or clipping.sums.keys() != snapshot.sums.keys():
            self._warnings.append(
                "the norm and clipping not checked: they do not cover just this optimizer's gradients"
            )
            return {}
        snapshot.add_sums(clipping, scale / self._loss_scale)
        return {"grad_norm": repr(clipping.norm), "max_norm": repr(clipping.max_norm)}

    def _save(self, snapshot: Snapshot, outcome: Outcome) -> None:
        metadata = self._norm_metadata(snapshot) | snapshot.metadata()
        optional = {
            "skipped": outcome.skipped,
            "edited": self._is_edited,
            "variants": self._variants,
            "run_id": self._run_id,
            "warnings": self._warnings + ([outcome.warning] if outcome.warning else []),
        }
        metadata |= {key: value for key, value in optional.items() if value}
        metadata |= {
            "producer": producer_of(self._adapter.optimizer),
            "rank": self._rank,
            "world_size": self._world,
        }
        if self._loss_scale not in (0, 1):
            metadata |= {"loss_scale": self._loss_scale, "grad_scale": 1 / self._loss_scale}
        path = self.folder / trace_file.file_name(
            self._base + self._attempts, self._rank, self._world
        )
        try:
            trace_file.write(path, snapshot.tensors, metadata)
        except OSError as error:
            # A full disk must not end the training.
            warnings.warn(f"optbench: cannot save {path}: {error}", RuntimeWarning, stacklevel=2)
            return
        self.coverage = snapshot.saved / snapshot.elements if snapshot.elements else 1.0
        if not self.files and self._rank == 0:
            print(
                f"optbench: recording {100 * self.coverage:.3g}% of {snapshot.elements:,} elements "
                f"({path.stat().st_size / 2**20:.1f} MiB a step) in {self.folder}",
                file=sys.stderr,
            )
        self.files.append(path)
        self._last_saved = self._attempts


record = Recorder
