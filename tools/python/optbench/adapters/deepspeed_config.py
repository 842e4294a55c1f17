"""What a DeepSpeed configuration asks of the step, and which of its options cannot be followed."""

import dataclasses
import functools
from typing import Any

import torch

from optbench.adapters.deepspeed_partitions import LAYOUTS, wrapper_class
from optbench.configuration import Asked, Configuration, configuration_of, trainer_of
from optbench.specs import Group

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum")


def _values(group: Group, key: str) -> tuple[float, ...]:
    value = group.get(key, ())
    # Adafactor's first eps may be None.
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(float(item) for item in items if item is not None)


class AskedOfEngine:
    def __init__(self, engine: Any, defaults: Group) -> None:
        """`defaults` are the settings that the engine's optimizer was made with."""
        self.engine, self.defaults = engine, defaults
        self.seen: dict[str, list[tuple[float, ...]]] = {}  # by key: each group's first values

    @functools.cached_property
    def _trainer(self) -> Any:
        return trainer_of(self.engine.optimizer.param_groups)

    def _is_scheduled(self, key: str, values: list[tuple[float, ...]]) -> bool:
        scheduler = self.engine.lr_scheduler
        cycles = key in ("betas", "momentum") and getattr(scheduler, "cycle_momentum", False)
        has_changed = self.seen.setdefault(key, values) != values
        return cycles or has_changed or (key == "lr" and scheduler is not None)

    def _settings(self, key: str, asked: tuple[float, ...], groups: list[Group]) -> list[Asked]:
        shown = [_values(group, key) for group in groups]
        # A schedule need never pass through the configured value at a recorded step.
        if self._is_scheduled(key, shown):
            shown = [*shown, _values(self.defaults, key)]
        return [
            Asked(
                f"optimizer.params.{key}" + (f"[{index}]" if len(asked) > 1 else ""),
                value,
                sorted({values[index] for values in shown if index < len(values)}),
            )
            for index, value in enumerate(asked)
        ]

    def configuration(self, groups: list[Group]) -> Configuration:
        params = self.engine.optimizer_params() or {}
        settings = [
            s for key in _SETTINGS for s in self._settings(key, _values(params, key), groups)
        ]
        limit = float(self.engine.gradient_clipping())
        # A Trainer leaves the clipping to the engine, which may have been given another limit.
        if trainers := configuration_of(self._trainer, groups).max_norm:
            settings.append(dataclasses.replace(trainers, found=[limit]))
        return Configuration(
            max_norm=Asked("gradient_clipping", limit) if limit > 0 else None, settings=settings
        )


def has_muon(engine: Any) -> bool:
    return any(group.get("use_muon") for group in engine.basic_optimizer.param_groups)


def unfollowed_option(engine: Any) -> str | None:
    """An option under which the tensors or their updates are not where the recorder looks."""
    wrapper = engine.optimizer
    is_wrapped = wrapper is not engine.basic_optimizer
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    scales_in_kernel = getattr(wrapper, "torch_autocast_gradscaler", None) and getattr(
        engine.basic_optimizer, "_step_supports_amp_scaling", False
    )
    options = {
        "pipeline engine": engine.pipeline_parallelism,
        "mixture of experts": engine.has_moe_layers,
        "tensor or sequence parallelism": max(engine.mp_world_size, engine.sequence_parallel_size)
        > 1,
        "NVMe offload": any(offload and offload.device == "nvme" for offload in offloads),
        "partial offload": getattr(wrapper, "partial_offload", 1) not in (0, 1),
        # Its momentum then carries the loss scales of earlier steps.
        "Muon in fp16": engine.fp16_enabled() and has_muon(engine),
        "DeepCompile": getattr(engine, "is_deepcompile_enabled", bool)(),
        "fp16 torch_autocast with a fused optimizer": scales_in_kernel,
        wrapper_class(wrapper): is_wrapped and wrapper_class(wrapper) not in LAYOUTS,
    }
    return next((name for name, is_on in options.items() if is_on), None)


def summing_dtypes(engine: Any, param: torch.Tensor) -> set[torch.dtype]:
    """The dtypes in which a tensor's passes are accumulated, divided and reduced."""
    dtypes = {engine.communication_data_type, engine.get_data_types()[1]}
    # Only BF16_Optimizer widens each pass before it does any arithmetic on it.
    if wrapper_class(engine.optimizer) != "BF16_Optimizer":
        dtypes.add(param.dtype)
    # Under torch_autocast, the tensors of some modules are reduced in 16 bits.
    return dtypes | {getattr(param, "comm_dtype", torch.float32)}


def why_unseen(engine: Any, dtypes: set[torch.dtype]) -> str | None:
    """Why the optimizer's gradient is within no known bound of the passes' sum."""
    if engine.zero_quantized_gradients() or engine.zero_quantized_weights():
        return "ZeRO++ quantises what the ranks exchange"
    if {torch.float16, torch.bfloat16} <= dtypes:
        return "DeepSpeed rounds them to both fp16 and bf16"
    return None
