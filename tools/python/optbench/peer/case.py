"""What the harness asks for."""

from dataclasses import dataclass
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# A group's settings, under PyTorch's names: its numbers, and its flags with their usual values.
NUMBERS = ("lr", "betas", "eps", "weight_decay", "momentum")
USUAL_FLAGS = {
    "amsgrad": False,
    "maximize": False,
    "nesterov": False,
    "dampening": 0,
    "bias_correction": True,
    "decoupled_weight_decay": True,
}


class UnsupportedError(Exception):
    """The case is skipped, with this reason."""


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
    groups: list[dict[str, Any]]
    backend: str
    threads: int
    seed: int
    view_offset: int
    memory_format: str
    is_for_speed: bool
    is_timed: bool
    max_norm: float
    scales_loss: bool

    @property
    def settings(self) -> dict[str, Any]:
        """The groups differ only in lr and decay."""
        return self.groups[0]

    @property
    def first_trained(self) -> TensorCase:
        return next(tensor for tensor in self.tensors if tensor.group is not None)

    @property
    def device(self) -> str:
        if self.backend == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("--backend cuda: this PyTorch cannot use a GPU")
        takes_gpu = self.subject != "deepspeed-cpu" and torch.cuda.is_available()
        return "cuda" if self.backend == "cuda" or (self.backend == "auto" and takes_gpu) else "cpu"
