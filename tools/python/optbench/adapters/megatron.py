"""Megatron Core's optimizers. Their step unscales and clips, and then steps ordinary optimizers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter, Declaration, Outcome
from optbench.adapters.combined import CombinedAdapter
from optbench.adapters.megatron_layout import Part, parts_of
from optbench.adapters.megatron_offload import OffloadAdapter
from optbench.adapters.megatron_settings import configuration_of, scheduled_decays
from optbench.configuration import Configuration
from optbench.gradients.source import Source
from optbench.guard import NotRecordableError
from optbench.live_objects import live_instances
from optbench.patches import Patches
from optbench.placement import Place, local, place_of, rank_and_world
from optbench.specs import Group

# By package and class name: what `adapter` takes.
CLASSES = {("megatron", "MegatronOptimizer"), ("megatron", "HybridDeviceOptimizer")}

# The class whose step a job calls. A rank with no backward pass must be attached to before it.
ENTRIES = ("megatron.core.optimizer.optimizer.ChainedOptimizer",)

_OUTERS = (
    "megatron.core.optimizer.optimizer.MegatronOptimizer",
    "megatron.core.optimizer.cpu_offloading.hybrid_optimizer.HybridDeviceOptimizer",
)
_WRAPPER = "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel"


def _within(optimizer: Any) -> list[Any]:
    """Every optimizer that a step of `optimizer` steps, at any depth."""
    own = vars(optimizer)
    inners = [own.get("optimizer"), own.get("gpu_optimizer")]
    inners += [*own.get("chained_optimizers", ()), *own.get("cpu_optimizers", ())]
    return [each for inner in inners if inner is not None for each in (inner, *_within(inner))]


def around(optimizer: Any) -> Any:
    """The outermost live object of CLASSES that steps `optimizer`, or None."""
    outers = [o for o in live_instances(*_OUTERS) if any(i is optimizer for i in _within(o))]
    return max(outers, key=lambda outer: len(_within(outer)), default=None)


def _members_of(optimizer: Any) -> list[Any]:
    """The optimizers of a chain that have tensors on this rank."""
    if hasattr(optimizer, "chained_optimizers"):
        return [member for link in optimizer.chained_optimizers for member in _members_of(link)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def _chunks_of(members: list[Any]) -> list[Any]:
    """The model chunks that they train. Only the distributed optimizer remembers its own."""
    known = {id(c): c for member in members for c in getattr(member, "model_chunks", ())}
    if known:
        return list(known.values())
    held = {id(param) for member in members for param in member.get_parameters()}

    def is_theirs(chunk: Any) -> bool:
        trained = {id(getattr(param, "main_param", param)) for param in chunk.params_with_grad}
        # A pipeline stage may be frozen altogether.
        return bool(held & trained) if held else not trained

    chunks = filter(is_theirs, live_instances(_WRAPPER))
    # All ranks must list them alike, and the search has no fixed order.
    return sorted(chunks, key=lambda c: max(getattr(m, "vp_stage", 0) or 0 for m in c.modules()))


def _has_known_layout(chunk: Any) -> bool:
    """False under Megatron's FSDP, and with rematerialised weights."""
    return (
        hasattr(chunk, "expert_parallel_buffers")
        and getattr(chunk.config, "gtp_weight_remat_size", 1) == 1
        and getattr(chunk.config, "expert_gtp_weight_remat_size", 1) == 1
    )


def adapter(outer: Any, adapter_for: Callable[[Any], Adapter]) -> Adapter:
    if hasattr(outer, "sub_optimizers"):
        return OffloadAdapter(outer, adapter_for)
    members = _members_of(outer)
    chunks = _chunks_of(members)
    if members and chunks and all(map(_has_known_layout, chunks)):
        return MegatronAdapter(outer, adapter_for, chunks)
    return RankByRankAdapter(outer, adapter_for, chunks)


