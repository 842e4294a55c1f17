"""Which part of a logical tensor a rank holds, and who else holds it."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Place:
    """A shard is a box within the logical tensor. A rank holds all of its shard; or, under ZeRO,
    one span of the flattened shard."""

    shape: tuple[int, ...]  # of the logical tensor
    offset: tuple[int, ...] | None = None  # where the shard starts; None for the whole tensor
    shard: tuple[int, ...] | None = None  # the shard's shape; None for the whole tensor
    span: tuple[int, int] | None = None  # [begin, end)
    replicas: tuple[int, ...] | None = None  # the ranks that hold the same, if that is known

    def entry(self) -> dict[str, Any]:
        """As a trace's `tensors` metadata has it."""
        entry = {"shape": self.shape, "offset": self.offset, "replicas": self.replicas}
        if self.span is not None:
            entry |= {"span": self.span, "shard_shape": self.shard or self.shape}
        return {key: value for key, value in entry.items() if value is not None}


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which any wait for the GPU would break."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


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


def place_of(tensor: Tensor, replicas: tuple[int, ...] | None = None) -> Place:
    """A DTensor says where it lies. Any other tensor is whole, and has the given replicas."""
    if not is_dtensor(tensor):
        return Place((*tensor.shape, *[2] * tensor.is_complex()), replicas=replicas)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh = tensor.device_mesh
    shard, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    alike = tuple(
        slice(None) if placement.is_replicate() else coordinate
        for placement, coordinate in zip(tensor.placements, mesh.get_coordinate(), strict=True)
    )
    ranks = tuple(sorted(mesh.mesh[alike].flatten().tolist()))
    return Place(tuple(tensor.shape), tuple(offset), tuple(shard), replicas=ranks)
