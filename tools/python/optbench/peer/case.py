"""What the harness asks for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from optbench.specs import RULES, Group, Rule

Groups = list[Group]

# What each of PyTorch's subjects passes to its optimizer.
TORCH_MODES: dict[str, Group] = {
    "torch": {"foreach": False},
    "torch-foreach": {"foreach": True},
    "torch-fused": {"fused": True},
    "torch-mixed": {"fused": True},
}


def _transforms(group: Group) -> bool:
    return RULES[group["optimizer"]].spec.get("reach") == "matrix"


class UnsupportedError(Exception):
    """The case is skipped, with this reason."""


class MissingPackageError(Exception):
    """The case is an error, with this reason and no traceback."""


@dataclass(frozen=True)
class TensorCase:
    name: str
    shape: list[int]
    group: int | None  # None: frozen
    grad: str
    slots: dict[str, dict[str, Any]]

    def dtype_of(self, slot: str) -> str | None:
        return str(self.slots[slot]["dtype"]) if slot in self.slots else None


@dataclass(frozen=True)
class Case:
    subject: str
    tensors: list[TensorCase]
    arrays: list[str]  # of each tensor, in the order of the shared memory
    groups: Groups
    backend: str
    threads: int
    seed: int
    view_offset: int
    memory_format: str
    is_for_speed: bool
    is_timed: bool
    head_start_seconds: float
    max_norm: float
    scales_loss: bool

    @property
    def settings(self) -> dict[str, Any]:
        """Of the rule that is under test. Its groups differ only in lr and decay."""
        return next((group for group in self.groups if _transforms(group)), self.groups[0])

    @property
    def rule(self) -> Rule:
        return RULES[self.settings["optimizer"]]

    @property
    def companions(self) -> list["Case"]:
        """A rule such as Muon leaves some tensors to another, which is then PyTorch's."""
        others = {group["optimizer"]: group for group in self.groups}
        del others[self.rule.name]
        if others and not _transforms(self.settings):
            raise UnsupportedError("it has no chains of optimizers")
        return [replace(self, subject="torch", groups=[group]) for group in others.values()]

    def arguments(self, takes: set[str] | None = None) -> Group:
        """For a constructor: the numbers, and the options that are not as usual.

        The case is skipped if one of those options is not among `takes`, unless that is None.
        """
        settings = self.settings
        options = {
            key: settings[key] for key, usual in self.rule.options.items() if settings[key] != usual
        }
        for key, value in options.items():
            if takes is not None and key not in takes:
                raise UnsupportedError(f"it has no {key}={value}")
        numbers = {key: settings[key] for key in self.rule.numbers}
        return {k: tuple(v) if isinstance(v, list) else v for k, v in numbers.items()} | options

    @property
    def first_trained(self) -> TensorCase:
        return next(tensor for tensor in self.tensors if tensor.group is not None)

    @property
    def device(self) -> str:
        if self.backend == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("--backend cuda: this PyTorch cannot use a GPU")
        takes_gpu = self.subject != "deepspeed-cpu" and torch.cuda.is_available()
        return "cuda" if self.backend == "cuda" or (self.backend == "auto" and takes_gpu) else "cpu"


def torch_subjects(name: str) -> dict[str, Callable[[Case, Groups], Any]]:
    """The factories for a class of torch.optim whose arguments are its rule's fields."""

    def make(case: Case, groups: Groups) -> Any:
        kind, mode = getattr(torch.optim, name), TORCH_MODES[case.subject]
        takes = set(inspect.signature(kind).parameters)
        if not mode.keys() <= takes:
            raise UnsupportedError(f"it has no fused {name}")
        return kind(groups, **case.arguments(takes), **mode)

    return dict.fromkeys(TORCH_MODES, make)
