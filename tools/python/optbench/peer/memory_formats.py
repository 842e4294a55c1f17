"""Tensors with the strides and the alignment that a case asks for."""

from typing import Any

import torch
from torch import Tensor

# As autograd lays them out; but a mixed case has them differ from their weights.
GRADIENT_FORMATS = {"strided": "contiguous", "mixed": "transposed"}


def laid_out(shape: list[int], dtype: Any, device: str, memory_format: str, offset: int) -> Tensor:
    """Of zeros."""
    fastest_first = list(reversed(range(len(shape))))
    if memory_format == "transposed":
        fastest_first.reverse()
    elif memory_format == "channels_last" and len(shape) == 4:
        fastest_first = [1, 3, 2, 0]
    strides = [0] * len(shape)
    span = 2 if memory_format == "strided" else 1
    for axis in fastest_first:
        strides[axis] = span
        span *= max(shape[axis], 1)
    memory = torch.zeros(2 * offset + span, dtype=dtype, device=device)
    return memory.as_strided(shape, strides, offset)


def require_margins(name: str, view: Tensor) -> None:
    """A view at an offset has as many zeros after it as before it."""
    if margin := view.storage_offset():
        memory = view.detach().new_empty(0).set_(view.untyped_storage())
        if memory[:margin].any() or memory[-margin:].any():
            raise RuntimeError(f"the optimizer wrote outside {name}")
