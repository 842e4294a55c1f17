"""The recorder, as a user calls it."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from optbench.adapters.lookup import adapter_for, trainer_around
from optbench.attach.finder import Finder
from optbench.attach.models import Models
from optbench.guard import SharedFolderError
from optbench.live_objects import live_instances
from optbench.observer import Observer, Options
from optbench.step_choice import Steps
from optbench.trainee import Trainee
from optbench.whole_matrices import DEFAULT_BUDGET


def _model_getter(trainer: Any, model: Any) -> Callable[[], Any] | None:
    """For a Trainer, or for the None that its optimizer is until it trains: gives the model."""
    if trainer is None and not isinstance(model, torch.nn.Module):
        raise TypeError("record needs an optimizer or a Trainer; or else the model, as a module")
    if trainer is not None and all(kind.__name__ != "Trainer" for kind in type(trainer).__mro__):
        return None
    if model is not None:
        return lambda: model
    return lambda: getattr(trainer, "lightning_module", getattr(trainer, "model", None))


class Recorder:
    """Saves an optimizer's steps in `folder`, from now on. It changes no bit of the training.

    optimizer:    an optimizer, a wrapper or engine around one, or a Hugging Face or Lightning
                  Trainer, whose optimizers are recorded once it has made them.
    model:        what names the parameters: a module, a list of them, or a dict of tensors. It is
                  looked for if it is left out, as in record(optimizer, "trace/").
    steps:        which to save, counting attempts from 1: numbers, a range, text such as "1-3,300",
                  a count, or a function of the number. By default they go on for the whole job,
                  a tenth apart, with a smaller sample after the third.
    scaler:       the GradScaler. Without it, the first that steps the optimizer is followed.
    max_elements: a rank's part of a tensor is sampled if it is larger. None keeps all.
    matrix_elements: the most elements of Muon's tensors that a step saves whole.
    start:        the updates that a resumed job has behind it, for a folder that does not hold its
                  earlier steps. Without it, the optimizer's own count is trusted.
    variants:     deliberate departures from the formula, as for `optbench check --variant`.
    replicated:   whether all ranks hold the same plain tensors under one name.
    """

    def __init__(
        self,
        optimizer: Any,
        model: Any = None,
        folder: str | os.PathLike[str] | None = None,
        steps: Steps | None = None,
        *,
        scaler: Any = None,
        max_elements: int | None = 65536,
        matrix_elements: int = DEFAULT_BUDGET,
        start: int | None = None,
        variants: Iterable[str] = (),
        replicated: bool = True,
    ) -> None:
        if folder is None and isinstance(model, str | os.PathLike):
            model, folder = None, model
        if folder is None:
            raise TypeError("record needs a folder")
        declared = [variants] if isinstance(variants, str) else list(variants)
        options = Options(
            steps,
            scaler,
            max_elements,
            start,
            declared,
            replicated,
            matrix_elements=matrix_elements,
        )
        self.folder = Path(folder).absolute()
        self._finder: Finder | None = None
        self._own: list[Observer] = []
        if getter := _model_getter(optimizer, model):
            self._finder = Finder(self.folder, options, getter)
            for existing in live_instances("torch.optim.Optimizer"):
                if "param_groups" in vars(existing):
                    self._finder.see_optimizer(existing)
        else:
            outer = trainer_around(optimizer)
            adapter = adapter_for(optimizer if outer is None else outer)
            model = adapter.model() if model is None else model
            if model is None:
                model = Models().of([param for _, param in adapter.parameters()])
            only_folder = functools.partial(_once, self.folder, [self.folder])
            self._own = [Observer(Trainee(adapter, model, replicated), options, only_folder)]
        self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def _observers(self) -> list[Observer]:
        return self._finder.live_observers() if self._finder else self._own

    @property
    def files(self) -> list[Path]:
        """The step files that this rank has written."""
        folders = [observer.folder for observer in self._observers if observer.folder]
        return [path for folder in folders for path in folder.files]

    @property
    def coverage(self) -> float | None:
        """The share of this rank's elements in the last file."""
        return self._observers[-1].coverage if self._observers else None

    def clip_grad_norm_(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        """torch.nn.utils.clip_grad_norm_, recorded."""
        return self.clipping(torch.nn.utils.clip_grad_norm_)(parameters, max_norm, *args, **kwargs)

    def clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function of (parameters, max_norm) that clips in place and gives the norm."""

        def recorded(*args: Any, **kwargs: Any) -> Any:
            observers = self._observers
            return (observers[-1].clips.wrapped(clip) if observers else clip)(*args, **kwargs)

        return recorded

    def edited(self, start: int | None = None) -> None:
        """Says that weights or state were changed on purpose, as by a clamp. After a rollback,
        `start` is the number of updates that the job now has behind it."""
        for observer in self._observers:
            observer.attempt.is_edited = True
            if start is not None:
                observer.start = start
                observer.counts.forget()

    def close(self) -> None:
        for closing in [self._finder] if self._finder else self._own:
            closing.close()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def _once(folder: Path, unused: list[Path], _names: list[str]) -> Path:
    """An observer asks again if it steps after another has taken its folder over."""
    if not unused:
        raise SharedFolderError(f"two optimizers record into {folder}; give each its own folder")
    return unused.pop()


record = Recorder