class ChainAdapter(CombinedAdapter):
    """Presents the optimizers within a Megatron optimizer as one. A holder is a tensor that one of
    those updates: a parameter of the model, its fp32 master, or a span of either."""

    def __init__(self, outer: Any, adapter_for: Callable[[Any], Adapter], chunks: list[Any]):
        self.members, self.chunks = _members_of(outer), chunks
        super().__init__(outer, [adapter_for(member.optimizer) for member in self.members])

    def inner_optimizers(self) -> list[Any]:
        return [each for i in self.inners for each in (i.optimizer, *i.inner_optimizers())]

    def model(self) -> Any:
        return self.chunks or None

    def loss_scale(self) -> Tensor | None:
        # A chain scales the loss by its first member's scale, whatever the others divide by.
        links = (self.optimizer, *_within(self.optimizer))
        has_scaler = any(getattr(link, "grad_scaler", None) for link in links)
        return self.optimizer.get_loss_scale().reshape(()) if has_scaler else None

    def outcome(self, result: Any) -> Outcome:
        is_applied, norm, _ = result
        limit = getattr(self.optimizer.config, "grad_norm_skip_threshold", None)
        is_refused = not is_applied and norm is not None and limit is not None and norm > limit
        return Outcome(skipped=not is_applied, exceeds_limit=bool(is_refused))


class RankByRankAdapter(ChainAdapter):
    """For a layout that is not known. Each rank's update is judged, and nothing that joins them."""

    def matrices(self, param: Tensor) -> Declaration | None:
        raise NotRecordableError("the recorder cannot find Muon's matrices in this layout")

    def name_parameters(self, names: dict[int, str], params: dict[int, Tensor]) -> None:
        for key, param in params.items():
            if (master := getattr(param, "main_param", None)) is not None:
                names[id(master)] = names[key]

    def place(self, param: Tensor) -> Place:
        return place_of(param, (rank_and_world()[0],))

    def sources(self, named: list[tuple[str, Tensor]]) -> list[Source]:
        return []

    def outcome(self, result: Any) -> Outcome:
        outcome = super().outcome(result)
        outcome.warning = (
            "the gradient, the norm, clipping and replicas not checked: this layout of Megatron's "
            "is recorded rank by rank"
        )
        return outcome


