"""DeepSpeed's engine: ZeRO 0 to 3, and its wrappers for 16-bit training."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from optbench.adapters import deepspeed_config
from optbench.adapters.adapter import Adapter, Declaration, Outcome
from optbench.adapters.deepspeed_partitions import LAYOUTS, wrapper_class
from optbench.adapters.unknown import UnknownAdapter
from optbench.configuration import Configuration
from optbench.gradients.source import Source
from optbench.guard import NotRecordableError, StillWrappingError
from optbench.live_objects import live_instances
from optbench.naming import named_parameters
from optbench.placement import Place, place_of, ranks_of
from optbench.specs import RULES, Group, Rule
from optbench.whole_tensor import error_of_torch_norm, sum_of_squares

# By package and class name: what `adapter` takes.
CLASSES = {("deepspeed", "DeepSpeedEngine"), ("deepspeed", "DeepSpeedOptimizer")}
_ENGINE = "deepspeed.runtime.engine.DeepSpeedEngine"
_WRAPPER = "deepspeed.runtime.base_optimizer.DeepSpeedOptimizer"


def _layers(outer: Any) -> list[Any]:
    """`outer`, the optimizer that it wraps, and so on inwards."""
    layers: list[Any] = []
    while outer is not None and all(outer is not layer for layer in layers):
        layers.append(outer)
        outer = getattr(outer, "__dict__", {}).get("optimizer")
    return layers


def _is_engine(outer: Any) -> bool:
    return isinstance(outer, torch.nn.Module)


def _stepped_by(outer: Any) -> list[Any]:
    """Every optimizer that one of its layers keeps: also one that an engine has yet to wrap, the
    second one of a partial offload, and the Adam within Muon."""
    layers = _layers(outer)
    owners = [*layers, getattr(outer, "__dict__", {}).get("basic_optimizer")]
    kept = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    optimizers = [value for value in kept if issubclass(type(value), torch.optim.Optimizer)]
    return list({id(optimizer): optimizer for optimizer in [layers[-1], *optimizers]}.values())


def around(optimizer: Any) -> Any:
    """The engine that steps `optimizer`, or else a wrapper that has no engine, or None."""
    given = _layers(optimizer)
    outers = [
        outer
        for outer in live_instances(_ENGINE, _WRAPPER)
        if any(inner is layer for inner in _stepped_by(outer) for layer in given)
    ]
    return max(outers, key=lambda outer: (_is_engine(outer), outer is optimizer), default=None)


def adapter(outer: Any, adapter_for: Callable[[Any], Adapter]) -> Adapter:
    if not _is_engine(outer):
        return Unfollowed(outer, f"{wrapper_class(outer)} without its engine")
    if outer.optimizer is None and outer.basic_optimizer is not None:
        raise StillWrappingError
    if not hasattr(outer.optimizer, "step"):
        raise TypeError("this DeepSpeed engine has no optimizer")
    if option := deepspeed_config.unfollowed_option(outer):
        return Unfollowed(outer.optimizer, option)
    if outer.optimizer is outer.basic_optimizer:
        return EngineAdapter(outer, adapter_for(outer.optimizer))
    inner = adapter_for(outer.optimizer.optimizer)
    if deepspeed_config.has_muon(outer) and "FP16" not in wrapper_class(outer.optimizer):
        muon: Adapter = import_module("optbench.adapters.deepspeed_muon").PartitionedMuonAdapter(
            outer, inner
        )
        return muon
    if inner.rule.spec.get("reach") == "tensor":
        inner = UnknownAdapter(
            inner.optimizer,
            f"under {wrapper_class(outer.optimizer)}, {inner.rule.spec['title']} sees DeepSpeed's "
            "masters and not the model's tensors, and takes its sums over those",
        )
    return WrapperAdapter(outer, inner)


class Unfollowed(Adapter):
    """Stops the recording at the first step, which leaves a trace that says why it has no verdict.
    Recording the inner optimizer in its place would judge flat partitions as if they were whole."""

    def __init__(self, optimizer: Any, option: str) -> None:
        super().__init__(optimizer, RULES["adam"])
        self.option = option

    def inner_optimizers(self) -> list[Any]:
        return [inner for inner in _stepped_by(self.optimizer) if inner is not self.optimizer]

    def begin_step(self) -> None:
        raise NotRecordableError(f"the recorder cannot follow DeepSpeed's {self.option}")

    def groups(self) -> list[Group]:
        return []

    def model(self) -> Any:
        return {}

    def sources(self, named: list[tuple[str, Tensor]]) -> list[Source]:
        return []


class EngineAdapter(Adapter):
    """An engine that steps the model's own tensors, as at stage 0 in fp32. It reduces and clips
    before the optimizer's step."""

    def __init__(self, engine: Any, inner: Adapter) -> None:
        super().__init__(engine.optimizer, inner.rule)
        self.engine, self.inner = engine, inner
        self.ranks = ranks_of(engine.data_parallel_group)
        self.asked = deepspeed_config.AskedOfEngine(
            engine, getattr(inner.optimizer, "defaults", {})
        )
        self.has_missed_passes = engine.micro_steps % engine.gradient_accumulation_steps() != 0

    def loaders(self) -> list[tuple[Any, str]]:
        # With load_module_only, the engine loads without its optimizer.
        return [*super().loaders(), (self.engine, "load_checkpoint")]

    def begin_step(self) -> None:
        self.has_missed_passes = False

    def model(self) -> Any:
        return self.engine.module

    def named(self, model: Any) -> list[tuple[str, Tensor]]:
        return named_parameters(self.engine.module if model is self.engine else model)

    def place(self, param: Tensor) -> Place:
        return place_of(param, self.ranks)

    def _held(self) -> Iterator[tuple[Tensor, Tensor | None, Place]]:
        """Each trained tensor, with its holder on this rank and the place of its gradients."""
        return ((param, param, place_of(param)) for _, param in self.parameters())

    def sources(self, named: list[tuple[str, Tensor]]) -> list[Source]:
        names, sources = {id(param): name for name, param in named}, []
        for number, (param, holder, place) in enumerate(self._held()):
            dtypes = deepspeed_config.summing_dtypes(self.engine, param)
            name = names.get(id(param), f"unnamed.{number}")
            source = Source(name, param, holder, place, self.ranks, copies=1)
            source.dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            source.unseen = deepspeed_config.why_unseen(self.engine, dtypes)
            if hasattr(param, "ds_tensor") and param.dtype == torch.float32:
                source.gathered_in = getattr(param, "comm_dtype", None)
            if self.has_missed_passes:
                source.unseen = "a backward pass came before the recorder"
            sources.append(source)
        return sources

    def factor(self) -> float:
        # The engine divides the loss by the accumulation count, so the passes already carry that.
        return 1 / len(self.ranks) if self.engine.gradient_average else 1

    def configuration(self) -> Configuration:
        return self.asked.configuration(self.groups())

    def _updated(self, param: Tensor) -> Tensor:
        """The tensor under which the inner optimizer keeps the state of `param`."""
        return param

    def variants(self) -> list[str]:
        return self.inner.variants()

    def rule_for(self, param: Tensor) -> Rule:
        return self.inner.rule_for(self._updated(param))

    def matrices(self, param: Tensor) -> Declaration | None:
        return self.inner.matrices(self._updated(param))

    def settings(self, group: Group, param: Tensor) -> Group:
        return self.inner.settings(group, self._updated(param))

    def gradient(self, param: Tensor) -> Tensor | None:
        return self.inner.gradient(param)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        return self.inner.own_state(self._updated(param))

    def state(self, param: Tensor) -> dict[str, Tensor]:
        return self.inner.state(param)

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        return self.inner.storage(self._updated(param))

    def math(self, group: Group, param: Tensor) -> str:
        return self.inner.math(group, self._updated(param))

    def count(self, group: Group, param: Tensor) -> int:
        return self.inner.count(group, self._updated(param))

    def counts_step(self, param: Tensor) -> bool:
        return self.inner.counts_step(param)

    def outcome(self, result: Any) -> Outcome:
        is_measured = self.engine.gradient_clipping() > 0
        return Outcome(grad_norm=self.engine.get_global_grad_norm() if is_measured else None)


