"""What goes into a file: one step with its inputs and results, or the state between two steps."""

import functools
import json
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.adapters.unknown import digests_of, nans_in
from optbench.block_sums import BlockStep, BlockSums, line_moments, suspect_in
from optbench.gradients.ledger import Ledger
from optbench.gradients.probes import length_of
from optbench.placement import Place, local, local_gradient
from optbench.sampling import Ranges, Sampler, both_ends, sample
from optbench.shard_sums import ShardSums
from optbench.specs import DTYPES, RULES, Group
from optbench.whole_tensor import count_non_finite, digest, sparse_terms, sum_of_squares


@dataclass
class Tracked:
    name: str
    group: Group
    param: Tensor
    place: Place
    step: int = 1  # the t of its next update
    listings: int = 0  # how many times the optimizer's groups list it


def _is_shard(place: Place) -> bool:
    return length_of(place) != math.prod(place.shape)


class Snapshot:
    """The tensors and the metadata of one file."""

    def __init__(self, adapter: Adapter, tracked: list[Tracked]) -> None:
        self.adapter = adapter
        self.tracked = tracked
        self.tensors: dict[str, Tensor] = {}
        self.entries = {item.name: item.place.entry() for item in tracked}
        self.params = {item.name: item.param for item in tracked}
        for item in tracked:
            if adapter.moves_weights_between_steps():
                self.entries[item.name]["stepped_elsewhere"] = True
            if not (values := local(item.param)).is_contiguous():
                self.entries[item.name]["strides"] = list(values.stride())
        self.rules = {item.name: adapter.settings(item.group, item.param) for item in tracked}

    def metadata(self) -> dict[str, Any]:
        groups: dict[str, Group] = {}
        for item in self.tracked:
            rule = self.rules[item.name]
            key = f"{id(item.group)} {json.dumps(rule)}"
            groups.setdefault(key, rule | {"params": []})["params"].append(item.name)
        usual = Counter(item.step for item in self.tracked).most_common(1)
        step = usual[0][0] if usual else 1
        return {
            "optbench_trace": "1",
            "optimizer": self.adapter.rule.name,
            "step": step,
            "steps": {item.name: item.step for item in self.tracked if item.step != step},
            "groups": list(groups.values()),
            "tensors": self.entries,
        }

    def _choose(self, name: str, ranges: Ranges | None, shard: Tensor) -> None:
        if ranges is not None:
            self.entries[name]["ranges"] = ranges
            self.entries[name].setdefault("shard_shape", list(shard.shape))

    def _copy(self, when: str, name: str, state: dict[str, Tensor]) -> None:
        entry, lines = self.entries[name], line_moments(state)
        if other := self.adapter.other_state(self.params[name]):
            entry.setdefault("state", {}).update({when: digests_of(other), "nans": nans_in(other)})
        for slot, values in state.items():
            ranges = None if slot in lines else entry.get("ranges")
            self.tensors[f"{when}/{slot}/{name}"] = sample(values, ranges)
            if count := count_non_finite(values):
                entry.setdefault("non_finite", {})[f"{when}/{slot}"] = count


class StateSnapshot(Snapshot):
    """A fingerprint of the state: the ends of each tensor, and a digest of all of it."""

    def __init__(self, adapter: Adapter, tracked: list[Tracked]) -> None:
        super().__init__(adapter, tracked)
        for item in tracked:
            state = adapter.state(item.param)
            self._choose(item.name, both_ends(state["param"].numel()), state["param"])
            self._copy("before", item.name, state)
            self.entries[item.name]["digests"] = {
                slot: digest(values) for slot, values in state.items()
            }


