"""What PyTorch's wrappers for data parallelism do with a parameter and its gradient."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.gradients.source import Source
from optbench.live_objects import live_instances
from optbench.placement import Place, is_dtensor, place_of, rank_and_world, ranks_of

# The dtype in which each of DDP's communication hooks sums. Any other hook may lose what it likes.
_HOOK_DTYPES = {
    "allreduce_hook": None,
    "bf16_compress_hook": torch.bfloat16,
    "fp16_compress_hook": torch.float16,
}
_DISTRIBUTED = "torch.distributed"


class Fsdp2Params:
    """From a forward pass to its backward pass, FSDP2 may leave a module holding the gathered copy
    of a parameter, in place of the shard that the optimizer has."""

    def __init__(self) -> None:
        self.every = live_instances(f"{_DISTRIBUTED}.fsdp._fully_shard._fsdp_param.FSDPParam")

    def shards(self) -> dict[int, Tensor]:
        """By the id of a gathered copy."""
        gathered = (param for param in self.every if hasattr(param, "_unsharded_param"))
        return {id(param._unsharded_param): param.sharded_param for param in gathered}


class Parallelism:
    """`replicated` says whether all ranks hold the plain tensors that no wrapper accounts for.
    With None, `check` tells that from their values. Wrappers are looked for at the first use."""

    def __init__(self, adapter: Adapter, replicated: bool | None) -> None:
        self.adapter, self.replicated = adapter, replicated

    @functools.cached_property
    def _ddp(self) -> dict[int, Any]:
        wrappers = live_instances("torch.nn.parallel.DistributedDataParallel")
        return {id(p): ddp for ddp in wrappers for p in getattr(ddp, "_module_parameters", ())}

    @functools.cached_property
    def fsdp2_params(self) -> Fsdp2Params:
        return Fsdp2Params()

    @functools.cached_property
    def _fsdp2(self) -> dict[int, Any]:
        return {id(param.sharded_param): param for param in self.fsdp2_params.every}

    @functools.cached_property
    def _fsdp1(self) -> set[int]:
        wrappers = live_instances(f"{_DISTRIBUTED}.fsdp.FullyShardedDataParallel")
        return {id(param) for wrapper in wrappers for param in wrapper.parameters()}

    @functools.cached_property
    def _is_zero_redundant(self) -> bool:
        wrappers = live_instances(f"{_DISTRIBUTED}.optim.ZeroRedundancyOptimizer")
        return any(getattr(w, "optim", None) is self.adapter.optimizer for w in wrappers)

    @functools.cached_property
    def deals_out_tensors(self) -> bool:
        """Whether some tensors are updated by one rank each, which sends them to the others."""
        return self._is_zero_redundant or any(map(self.adapter.is_dealt, self.adapter.trained()))

    def shows_whole_gradient(self, params: list[Tensor]) -> bool:
        """Of tensors that the ranks split by hand, PyTorch's clipping sees only one part."""
        is_split = self.replicated is False or any(id(param) in self._fsdp1 for param in params)
        return not is_split or rank_and_world()[1] == 1 or all(map(is_dtensor, params))

    def _holders(self, param: Tensor) -> tuple[int, ...] | None:
        rank, world = rank_and_world()
        if world == 1 or self.replicated is False or id(param) in self._fsdp1:
            return (rank,)
        if id(param) in self._ddp:
            return ranks_of(self._ddp[id(param)].process_group)
        return tuple(range(world)) if self.replicated else None

    def place(self, param: Tensor) -> Place:
        is_own = self._is_zero_redundant or self.adapter.is_dealt(param)
        return place_of(param, (rank_and_world()[0],) if is_own else self._holders(param))

    def source(self, name: str, param: Tensor, holder: Tensor | None) -> Source:
        source = Source(name, param, holder, ranks=self._holders(param))
        if is_dtensor(param):
            source.ranks = tuple(sorted(param.device_mesh.mesh.flatten().tolist()))
            if sharded := self._fsdp2.get(id(param)):
                # The backward pass reaches the gathered copy, which the first forward pass makes.
                whole = getattr(sharded, "_unsharded_param", param)
                return dataclasses.replace(source, param=whole, dtype=sharded.reduce_dtype)
        if id(param) in self._fsdp1:
            source.unseen = "FSDP1 hands them to flat parameters"
        for hook, _ in getattr(self._ddp.get(id(param)), "_comm_hooks", ()):
            hook_name = getattr(hook, "__name__", "")
            source.dtype = _HOOK_DTYPES.get(hook_name)
            if hook_name not in _HOOK_DTYPES:
                source.unseen = f"DDP's communication hook {hook_name} may change them"
        return source