def _holder_for(param: Tensor) -> Tensor:
    """An empty tensor that stands for a piece. A view would keep memory that DeepSpeed frees when
    it offloads. This shares the parameter's version, and so shows when the job writes to that."""
    holder = param.detach()
    holder.data = torch.empty(0, dtype=param.dtype, device=param.device)
    return holder.requires_grad_()


class WrapperAdapter(EngineAdapter):
    """An engine whose optimizer wraps another, and hands that masters with unscaled and clipped
    gradients. Its parameters are holders, one for each piece of a master."""

    def __init__(self, engine: Any, inner: Adapter) -> None:
        super().__init__(engine, inner)
        self.kind = wrapper_class(self.optimizer)
        self.all_pieces = [
            (piece, _holder_for(piece.param) if piece.length else None)
            for piece in LAYOUTS[self.kind](self.optimizer, self.ranks)
        ]
        self.holders = [holder for _, holder in self.all_pieces if holder is not None]
        self.pieces = {id(h): piece for piece, h in self.all_pieces if h is not None}
        self.of_master: dict[int, list[Tensor]] = {}
        for holder in self.holders:
            self.of_master.setdefault(id(self._updated(holder)), []).append(holder)
        self.step_groups: list[Group] = inner.groups()
        # By id, the masters that the coming inner step updates, each with the factor that its
        # kernel applies to the gradient. An offloaded master has a gradient at other times too.
        self.stepping: dict[int, float] = {}
        self.scale: float = 1

    def inner_optimizers(self) -> list[Any]:
        return [self.inner.optimizer]

    def begin_step(self) -> None:
        super().begin_step()
        self.step_groups, self.stepping = self.inner.groups(), {}
        # The wrapper changes its scale within the step.
        self.scale = getattr(self.optimizer, "loss_scale", 1)

    def ready(self, inner: Any) -> list[Tensor]:
        masters = [master for group in inner.param_groups for master in group["params"]]
        self.stepping = dict.fromkeys(map(id, masters), 1.0)
        for number, factor in getattr(self.optimizer, "_deferred_grad_scale", {}).items():
            if (key := id(self.optimizer.fp32_partitioned_groups_flat[number])) in self.stepping:
                self.stepping[key] = factor
        return [holder for key in self.stepping for holder in self.of_master.get(key, ())]

    def groups(self) -> list[Group]:
        # While stages 1 and 2 step a group, the inner optimizer has only that one.
        groups = self.inner.groups()
        return groups if len(groups) >= len(self.step_groups) else self.step_groups

    def parameters(self) -> Iterator[tuple[Group, Tensor]]:
        groups = self.groups()
        return ((groups[self.pieces[id(holder)].group], holder) for holder in self.holders)

    def trained(self) -> list[Tensor]:
        return [piece.param for piece, _ in self.all_pieces]

    def name_parameters(self, names: dict[int, str], params: dict[int, Tensor]) -> None:
        for number, (piece, holder) in enumerate(self.all_pieces):
            if holder is not None:
                names[id(holder)] = names.get(id(piece.param), f"unnamed.{number}")

    def place(self, param: Tensor) -> Place:
        return self.pieces[id(param)].place

    def _held(self) -> Iterator[tuple[Tensor, Tensor | None, Place]]:
        return ((p.param, holder, Place(p.place.shape)) for p, holder in self.all_pieces)

    def loss_scale(self) -> float | Tensor:
        scaler = getattr(self.optimizer, "torch_autocast_gradscaler", None)
        scale = getattr(scaler, "_scale", None)
        return self.scale if scale is None else scale

    def _updated(self, param: Tensor) -> Tensor:
        return self.pieces[id(param)].master

    def counts_step(self, param: Tensor) -> bool:
        master = self._updated(param)
        return id(master) in self.stepping and self.inner.counts_step(master)

    def gradient(self, param: Tensor) -> Tensor | None:
        piece = self.pieces[id(param)]
        flat = self.inner.gradient(piece.master) if id(piece.master) in self.stepping else None
        if flat is None:
            return None
        factor = self.stepping[id(piece.master)]
        return piece.cut(flat) if factor == 1 else piece.cut(flat) * factor

    def error_of_norm(self, param: Tensor, grad: Tensor, squares: float) -> float:
        # ZeRO takes its norms in fp64.
        if self.kind.startswith("DeepSpeedZeroOptimizer"):
            return 0
        if self.kind != "FP16_Optimizer":
            return super().error_of_norm(param, grad, squares)
        # FP16_Optimizer takes one norm of a group's flat gradient. Its first piece bears the error.
        master = self._updated(param)
        flat = self.inner.gradient(master)
        if flat is None or not flat.is_cpu or param is not self.of_master[id(master)][0]:
            return 0
        return error_of_torch_norm(flat, sum_of_squares(flat))

    def state(self, param: Tensor) -> dict[str, Tensor]:
        piece = self.pieces[id(param)]
        slots = {slot: piece.cut(values) for slot, values in self.inner.state(piece.master).items()}
        master = slots.pop("param")
        # A 16-bit master is only a second copy of the weight.
        return (
            {"param": piece.weight()} | slots | ({"master": master} if master.itemsize > 2 else {})
        )

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        if self.inner.storage(self._updated(param)):
            raise NotRecordableError(
                "the recorder cannot follow quantised state within DeepSpeed's partitions"
            )
        return {}

    def outcome(self, result: Any) -> Outcome:
        if not self.stepping:
            return Outcome(skipped=True)
        self.stepping = {}
        norm = self.optimizer._global_grad_norm
        # This wrapper alone reports the norm with the loss scale still in it.
        if self.kind == "FP16_UnfusedOptimizer":
            norm = norm / self.scale
        scale = getattr(self.optimizer, "loss_scale", 1)
        return Outcome(grad_norm=norm, next_loss_scale=None if scale == self.scale else scale)