class BufferScale:
    """What the gradient buffers have been multiplied by since they were cleared. A per-token loss
    is divided by the number of tokens in this way."""

    def __init__(self, chunk: Any) -> None:
        self.factors: list[float | Tensor] = []
        patches = Patches()
        patches.wrap(chunk, "scale_gradients", self._scale)
        patches.wrap(chunk, "zero_grad_buffer", self._clear)

    def _scale(self, scale: Callable[..., Any], scaling_factor: float | Tensor) -> Any:
        self.factors.append(scaling_factor)
        return scale(scaling_factor)

    def _clear(self, clear: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.factors = []
        return clear(*args, **kwargs)


def _holding(members: list[Any], param: Tensor) -> tuple[Tensor | None, tuple[int, int] | None]:
    """What may be a parameter's holder on this rank, and its span if that is only a piece."""
    for member in members:
        if param in getattr(member, "model_param_group_index_map", ()):
            group, order = member.model_param_group_index_map[param]
            span = member._get_model_param_range_map(param)["param"]
            return member.optimizer.param_groups[group]["params"][order], (span.start, span.end)
    return getattr(param, "main_param", param), None


class MegatronAdapter(ChainAdapter):
    """Gives every holder its logical name and place, so that the ranks are judged together."""

    def __init__(self, outer: Any, adapter_for: Callable[[Any], Adapter], chunks: list[Any]):
        super().__init__(outer, adapter_for, chunks)
        self.config = outer.config
        self.buffer_scale = BufferScale(chunks[0])
        self.held: dict[int, tuple[Tensor, Place]] = {}  # by holder's id: the model's parameter
        self.names: list[tuple[str, Tensor]] = []
        self.followed: list[Source] = []
        for part in parts_of(chunks, self.members[0]):
            self._add(part)

    def _add(self, part: Part) -> None:
        source, param = part.source, part.source.param
        # The step rescales an embedding's short rows after the update, which then fits no rule.
        if self._rescales_embedding() and getattr(param, "is_word_embedding_parameter", False):
            self.owners.pop(id(_holding(self.members, param)[0]), None)
            return
        if getattr(self.config, "dsa_indexer_clip_grad", None) is not None and (
            ".indexer." in f".{source.name}"
        ):
            source.unseen = "they are clipped by a norm of their own"
        holder, span = _holding(self.members, param)
        # The layer-wise optimizer gives each of its matrices to one data-parallel rank.
        is_dealt = getattr(param, "is_managed_by_layer_wise_optimizer", False)
        if holder is not None and id(holder) in self.owners:
            source.holder = holder
            is_split = span is not None or is_dealt
            self.held[id(holder)] = param, part.place_of_share(span) if is_split else part.place
            self.names.append((source.name, holder))
        elif not (self._is_distributed and hasattr(param, "main_grad")):
            # No rank trains it, so the recorder looks out for a gradient that it gets in vain.
            self.names.append((source.name, param))
            return
        self.followed.append(source)

    @property
    def _is_distributed(self) -> bool:
        return bool(self.chunks[0].ddp_config.use_distributed_optimizer)

    def _rescales_embedding(self) -> bool:
        return getattr(self.config, "embedding_min_norm", None) is not None

    def _why_no_norm(self) -> str | None:
        if self._rescales_embedding():
            return "embedding_min_norm changes the embedding, which is left out"
        if getattr(self.optimizer, "grad_norms_by_group", None) or (
            getattr(self.config, "dsa_indexer_clip_grad", None) is not None
        ):
            return "some tensors are clipped by a norm of their own"
        return None

    def parameters(self) -> Iterator[tuple[Group, Tensor]]:
        return (entry for entry in super().parameters() if id(entry[1]) in self.owners)

    def named(self, model: Any) -> list[tuple[str, Tensor]]:
        """Each holder stands for its parameter, and one that only other ranks hold is left out."""
        return self.names

    def place(self, param: Tensor) -> Place:
        if id(param) in self.held:
            return self.held[id(param)][1]
        return place_of(param, (rank_and_world()[0],))

    def sources(self, named: list[tuple[str, Tensor]]) -> list[Source]:
        return self.followed

    def factor(self) -> float | None:
        chunk = self.chunks[0]
        # A frozen stage has no backward pass, and so is found after the first division by tokens.
        if self._why_no_norm() or (chunk.config.calculate_per_token_loss and not self.followed):
            return None
        # Experts too are divided by all data- and context-parallel ranks, whose tokens they get.
        factor = 1.0 if chunk.config.calculate_per_token_loss else 1 / chunk.dp_cp_group.size()
        for scale in self.buffer_scale.factors:
            factor *= float(scale)
        return float(factor)

    @functools.cached_property
    def _decays(self) -> list[float]:
        return scheduled_decays(self.optimizer)

    def configuration(self) -> Configuration:
        asked = configuration_of(self.config, self.groups(), self._decays)
        return Configuration(settings=asked.settings) if self._why_no_norm() else asked

    def _cut(self, holder: Tensor, whole: Tensor) -> Tensor:
        """A holder's elements of a tensor that has the shape of the model's parameter."""
        span = self.place(holder).span
        return whole.view(-1)[span[0] : span[1]] if span else whole

    def _shaped(self, holder: Tensor, values: Tensor) -> Tensor:
        place = self.place(holder)
        is_right = place.span or place.shard is None or values.shape == place.shard
        return values if is_right else values.reshape(place.shard or ())

    def gradient(self, param: Tensor) -> Tensor | None:
        grad = super().gradient(param)
        if grad is None and id(param) in self.held:
            # A step that is skipped at once leaves the gradient in the buffer.
            buffer = getattr(self.held[id(param)][0], "main_grad", None)
            if buffer is not None and _has_values(buffer):
                grad = self._cut(param, buffer)
        return None if grad is None else self._shaped(param, grad)

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots = super().state(param)
        weight = self.held[id(param)][0] if id(param) in self.held else param
        # With MXFP8, the model gets its weights only in the next gather.
        is_late = getattr(self.config, "reuse_grad_buf_for_mxfp8_param_ag", False)
        if weight.dtype != param.dtype and _has_values(weight.data) and not is_late:
            slots = {"master": slots["param"]} | slots | {"param": self._cut(param, local(weight))}
        return {slot: self._shaped(param, values) for slot, values in slots.items()}

    def outcome(self, result: Any) -> Outcome:
        outcome = super().outcome(result)
        if why := self._why_no_norm():
            outcome.warning = f"the norm and clipping not checked: {why}"
        # Only a chain takes the norm when there is no clipping. The others then report 0.
        elif self.config.clip_grad > 0 or hasattr(self.optimizer, "chained_optimizers"):
            outcome.grad_norm = None if outcome.skipped else result[1]
        return outcome


def _has_values(tensor: Tensor) -> bool:
    """False for a quantised tensor, and for one whose memory has been offloaded."""
    return type(tensor) is Tensor and tensor.untyped_storage().size() > 0
