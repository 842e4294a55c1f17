"""Which part of a logical tensor a rank holds, and who else holds it."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's values, dense and real. Adam and SGD treat a complex value as two."""
    values = tensor.detach()
    if is_dtensor(values):
        values = values.to_local()
    if values.is_sparse:
        # In double, so that the sum of an element's listings does not depend on their order.
        wide = torch.cdouble if values.is_complex() else torch.double
        values = values.to(wide).coalesce().to(values.dtype).to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def local_gradient(grad: Tensor, param: Tensor) -> Tensor:
    """This rank's values of a gradient. Collective if the gradient is still a partial sum."""
    if is_dtensor(grad) and is_dtensor(param) and grad.placements != param.placements:
        grad = grad.detach().redistribute(placements=param.placements)
    return local(grad)


def replica_ranks(model: Any, replicated: bool) -> list[int]:
    """The ranks that hold a copy of each parameter that is not a DTensor."""
    rank, world = rank_and_world()
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if world == 1 or not replicated or "FullyShardedDataParallel" in kinds:
        return [rank]
    if "DistributedDataParallel" in kinds:
        return sorted(dist.get_process_group_ranks(model.process_group))
    return list(range(world))


def placement_of(param: Tensor, replicas: list[int]) -> dict[str, Any]:
    """A parameter's entry in a trace's `tensors` metadata: its shape, offset and replicas."""
    values = local(param)
    entry: dict[str, Any] = {"shape": list(values.shape), "replicas": replicas}
    if not values.is_contiguous():
        entry["strides"] = list(values.stride())
    if not is_dtensor(param):
        return entry
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh = param.device_mesh
    _, offset = compute_local_shape_and_global_offset(param.shape, mesh, param.placements)
    alike = tuple(
        slice(None) if placement.is_replicate() else coordinate
        for placement, coordinate in zip(param.placements, mesh.get_coordinate(), strict=True)
    )
    return entry | {
        "shape": list(param.shape),
        "offset": list(offset),
        "replicas": sorted(mesh.mesh[alike].flatten().tolist()),
    }
