"""Finds an optimizer's adapter by the names of its classes, without importing their packages."""

import sys
from typing import Any

from optbench.adapters import deepspeed, megatron
from optbench.adapters.adapter import Adapter
from optbench.adapters.described import DESCRIPTIONS, DescribedAdapter
from optbench.live_objects import loaded_classes
from optbench.specs import RULES

# Frameworks that make the gradient themselves, and step an optimizer within a step of their own.
# Each module has CLASSES, `around` and `adapter`.
FRAMEWORKS = (deepspeed, megatron)
# In a key of a rule's CLASSES, for code that jobs paste in. Its adapter looks for further signs.
ANY_PACKAGE = "*"
# Where a plain wrapper, such as Lightning's or Accelerate's, keeps the optimizer that it steps.
INNER_NAMES = ("optimizer", "optim", "base_optimizer", "_optimizer")
# These derive from the class of the optimizer that they wrap, or pass for it.
WRAPPERS = {"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer"}


class UnknownOptimizerError(TypeError):
    def __init__(self, name: str) -> None:
        self.fact = f"optbench does not know the optimizer {name}"
        super().__init__(
            f"{self.fact}. If it wraps another, record that one. If it is meant to be one of "
            f"{', '.join(RULES)}, first say which, and where it keeps its state: optbench.describe("
            f'{name}, optimizer="adam", state={{"exp_avg": "m", "exp_avg_sq": "v"}})'
        )


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _known_adapter(optimizer: Any, kind: type) -> Adapter | None:
    name = (package_of(kind), kind.__name__)
    if kind in DESCRIPTIONS:
        return DescribedAdapter(optimizer, DESCRIPTIONS[kind])
    if name[0] == "bitsandbytes":
        name = (name[0], getattr(optimizer, "optimizer_name", ""))
    for rule in RULES.values():
        classes = rule.code.CLASSES
        if make := classes.get(name) or classes.get((ANY_PACKAGE, name[1])):
            adapter: Adapter = make(optimizer, rule)
            return adapter
    for framework in FRAMEWORKS:
        if name in framework.CLASSES:
            outer: Adapter = framework.adapter(optimizer, adapter_for)
            return outer
    return None


def _inner_of(wrapper: Any) -> Any:
    inners = (getattr(wrapper, name, None) for name in INNER_NAMES)
    return next((x for x in inners if hasattr(x, "param_groups") and x is not wrapper), None)


def adapter_for(optimizer: Any, unwraps: bool = True) -> Adapter:
    """With `unwraps`, an unknown wrapper stands for the optimizer inside it."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in WRAPPERS:
            break
        if adapter := _known_adapter(optimizer, kind):
            return adapter
    if unwraps and (inner := _inner_of(optimizer)) is not None:
        return adapter_for(inner)
    raise UnknownOptimizerError(type(optimizer).__name__)


def trainer_around(optimizer: Any) -> Any:
    """A framework's object whose own step makes the gradient and steps `optimizer`, or None."""
    outers = (framework.around(optimizer) for framework in FRAMEWORKS)
    return next((outer for outer in outers if outer is not None), None)


def entry_classes() -> list[type]:
    """The frameworks' classes whose own step may be the first sign that the job is training."""
    return loaded_classes(*(name for each in FRAMEWORKS for name in getattr(each, "ENTRIES", ())))


def producer_of(optimizer: Any) -> str:
    """As "torch 2.13.0 AdamW fused"."""
    package = package_of(type(optimizer))
    version = getattr(sys.modules.get(package), "__version__", None)
    defaults = getattr(optimizer, "defaults", {})
    modes = [mode for mode in ("fused", "foreach", "capturable") if defaults.get(mode)]
    return " ".join(
        [*([package, str(version)] if version else []), type(optimizer).__name__, *modes]
    )
