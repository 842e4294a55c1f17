"""Finds an optimizer's adapter by the names of its classes, without importing their packages."""

import sys
from typing import Any

from optbench.adapters.adapter import Adapter
from optbench.adapters.described import DESCRIPTIONS, DescribedAdapter
from optbench.adapters.nvidia import MegatronAdapter
from optbench.specs import RULES

# Trainers' wrappers, which clip or skip inside their `step` before they call the optimizer's.
WRAPPERS = {"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer"}


class UnknownOptimizerError(TypeError):
    pass


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _known_adapter(optimizer: Any, kind: type) -> Adapter | None:
    name = (package_of(kind), kind.__name__)
    if kind in DESCRIPTIONS:
        return DescribedAdapter(optimizer, DESCRIPTIONS[kind])
    if name[0] == "bitsandbytes":
        name = (name[0], getattr(optimizer, "optimizer_name", ""))
    for rule in RULES.values():
        if name in rule.code.CLASSES:
            adapter: Adapter = rule.code.CLASSES[name](optimizer, rule)
            return adapter
    if name == ("megatron", "MegatronOptimizer"):
        return MegatronAdapter(optimizer, adapter_for)
    return None


def adapter_for(optimizer: Any) -> Adapter:
    for kind in type(optimizer).__mro__:
        if kind.__name__ in WRAPPERS:
            return adapter_for(optimizer.optimizer)
        if adapter := _known_adapter(optimizer, kind):
            return adapter
    name = type(optimizer).__name__
    raise UnknownOptimizerError(
        f"optbench does not know the optimizer {name}. If it wraps another, record that one. If it "
        f"is meant to be one of {', '.join(RULES)}, first say which, and where it keeps its state: "
        f'optbench.describe({name}, optimizer="adam", state={{"exp_avg": "m", "exp_avg_sq": "v"}})'
    )


def producer_of(optimizer: Any) -> str:
    """As "torch 2.13.0 AdamW fused"."""
    package = package_of(type(optimizer))
    version = getattr(sys.modules.get(package), "__version__", None)
    defaults = getattr(optimizer, "defaults", {})
    modes = [mode for mode in ("fused", "foreach", "capturable") if defaults.get(mode)]
    return " ".join(
        [*([package, str(version)] if version else []), type(optimizer).__name__, *modes]
    )
