"""Finds an optimizer's adapter by the names of its classes, without importing their packages."""

import functools
import inspect
import itertools
import sys
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from optbench.adapters import deepspeed, megatron, rule_wrappers
from optbench.adapters.adapter import Adapter, Declaration
from optbench.adapters.described import DESCRIPTIONS, DescribedAdapter
from optbench.adapters.unknown import UnknownAdapter
from optbench.guard import NotRecordableError
from optbench.live_objects import loaded_classes
from optbench.specs import RULES, Group, Rule

# Frameworks and wrappers that step an optimizer within a step of their own.
# Each module has CLASSES, `around` and `adapter`.
FRAMEWORKS = (deepspeed, megatron, rule_wrappers)
# In a key of a rule's CLASSES, for code that jobs paste in. Its adapter looks for further signs.
ANY_PACKAGE = "*"
# Where a plain wrapper, such as Lightning's or Accelerate's, keeps the optimizer that it steps.
INNER_NAMES = ("optimizer", "optim", "base_optimizer", "_optimizer")
# These derive from the class of the optimizer that they wrap, or pass for it.
WRAPPERS = {"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer"}


class UnknownOptimizerError(TypeError):
    """The text says what optbench does not know. An adapter raises it from its constructor, or
    from `settings` for one group, and those tensors are then recorded with no rule."""


class _OrUnknown(Adapter):
    """Goes before an adapter's own class, and takes each tensor that its `settings` refuses."""

    refused: dict[int, UnknownAdapter]  # by the tensor's id

    def _for(self, param: Tensor) -> Any:
        return self.refused.get(id(param)) or super()

    def settings(self, group: Group, param: Tensor) -> Group:
        self.refused.pop(id(param), None)
        try:
            return super().settings(group, param)
        except UnknownOptimizerError as error:
            self.refused[id(param)] = UnknownAdapter(self.optimizer, str(error))
            return self.refused[id(param)].settings(group, param)

    def rule_for(self, param: Tensor) -> Rule:
        return cast("Rule", self._for(param).rule_for(param))

    def matrices(self, param: Tensor) -> Declaration | None:
        return cast("Declaration | None", self._for(param).matrices(param))

    def state(self, param: Tensor) -> dict[str, Tensor]:
        return dict(self._for(param).state(param))

    def other_state(self, param: Tensor) -> dict[str, Any]:
        return dict(self._for(param).other_state(param))

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        return dict(self._for(param).storage(param))

    def count(self, group: Group, param: Tensor) -> int:
        return int(self._for(param).count(group, param))


@functools.cache
def _or_unknown(kind: type) -> type[_OrUnknown]:
    return type(kind.__name__, (_OrUnknown, kind), {})


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_installed(kind: type) -> bool:
    """Whether the class is of an installed package, and not the user's own code."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _name_of(optimizer: Any, kind: type) -> tuple[str, str]:
    if package_of(kind) == "bitsandbytes":
        return "bitsandbytes", getattr(optimizer, "optimizer_name", "")
    return package_of(kind), kind.__name__


def _require_inherited_step(optimizer: Any, known: type[Any]) -> None:
    """A package's subclass with a step of its own is another rule, as GaLore's AdamW is. The user's
    own subclass is taken at its word, so that a fault in its step is found."""
    kinds: tuple[type[Any], ...] = type(optimizer).__mro__
    for kind in filter(is_installed, kinds[: kinds.index(known)]):
        # PyTorch and the recorder wrap the step of each class, even an inherited one.
        steps = {inspect.unwrap(getattr(each, "step", known.step)) for each in (kind, known)}
        # A constructor may also put another method in the step's place.
        is_swapped = getattr(optimizer.step, "__name__", "step") in vars(kind).keys() - {"step"}
        if len(steps) > 1 or is_swapped:
            raise UnknownOptimizerError(
                f"optbench does not know the optimizer {kind.__name__}, which replaces the "
                f"step of {known.__name__}"
            )


def _adapter_of_rule(optimizer: Any, kind: type) -> Adapter | None:
    if kind in DESCRIPTIONS and DESCRIPTIONS[kind].rule.name == "unknown":
        raise UnknownOptimizerError(f"the rule of {kind.__name__} is described as unknown")
    if kind in DESCRIPTIONS:
        _require_inherited_step(optimizer, kind)
        return DescribedAdapter(optimizer, DESCRIPTIONS[kind])
    name = _name_of(optimizer, kind)
    for rule in RULES.values():
        classes = rule.code.CLASSES
        if make := classes.get(name) or classes.get((ANY_PACKAGE, name[1])):
            _require_inherited_step(optimizer, kind)
            adapter: Adapter = make(optimizer, rule)
            return adapter
    return None


def _inner_of(wrapper: Any) -> Any:
    inners = (getattr(wrapper, name, None) for name in INNER_NAMES)
    return next((x for x in inners if hasattr(x, "param_groups") and x is not wrapper), None)


def _holds_an_optimizer(outer: Any) -> bool:
    """Whether an attribute is one, or is a list or a dict that has one."""
    for value in getattr(outer, "__dict__", {}).values():
        members = value.values() if isinstance(value, dict) else value
        for inner in members if isinstance(value, list | tuple | dict) else [value]:
            if isinstance(inner, torch.optim.Optimizer) and inner is not outer:
                return True
    return _inner_of(outer) is not None


def known_adapter(optimizer: Any) -> Adapter | None:
    """None for a class that optbench does not know. Raises UnknownOptimizerError for a variant or
    a subclass of one that it does."""
    for kind in itertools.takewhile(
        lambda kind: kind.__name__ not in WRAPPERS, type(optimizer).__mro__
    ):
        if adapter := _adapter_of_rule(optimizer, kind):
            own: type = type(adapter)
            adapter.__class__ = _or_unknown(own)
            cast("_OrUnknown", adapter).refused = {}
            return adapter
        for framework in FRAMEWORKS:
            if _name_of(optimizer, kind) in framework.CLASSES:
                outer: Adapter = framework.adapter(optimizer, adapter_for)
                return outer
    return None


def adapter_for(optimizer: Any, unwraps: bool = True) -> Adapter:
    """With `unwraps`, an unknown wrapper stands for the optimizer inside it. Without, a wrapper
    raises UnknownOptimizerError, as does anything that has no parameter groups."""
    why = f"optbench does not know the optimizer {type(optimizer).__name__}"
    # optimi then steps one tensor at a time, within the backward pass.
    if getattr(optimizer, "defaults", {}).get("gradient_release"):
        raise NotRecordableError("the recorder cannot follow gradient_release")
    try:
        if adapter := known_adapter(optimizer):
            return adapter
    except UnknownOptimizerError as error:
        if not hasattr(optimizer, "param_groups"):
            raise
        return UnknownAdapter(optimizer, str(error))
    if unwraps and (inner := _inner_of(optimizer)) is not None:
        return adapter_for(inner)
    if not hasattr(optimizer, "param_groups") or (not unwraps and _holds_an_optimizer(optimizer)):
        raise UnknownOptimizerError(why)
    return UnknownAdapter(optimizer, why)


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
