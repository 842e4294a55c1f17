"""The recorder, as a user calls it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from optbench.adapters.lookup import adapter_for
from optbench.naming import named_parameters
from optbench.observer import Observer
from optbench.placement import local, rank_and_world, replica_ranks
from optbench.sampling import Sampler
from optbench.specs import DTYPE_NAMES, VARIANTS
from optbench.step_choice import StepChoice, Steps


class Recorder:
    """Saves an optimizer's steps in `folder`, from now on. It changes no bit of the training.

    model:        what names the parameters: a module, a list of them, or a dict of tensors.
    steps:        which to save, counting attempts from 1: numbers, a range, text such as "1-3,300",
                  a count, or a function of the number. By default they go on for the whole job,
                  a tenth apart, with a smaller sample after the third.
    scaler:       the GradScaler. Without it, the first that steps the optimizer is followed.
    max_elements: a rank's part of a tensor is sampled if it is larger. None keeps all.
    start:        the updates that a resumed job has behind it, for a folder that does not hold its
                  earlier steps. Without it, the optimizer's own count is trusted.
    variants:     deliberate departures from the formula, as for `optbench check --variant`.
    replicated:   whether all ranks hold the same plain tensors under one name.
    """

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        folder: str | os.PathLike[str],
        steps: Steps | None = None,
        *,
        scaler: Any = None,
        max_elements: int | None = 65536,
        start: int | None = None,
        variants: Iterable[str] = (),
        replicated: bool = True,
    ) -> None:
        adapter = adapter_for(optimizer)
        declared = [variants] if isinstance(variants, str) else list(variants)
        if unknown := set(declared) - set(VARIANTS):
            raise ValueError(f"unknown variant {unknown.pop()!r}; the choices are {VARIANTS}")
        if start is not None and start < 0:
            raise ValueError(f"start must not be negative, and is {start}")
        names = {id(param): name for name, param in named_parameters(model)}
        for group, param in adapter.parameters():
            if (dtype := local(param).dtype) not in DTYPE_NAMES:
                name = names.get(id(param), "a parameter")
                raise TypeError(f"{name} is {dtype}; optbench judges fp32, bf16 and fp16")
            adapter.settings(group, param)
        self._observer = Observer(
            adapter,
            model,
            Path(folder).absolute(),
            StepChoice(steps, is_alone=rank_and_world()[1] == 1),
            Sampler(max_elements),
            scaler=scaler,
            start=start,
            variants=declared,
            replicas=replica_ranks(model, replicated and not adapter.is_private()),
        )

    @property
    def folder(self) -> Path:
        return self._observer.folder.path

    @property
    def files(self) -> list[Path]:
        """The step files that this rank has written."""
        return self._observer.folder.files

    @property
    def coverage(self) -> float | None:
        """The share of this rank's elements in the last file."""
        return self._observer.coverage

    def clip_grad_norm_(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        """torch.nn.utils.clip_grad_norm_, recorded."""
        return self.clipping(torch.nn.utils.clip_grad_norm_)(parameters, max_norm, *args, **kwargs)

    def clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function of (parameters, max_norm) that clips in place and gives the norm."""
        return self._observer.clips.wrapped(clip)

    def edited(self, start: int | None = None) -> None:
        """Says that weights or state were changed on purpose, as by a clamp. After a rollback,
        `start` is the number of updates that the job now has behind it."""
        self._observer.attempt.is_edited = True
        if start is not None:
            self._observer.start = start
            self._observer.counts.forget()

    def close(self) -> None:
        self._observer.close()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


record = Recorder
