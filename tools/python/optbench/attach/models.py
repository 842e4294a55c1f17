"""Finds the model whose parameters an optimizer trains, for their names."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from optbench.gradients.masters import candidates
from optbench.live_objects import live_instances
from optbench.naming import named_parameters
from optbench.parallelism import Fsdp2Params
from optbench.placement import local
from optbench.specs import DTYPE_NAMES


class Models:
    """The outermost modules that are alive now."""

    def __init__(self) -> None:
        modules = [m for m in live_instances("torch.nn.Module") if "_modules" in vars(m)]
        inner = {id(child) for module in modules for child in module._modules.values()}
        roots = [module for module in modules if id(module) not in inner]
        shards = Fsdp2Params().shards()
        self.roots = [
            (root, [shards.get(key, param) for key, param in _parameters_of(root).items()])
            for root in roots
        ]
        stages = live_instances("torch.distributed.pipelining.stage._PipelineStageBase")
        self.stages = {id(stage.submod): stage.stage_index for stage in stages}

    def of(self, params: list[Tensor]) -> Any:
        """A module; or, if it takes several or none, a dict of tensors."""
        roots = self._holding(params) or self._holding(self._with_masters(params))
        if len(roots) == 1 and id(roots[0]) not in self.stages:
            return roots[0]
        named: dict[str, Tensor] = {}
        seen: Counter[str] = Counter()
        for root in roots:
            # The stages of a pipeline may well use the same names for different tensors.
            kind = (
                f"stage{self.stages[id(root)]}" if id(root) in self.stages else type(root).__name__
            )
            seen[kind] += 1
            prefix = kind if seen[kind] == 1 else f"{kind}{seen[kind]}"
            named |= {f"{prefix}.{name}": param for name, param in named_parameters(root)}
        return named

    def _holding(self, params: list[Tensor]) -> list[Any]:
        """Few roots that hold the parameters, in the order of those. Every rank, and every launch,
        must choose alike, so the order in which the roots were found plays no part."""
        order = {id(param): number for number, param in enumerate(params)}
        left, chosen = set(order), []
        while left and self.roots:
            root, held = max(
                self.roots,
                key=lambda entry: (
                    len(left.intersection(map(id, entry[1]))),
                    -len(entry[1]),
                    type(entry[0]).__name__,
                ),
            )
            if not (found := left.intersection(map(id, held))):
                break
            left -= found
            chosen.append((min(map(order.__getitem__, found)), root))
        return [root for _, root in sorted(chosen, key=lambda entry: entry[0])]

    def _with_masters(self, masters: list[Tensor]) -> list[Tensor]:
        """The modules' parameters that `masters` stand for, in the masters' order. A constant one
        says nothing, since every model's biases begin alike."""
        params = {
            id(param): param
            for _, held in self.roots
            for param in held
            if param.requires_grad and param.dtype in DTYPE_NAMES and not param.is_meta
            if not is_lazy(param) and (local(param) != local(param).reshape(-1)[:1]).any()
        }
        order = {id(master): number for number, master in enumerate(masters)}
        matches = [match for found in candidates(masters, [*params.values()]) for match in found]
        matches.sort(key=lambda match: (order[id(match.master)], match.start))
        return [match.param for match in matches]


def _parameters_of(root: Any) -> dict[int, Tensor]:
    """Read directly, since a module that is unrelated to the job may override its accessors."""
    modules, seen = [root], {id(root)}
    for module in modules:
        children = [m for m in module._modules.values() if m is not None and id(m) not in seen]
        seen.update(map(id, children))
        modules += children
    return {id(p): p for module in modules for p in module._parameters.values() if p is not None}
