"""The logical name of each parameter of a Megatron model, and the ranks that share it.

All of it is read from the model's own attributes and process groups, with no collective.

A tensor has the name that it has in the same model on one rank: layers and experts are numbered
through the whole model, and a tied output layer is a replica of the embedding. One tensor for all
of a rank's experts gets a suffix such as @experts4-7, and one that only its pipeline stage
identifies gets @stage1. The fused QKV weight keeps Megatron's order, by query group. A gated MLP's
linear_fc1 has the shape [2, ffn, hidden]: the gate, and then the up projection.
"""

import dataclasses
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from optbench.gradients.source import Source
from optbench.placement import Place, rank_and_world, ranks_of

# Transformer Engine's grouped linear layers number their experts' tensors: weight0, weight1.
_GROUPED_EXPERT = re.compile(r"(?<=\.)(local_experts\.|linear_fc\d\.(?:weight|bias))(\d+)")
_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.")


@dataclass
class Part:
    """This rank's part of a logical tensor, as the model holds it."""

    source: Source
    place: Place  # with the replicas of an optimizer that is not distributed
    # The replicas of one span, under the distributed optimizer.
    span_replicas: tuple[int, ...]

    def place_of_share(self, span: tuple[int, int] | None) -> Place:
        """What one data-parallel rank updates for the others: a span of the shard, or all of it."""
        return dataclasses.replace(self.place, span=span, replicas=self.span_replicas)


def _across(*groups: Any) -> tuple[int, ...]:
    """The ranks that differ from this one only along these groups. Megatron lays the ranks out on
    a grid, so a move along one group adds the same to a rank wherever it is along the others."""
    own = rank_and_world()[0]
    moves = [[rank - own for rank in ranks_of(group)] for group in groups if group is not None]
    return tuple(sorted({own + sum(move) for move in product(*moves)}))