class StepSnapshot(Snapshot):
    """Copies the gradients at once, since fused steps and foreach Nesterov overwrite them."""

    def __init__(
        self,
        adapter: Adapter,
        tracked: list[Tracked],
        sampler: Sampler,
        grad_scale: float,
        ledger: Ledger | None,
    ) -> None:
        super().__init__(adapter, tracked)
        self.sampler, self.grad_scale, self.ledger = sampler, grad_scale, ledger
        self.sums: dict[int, float] = {}  # each gradient's sum of squares, by parameter id
        self.norm_errors: dict[int, float] = {}  # what the trainer's way of summing adds to each
        self.blocks: dict[str, BlockSums] = {}
        self.shard_sums: dict[str, ShardSums] = {}
        self.elements = self.saved = 0
        self.waiting = {id(item.param): item for item in tracked}
        sampler.allot({item.name: length_of(item.place) for item in tracked})
        self.whole = sampler.whole_matrices.choose(self._declare_matrices())

    def _declare_matrices(self) -> dict[str, tuple[tuple[int, ...], Hashable]]:
        """Gives the shape and kind of each trained tensor whose rule transforms matrices."""
        kinds: dict[str, tuple[tuple[int, ...], Hashable]] = {}
        for item in self.tracked:
            if self.adapter.rule_for(item.param).spec.get("reach") != "matrix":
                continue
            if matrices := self.adapter.matrices(item.param):
                self.entries[item.name]["matrices"] = matrices
            # A schedule may change these three, and the tensor stays of its kind.
            fixed = self.rules[item.name] | dict.fromkeys(("lr", "weight_decay", "momentum"))
            if item.name not in self.sampler.idle:
                kinds[item.name] = item.place.shape, json.dumps([matrices, fixed])
        return kinds

    def copy_inputs(self, ready: list[Tensor] | None) -> None:
        """Of those tensors, or with None of all that have not been copied yet."""
        for key in list(self.waiting) if ready is None else map(id, ready):
            if key in self.waiting:
                self._copy_inputs(self.waiting.pop(key))

    def _copy_inputs(self, item: Tracked) -> None:
        state, entry = self.adapter.state(item.param), self.entries[item.name]
        given = self.adapter.gradient(item.param)
        grad = None if given is None else local_gradient(given, item.param)
        if self.ledger is not None:
            self.ledger.see_given(item.param, item.place, grad, state["param"])
        entry["math"] = self.adapter.math(item.group, item.param)
        if item.listings > 1:
            entry["listings"] = item.listings
        ranges = self.sampler.ranges(item.name, state["param"].numel(), grad)
        if grad is None:
            self.sampler.idle.add(item.name)
        else:
            self.sampler.idle.discard(item.name)
            ranges = None if item.name in self.whole else ranges
        self._choose(item.name, ranges, state["param"])
        self._copy("before", item.name, state)
        self.elements += state["param"].numel()
        self.saved += self.tensors[f"before/param/{item.name}"].numel()
        if ranges is not None or _is_shard(item.place):
            self._begin_sums(item, state, grad)
        if grad is None:
            entry["trainable"] = item.param.requires_grad
            return
        self.tensors[f"grad/{item.name}"] = sample(grad, ranges)
        entry["clipped_sumsq"] = self.sums[id(item.param)] = sum_of_squares(grad)
        error = self.adapter.error_of_norm(item.param, grad, entry["clipped_sumsq"])
        self.norm_errors[id(item.param)] = error
        arrays = (given, *self.adapter.own_state(item.param).values())
        if sparse := [array for array in arrays if getattr(array, "is_sparse", False)]:
            entry["sparse"] = sparse_terms(sparse)

    def _begin_sums(self, item: Tracked, state: dict[str, Tensor], grad: Tensor | None) -> None:
        """Of the elements that the file does not hold."""
        settings, entry = self.rules[item.name], self.entries[item.name]
        rule, limit = RULES[settings["optimizer"]], settings.get("max_grad_norm")
        clip = 1 / max(self._own_norm / limit, 1) if limit else 1.0
        math_dtype = DTYPES[entry["math"]]
        step = BlockStep(settings, item.step, self.grad_scale, math_dtype, item.place.shape, clip)
        if "ranges" in entry:
            self.blocks[item.name] = rule.code.Blocks(state, grad, step)
        if rule.spec.get("reach") == "tensor" and grad is not None and grad.numel():
            self.shard_sums[item.name] = rule.code.ShardSums(state, grad, step)

    @functools.cached_property
    def _own_norm(self) -> float:
        """The norm that an optimizer such as LAMB clips by. A rank with shards cannot know it, and
        takes it to be 0. `check` uses that rank's sums only if nothing was in fact clipped."""
        if any(_is_shard(item.place) for item in self.tracked):
            return 0
        grads = (self.adapter.gradient(item.param) for item in self.tracked)
        squares = sum(sum_of_squares(local(grad)) for grad in grads if grad is not None)
        return math.sqrt(squares) * self.grad_scale

    def _finish_sums(self, name: str, state: dict[str, Tensor], variants: list[str]) -> None:
        if (sums := self.shard_sums.pop(name, None)) is None:
            return
        self.tensors |= {f"{key}/{name}": values for key, values in sums.arrays.items()}
        # The directions are those of the usual formula.
        if set(variants) <= {"ties-away"} and (values := sums.finish(state)) is not None:
            self.entries[name]["sums"] = values

    def copy_results(self, is_skipped: bool, variants: list[str]) -> None:
        self.copy_inputs(None)
        for item in self.tracked:
            state, entry = self.adapter.state(item.param), self.entries[item.name]
            self._copy("after", item.name, state)
            if "master" not in state:
                self.tensors.pop(f"before/master/{item.name}", None)
            storage = self.adapter.storage(item.param)
            for slot, values in state.items():
                if "ranges" in entry and storage.get(slot, {}).get("block") == "tensor":
                    storage[slot]["amax"] = float(values.abs().nan_to_num(0, 0, 0).max())
            if storage:
                entry["storage"] = storage
            self._finish_sums(item.name, state, variants)
            if blocks := self.blocks.pop(item.name, None):
                is_updated = id(item.param) in self.sums and not is_skipped
                entry["blocks"] = blocks.worst(state, is_updated, variants)
                entry["totals"] = blocks.totals
                if (suspect := suspect_in(entry["blocks"])) is not None:
                    self.sampler.suspects[item.name] = suspect

    @property
    def coverage(self) -> float:
        return self.saved / self.elements if self.elements else 1.0

    def add_unclipped_sums(self, sums: dict[int, float]) -> None:
        for item in self.tracked:
            if id(item.param) in sums:
                self.entries[item.name]["grad_sumsq"] = sums[id(item.param)]
