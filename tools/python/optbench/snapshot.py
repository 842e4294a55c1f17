"""One recorded step: what the optimizer was given, and what it made of that."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter, Group
from optbench.placement import local_gradient, placement_of
from optbench.sampling import Sampler, sample, sum_of_squares


@dataclass
class Tracked:
    name: str
    group: Group
    param: Tensor
    step: int  # the t of its next update


@dataclass
class Clipping:
    max_norm: float
    norm: float
    carried_scale: float  # the loss scale in the gradients at that time
    sums: dict[int, float]  # of their squares before it, by id


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


class Snapshot:
    """Copies the gradients at once, since fused steps and foreach Nesterov overwrite them."""

    def __init__(
        self,
        adapter: Adapter,
        tracked: list[Tracked],
        sampler: Sampler,
        replicas: list[int],
        needs_sums: bool,
    ) -> None:
        self.adapter = adapter
        self.tracked = tracked
        self.tensors: dict[str, Tensor] = {}
        self.entries: dict[str, dict[str, Any]] = {}
        self.groups: dict[str, Group] = {}
        self.sums: dict[int, float] = {}  # of each gradient's squares, by id
        self.elements = self.saved = 0
        for item in tracked:
            settings = adapter.settings(item.group, item.param)
            key = f"{id(item.group)} {json.dumps(settings)}"
            self.groups.setdefault(key, settings | {"params": []})["params"].append(item.name)
            self._copy_inputs(item, sampler, replicas, needs_sums)

    def _copy_inputs(
        self, item: Tracked, sampler: Sampler, replicas: list[int], needs_sums: bool
    ) -> None:
        state = self.adapter.state(item.param)
        grad = self.adapter.gradient(item.param)
        grad = None if grad is None else local_gradient(grad, item.param)
        entry = self.entries[item.name] = placement_of(item.param, replicas)
        entry["math"] = self.adapter.math(item.group, item.param)
        ranges = sampler.ranges(item.name, state["param"].numel(), grad)
        if ranges is not None:
            entry.update(ranges=ranges, shard_shape=list(state["param"].shape))
        for slot, values in state.items():
            self.tensors[f"before/{slot}/{item.name}"] = sample(values, ranges)
        self.elements += state["param"].numel()
        self.saved += self.tensors[f"before/param/{item.name}"].numel()
        if grad is not None:
            self.tensors[f"grad/{item.name}"] = sample(grad, ranges)
            if needs_sums:
                self.sums[id(item.param)] = sum_of_squares(grad)

    def copy_results(self) -> None:
        for item in self.tracked:
            entry = self.entries[item.name]
            storage = self.adapter.storage(item.param)
            for slot, values in self.adapter.state(item.param).items():
                self.tensors[f"after/{slot}/{item.name}"] = sample(values, entry.get("ranges"))
                if "ranges" in entry and storage.get(slot, {}).get("block") == "tensor":
                    storage[slot]["amax"] = float(values.abs().nan_to_num(0, 0).max())
            if storage:
                entry["storage"] = storage

    @property
    def coverage(self) -> float:
        return self.saved / self.elements if self.elements else 1.0

    def has_overflow(self) -> bool:
        return not math.isfinite(sum(self.sums.values()))

    def add_sums(self, clipping: Clipping, carried_scale: float) -> None:
        unit = clipping.carried_scale / carried_scale
        for item in self.tracked:
            if (key := id(item.param)) in self.sums:
                self.entries[item.name].update(
                    grad_sumsq=_json_number(clipping.sums.get(key, self.sums[key]) / unit**2),
                    clipped_sumsq=_json_number(self.sums[key]),
                )

    def metadata(self) -> dict[str, Any]:
        usual = Counter(item.step for item in self.tracked).most_common(1)
        step = usual[0][0] if usual else 1
        return {
            "optbench_trace": "1",
            "optimizer": self.adapter.algorithm,
            "step": step,
            "steps": {item.name: item.step for item in self.tracked if item.step != step},
            "groups": list(self.groups.values()),
            "tensors": self.entries,
        }
