"""What a checkpoint holds, by logical tensor. lib/step/checkpoint/checkpoint.h has the meanings."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optbench.checkpoints.arrays import Array, Shape
from optbench.checkpoints.files import File
from optbench.specs import DTYPE_NAMES


@dataclass
class SavedTensor:
    name: str
    is_exact: bool
    shape: Shape
    arrays: dict[str, Array]
    group: int | None = None
    count: int | None = None


def _strict(value: Any) -> Any:
    """JSON has no number that is not finite."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def is_count(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63 and value == int(value)


@dataclass
class Index:
    place: Path
    kind: str = ""
    ranks: int = 1
    is_state_sharded: bool = False
    optimizers: int = 0
    # Whether its writer may have stepped the optimizer once with zero gradients, to make its state.
    may_have_dummy_step: bool = False
    files: dict[Path, File] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    tensors: list[SavedTensor] = field(default_factory=list)
    aliases: list[tuple[str, int]] = field(default_factory=list)  # a name, and its tensor's number
    model_order: list[str] = field(default_factory=list)
    counts: list[dict[str, Any]] = field(default_factory=list)
    planned_steps: Any = None
    max_norm: Any = None
    missing: list[str] = field(default_factory=list)
    unread: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def open(self, path: Path) -> File:
        if path not in self.files:
            self.files[path] = File(path)
        return self.files[path]

    def add_count(self, source: str, value: Any, relation: str) -> None:
        """Call it once the tensors are there."""
        if is_count(value) and self.optimizers:
            largest = max((tensor.count or 0 for tensor in self.tensors), default=0)
            if self.may_have_dummy_step and largest == value + 1:
                source, value = f"{source}, with the step that made the state,", largest
            self.counts.append({"source": source, "value": int(value), "relation": relation})

    def arrays(self) -> list[Array]:
        """In the order of their ids."""
        return [array for tensor in self.tensors for array in tensor.arrays.values()]

    def to_json(self) -> dict[str, Any]:
        ids = iter(range(len(self.arrays())))

        def described(key: str, array: Array) -> dict[str, Any]:
            dtype = DTYPE_NAMES.get(array.dtype, "fp32")
            entry = {"key": key, "id": next(ids), "shape": array.shape, "dtype": dtype}
            return entry | ({"storage": array.storage} if array.storage else {})

        answer = {
            "kind": self.kind,
            "place": str(self.place),
            "files": [str(path) for path in self.files],
            "ranks": self.ranks,
            "is_state_sharded": self.is_state_sharded,
            "groups": _strict(self.groups),
            "tensors": [
                {
                    "name": tensor.name,
                    "exact": tensor.is_exact,
                    "shape": tensor.shape,
                    "group": tensor.group,
                    "count": tensor.count,
                    "arrays": [described(*entry) for entry in tensor.arrays.items()],
                }
                for tensor in self.tensors
            ],
            "aliases": self.aliases,
            # A safetensors file sorts its names.
            "model_order": []
            if any(p.suffix == ".safetensors" for p in self.files)
            else self.model_order,
            "counts": self.counts,
            "missing": list(dict.fromkeys(self.missing)),
            "unread": list(dict.fromkeys(self.unread)),
            "notes": list(dict.fromkeys(self.notes)),
        }
        if is_count(self.planned_steps) and self.planned_steps > 0:
            answer["planned_steps"] = int(self.planned_steps)
        if type(self.max_norm) in (int, float) and 0 < self.max_norm < math.inf:
            answer["max_norm"] = self.max_norm
        return answer
