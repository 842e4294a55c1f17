"""Where each of a model's tensors lies in the flat partitions that DeepSpeed's wrappers update.

At stage 0, every rank holds every tensor; with 16-bit weights, FP16_Optimizer or
FP16_UnfusedOptimizer keeps its master. At stages 1 and 2, DeepSpeedZeroOptimizer gives a rank an
equal part of each flattened group, and so a span of some tensors. BF16_Optimizer does the same, for
stage 1 with bf16 weights and an fp32 grad_accum_dtype. At stage 3, a rank has a span of every
tensor. Padding is left out, and so is a tensor that was frozen at `initialize`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from optbench.placement import Place, rank_and_world


@dataclass
class Piece:
    """This rank's part of one tensor of the model, without padding. It may be empty."""

    param: Tensor
    master: Tensor  # what the inner optimizer updates; it may hold other pieces too
    group: int  # the number of the master's group in the inner optimizer
    start: int  # where the piece begins in the master
    place: Place

    @property
    def length(self) -> int:
        span = self.place.span
        return span[1] - span[0] if span else self.param.numel()

    def cut(self, values: Tensor) -> Tensor:
        """The piece's part of a tensor that is laid out as the master is."""
        if self.place.span is None and values.shape == self.place.shape:
            return values
        part = values[self.start : self.start + self.length]
        return part if self.place.span else part.view(self.place.shape)

    def weight(self) -> Tensor:
        """The piece in the model's own storage."""
        if self.place.span is None:
            return self.param.detach()
        # Between uses, ZeRO-3 keeps only the rank's share of a tensor, with padding at its end.
        if (share := getattr(self.param, "ds_tensor", None)) is not None:
            return share.detach()[: self.length]
        return self.param.detach().reshape(-1)[slice(*self.place.span)]


def _place(shape: tuple[int, ...], begin: int, end: int) -> Place:
    """The span is cut off at the tensor's ends, beyond which lies padding or another tensor."""
    length = math.prod(shape)
    span = (min(max(begin, 0), length), min(max(end, 0), length))
    return Place(shape, span=span, replicas=(rank_and_world()[0],))


def _end_to_end(lengths: Iterator[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)][:-1]


def _split_groups(
    wrapper: Any, groups: list[list[Tensor]], masters: list[Tensor], offsets: list[list[int]] | None
) -> Iterator[Piece]:
    """Each group is flattened and then cut into equal parts, one for each rank."""
    for number, (params, master) in enumerate(zip(groups, masters, strict=True)):
        first = dist.get_rank(wrapper.real_dp_process_group[number]) * master.numel()
        starts = offsets[number] if offsets else _end_to_end(p.numel() for p in params)
        for param, offset in zip(params, starts, strict=True):
            place = _place(tuple(param.shape), first - offset, first - offset + master.numel())
            yield Piece(param, master, number, max(offset - first, 0), place)


def _of_stages_1_and_2(wrapper: Any, _ranks: tuple[int, ...]) -> Iterator[Piece]:
    # Releases without these offsets cannot align the tensors, and lay them end to end.
    offsets = getattr(wrapper, "round_robin_bit16_offsets", None)
    masters = wrapper.single_partition_of_fp32_groups
    return _split_groups(wrapper, wrapper.round_robin_bit16_groups, masters, offsets)


def _of_bf16_optimizer(wrapper: Any, _ranks: tuple[int, ...]) -> Iterator[Piece]:
    return _split_groups(wrapper, wrapper.bf16_groups, wrapper.fp32_groups_flat_partition, None)


def _of_stage_3(wrapper: Any, _ranks: tuple[int, ...]) -> Iterator[Piece]:
    """Each tensor is cut into equal shares, and a sub-group's master joins one rank's shares."""
    for number, params in enumerate(wrapper.fp16_groups):
        master = wrapper.fp32_partitioned_groups_flat[number]
        starts = _end_to_end(param.partition_numel() for param in params)
        for param, start in zip(params, starts, strict=True):
            rank = dist.get_rank(getattr(param, "ds_process_group", wrapper.dp_process_group))
            share = param.partition_numel()
            place = _place(tuple(param.ds_shape), rank * share, (rank + 1) * share)
            yield Piece(param, master, wrapper.sub_group_to_group_id[number], start, place)


def _of_flat_replicas(wrapper: Any, ranks: tuple[int, ...]) -> Iterator[Piece]:
    for number, params in enumerate(wrapper.fp16_groups):
        for param, start in zip(params, _end_to_end(p.numel() for p in params), strict=True):
            place = Place(tuple(param.shape), replicas=ranks)
            yield Piece(param, wrapper.fp32_groups_flat[number], number, start, place)


def _of_whole_replicas(wrapper: Any, ranks: tuple[int, ...]) -> Iterator[Piece]:
    for number, params in enumerate(wrapper.fp16_groups):
        for param, master in zip(params, wrapper.fp32_groups[number], strict=True):
            yield Piece(param, master, number, 0, Place(tuple(param.shape), replicas=ranks))


# By the wrapper's class: its pieces, given the data-parallel ranks.
LAYOUTS: dict[str, Callable[[Any, tuple[int, ...]], Iterator[Piece]]] = {
    "DeepSpeedZeroOptimizer": _of_stages_1_and_2,
    "DeepSpeedZeroOptimizer_Stage3": _of_stage_3,
    "BF16_Optimizer": _of_bf16_optimizer,
    "FP16_Optimizer": _of_flat_replicas,
    "FP16_UnfusedOptimizer": _of_whole_replicas,
}


def wrapper_class(optimizer: Any) -> str:
    """The name of DeepSpeed's own class, also where the job has derived one from it."""
    own = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("deepspeed."))
    return next(own, type(optimizer)).__name__