def _box(param: Tensor, group: Any) -> Place:
    """Where a tensor-parallel rank's shard lies."""
    shard = list(param.shape)
    if not getattr(param, "tensor_model_parallel", False) or not shard:
        return Place(tuple(shard))
    axis = max(getattr(param, "partition_dim", 0), 0)
    if hasattr(param, "partition_sizes") and group.size() > 1:
        # Mamba's shards are blocks of several lengths, which make no box. So they are stacked.
        shard, axis = [1, *shard], 0
    elif (stride := getattr(param, "partition_stride", 1)) > 1:
        # A gated MLP's shard is a piece of the gate and then the same piece of the up projection.
        # That is a box once the two are an axis of their own.
        shard[axis : axis + 1] = [stride, shard[axis] // stride]
        axis += 1
    shape, offset = list(shard), [0] * len(shard)
    shape[axis], offset[axis] = shard[axis] * group.size(), shard[axis] * group.rank()
    return Place(tuple(shape), tuple(offset), tuple(shard))


def _is_summed_over_tp(name: str, param: Tensor, config: Any) -> bool:
    """Whether the tensor-parallel ranks each see only some of an unsplit tensor's gradient: that
    of their tokens under sequence parallelism, or that of their heads."""
    return bool(
        (config.sequence_parallel and getattr(param, "sequence_parallel", False))
        or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
        or getattr(param, "sum_gradients_across_tp_domain", False)
    )


def _why_unseen(param: Tensor, config: Any) -> str | None:
    if getattr(config, "cuda_graph_impl", "none") != "none":
        return "the backward passes run under CUDA graphs"
    if getattr(param, "skip_backward_post_hook", False):
        return "they are computed after the backward pass"
    # The ledger notices a fused kernel by itself, but not one that runs after the last pass.
    is_output = getattr(param, "is_embedding_or_output_parameter", False)
    if is_output and getattr(config, "defer_embedding_wgrad_compute", False):
        return "they are computed after the backward pass"
    if getattr(param, "grad_norm_group", None) is not None:
        return "they are clipped by a norm of their own"
    return None


def _summing_dtype(param: Tensor) -> torch.dtype | None:
    """A gradient may be accumulated in fp32 and still be reduced in a 16-bit buffer."""
    buffers = (getattr(param, key, None) for key in ("main_grad_copy_in_grad_buffer", "main_grad"))
    return next((buffer.dtype for buffer in buffers if buffer is not None), None)


class Chunk:
    """One model chunk in Megatron's DistributedDataParallel: a pipeline stage, or a virtual one."""

    def __init__(self, wrapper: Any, expert_tp_group: Any) -> None:
        self.wrapper, self.expert_tp_group = wrapper, expert_tp_group
        self.modules = dict(wrapper.named_modules())

    def parts(self) -> Iterator[Part]:
        for path, param in self.wrapper.named_parameters():
            yield self._part(path, param)

    def _ancestors(self, path: str) -> list[tuple[str, Any]]:
        """The modules around a parameter with their paths, innermost first."""
        ends = [match.start() for match in re.finditer(r"\.", path)]
        return [(path[:end], self.modules[path[:end]]) for end in reversed(ends)]

    def _language_model(self, path: str) -> tuple[str, Any] | None:
        ancestors = self._ancestors(path)
        return next(
            (a for a in ancestors if hasattr(a[1], "shared_embedding_or_output_weight")), None
        )

    def _name(self, path: str, param: Tensor) -> str:
        """The name that the tensor has in the same model on one rank."""
        model, name, suffix = self._language_model(path), path, ""
        if model is not None and getattr(param, "shared_embedding", False):
            return _WRAPPERS.sub("", f"{model[0]}.embedding.word_embeddings.weight")
        # A stage for multi-token prediction has an embedding of its own.
        is_global = model is not None and (model[1].pre_process or ".embedding." not in path)
        for prefix, module in self._ancestors(path):
            parent, _, index = prefix.rpartition(".")
            rest = name[len(prefix) :]
            if parent.endswith("layers") and index.isdigit() and hasattr(module, "layer_number"):
                name, is_global = f"{parent}.{module.layer_number - 1}{rest}", True
            elif hasattr(module, "local_expert_indices") and rest.startswith(".experts."):
                experts = module.local_expert_indices
                if found := _GROUPED_EXPERT.search(rest):
                    number = experts[int(found[2])]
                    name = f"{prefix}{rest[: found.start(2)]}{number}{rest[found.end(2) :]}"
                elif self.wrapper.ep_group.size() > 1:
                    suffix = f"@experts{experts[0]}-{experts[-1]}"
        stages = self.wrapper.pp_group
        if not is_global and stages.size() > 1:
            suffix += f"@stage{stages.rank()}"
        return _WRAPPERS.sub("", name) + suffix

    def _part(self, path: str, param: Tensor) -> Part:
        wrapper, config = self.wrapper, self.wrapper.config
        is_expert = not getattr(param, "allreduce", True)
        data = wrapper.expt_dp_group if is_expert else wrapper.dp_cp_group
        tensor = self.expert_tp_group if is_expert else wrapper.tp_group
        alike, copies = [], 1
        if not getattr(param, "tensor_model_parallel", False):
            alike.append(tensor)
            copies = 1 if _is_summed_over_tp(path, param, config) else tensor.size()
        if getattr(param, "shared_embedding", False) and (model := self._language_model(path)):
            alike.append(model[1].embd_group)
        box, ranks = _box(param, tensor), _across(data, *alike)
        source = Source(self._name(path, param), param, None, box, ranks, copies)
        source.dtype, source.unseen = _summing_dtype(param), _why_unseen(param, config)
        instances = getattr(wrapper, "inter_dist_opt_group", None)
        return Part(source, dataclasses.replace(box, replicas=ranks), _across(instances, *alike))


def parts_of(chunks: list[Any], optimizer: Any) -> list[Part]:
    """`optimizer` is one that is no chain."""
    group = getattr(optimizer, "expert_tp_group", None)
    if group is None:
        state = sys.modules["megatron.core.parallel_state"]
        group = state.get_expert_tensor_parallel_group(check_initialized=False)
    parts: dict[str, Part] = {}
    for number, chunk in enumerate(chunks):
        for part in Chunk(chunk, chunk.tp_group if group is None else group).parts():
            if part.source.name in parts:
                part.source.name += f"@chunk{number}"
            parts[part.source.name] = part
    return list(parts.values())
