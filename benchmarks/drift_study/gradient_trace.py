"""Writes every step's gradients as a trace for `optbench run --grads`.

The recorder saves seven arrays for each tensor and step, which over 5,000 steps is tens of
gigabytes. A replay reads only the gradients and the first step's weights. So the other arrays that
the format requires are left as holes in the files: they read as zeros and take no space on disk.
Such a trace is for replays alone, and fails `optbench check`.
"""

import json
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BLOCK = 256
ARRAYS = ("grad", "before/param", "after/param", "after/exp_avg", "after/exp_avg_sq")
SETTINGS = ("lr", "weight_decay", "betas", "eps")


class GradientTrace:
    """With a `stride` over 1, a tensor of more than that many blocks keeps one block in `stride`,
    and the block of its largest first gradient."""

    def __init__(self, folder: Path, weights: dict[str, Tensor], stride: int = 1) -> None:
        folder.mkdir(parents=True)
        self.folder, self.weights, self.stride = folder, weights, stride
        self.steps = 0
        self.places: dict[
            str, Tensor
        ] = {}  # of the kept elements, for the tensors that are sampled
        self.samples: dict[str, Any] = {}

    def _choose_samples(self) -> None:
        for name, weight in self.weights.items():
            count = weight.numel() // BLOCK
            if self.stride == 1 or count <= self.stride:
                continue
            peak = min(int(weight.grad.abs().argmax()) // BLOCK, count - 1)
            starts = [block * BLOCK for block in sorted({*range(0, count, self.stride), peak})]
            self.places[name] = (torch.tensor(starts)[:, None] + torch.arange(BLOCK)).flatten()
            ranges = [[start, start + BLOCK] for start in starts]
            self.samples[name] = {"shape": weight.shape, "ranges": ranges}

    def _kept(self, name: str, values: Tensor) -> Tensor:
        return values.take(self.places[name]) if name in self.places else values

    def write(self, groups: list[dict[str, Any]]) -> None:
        """Call it between the clipping and the update. Each group has its `param_names`."""
        self.steps += 1
        if self.steps == 1:
            self._choose_samples()
        described = [
            {"params": group["param_names"], "decoupled_weight_decay": True}
            | {key: group[key] for key in SETTINGS}
            for group in groups
        ]
        metadata = {"optbench_trace": "1", "optimizer": "adam", "step": str(self.steps)}
        metadata |= {"groups": json.dumps(described), "tensors": json.dumps(self.samples)}
        header: dict[str, Any] = {"__metadata__": metadata}
        grads = {name: self._kept(name, weight.grad) for name, weight in self.weights.items()}
        end = 0
        for array in ARRAYS:
            for name, grad in grads.items():
                offsets = [end, end := end + grad.nbytes]
                entry = {"dtype": "F32", "shape": grad.shape, "data_offsets": offsets}
                header[f"{array}/{name}"] = entry
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        written = list(grads.values())
        if self.steps == 1:
            written += [self._kept(name, weight.detach()) for name, weight in self.weights.items()]
        with (self.folder / f"step-{self.steps:06}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for values in written:
                file.write(values.contiguous().numpy().data)
            file.truncate(8 + len(text) + end)
