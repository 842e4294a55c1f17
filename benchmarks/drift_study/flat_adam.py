"""The library's AdamW on a PyTorch model whose tensors lie end to end. See flat_adam.cpp."""

import ctypes
import functools
import weakref
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch
from tasks import MAX_NORM, WEIGHT_DECAY
from torch import Tensor


@functools.cache
def _library(build: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(build.resolve() / "benchmarks/drift_study/libflat_adam.so"))
    library.flat_adam_create.argtypes = [c_char_p, c_double, c_uint64, c_size_t, *[c_void_p] * 4]
    library.flat_adam_create.restype = c_void_p
    library.flat_adam_step.argtypes = [c_void_p, c_double]
    library.flat_adam_read.argtypes = [c_void_p, c_bool, c_void_p]
    library.flat_adam_destroy.argtypes = [c_void_p]
    return library


class FlatModel:
    """Makes a model's parameters views of `weights`, and their gradients views of `grads`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tensors: dict[str, Tensor] = dict(model.named_parameters())
        self.lengths = [tensor.numel() for tensor in self.tensors.values()]
        self.weights = torch.cat([tensor.detach().flatten() for tensor in self.tensors.values()])
        self.grads = torch.zeros_like(self.weights)
        parts = self.weights.split(self.lengths), self.grads.split(self.lengths)
        for tensor, weight, grad in zip(self.tensors.values(), *parts, strict=True):
            tensor.data, tensor.grad = weight.view_as(tensor), grad.view_as(tensor)

    def take_clipped_gradient(self, loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, list(self.tensors.values()))
        torch.cat([grad.flatten() for grad in grads], out=self.grads)
        self.grads *= min(1.0, MAX_NORM / (float(self.grads.norm()) + 1e-6))


class FlatAdam:
    """It starts from the model's weights and steps on its gradients, but keeps its own weights.
    `flags` are format flags of `optbench run`."""

    def __init__(self, build: Path, flat: FlatModel, flags: str, beta2: float, seed: int) -> None:
        self.library, self.flat = _library(build), flat
        lengths = torch.tensor(flat.lengths)
        decays = [WEIGHT_DECAY * (tensor.dim() > 1) for tensor in flat.tensors.values()]
        arrays = lengths, torch.tensor(decays, dtype=torch.float64), flat.weights, flat.grads
        self.handle = self.library.flat_adam_create(
            flags.encode(), beta2, seed, len(lengths), *(array.data_ptr() for array in arrays)
        )
        if not self.handle:
            raise SystemExit(f"the library does not take {flags}")
        weakref.finalize(self, self.library.flat_adam_destroy, self.handle)

    def step(self, lr: float) -> None:
        self.library.flat_adam_step(self.handle, lr)

    def update_model(self) -> None:
        self.library.flat_adam_read(self.handle, True, self.flat.weights.data_ptr())

    def weights(self) -> Tensor:
        """The masters, where there are any."""
        values = torch.empty_like(self.flat.weights)
        self.library.flat_adam_read(self.handle, False, values.data_ptr())
        return values
