"""Wrappers that make another rule of the optimizer inside them, by changing the weights around its
step. Any other wrapper stands for the optimizer that it wraps."""

from collections.abc import Callable
from typing import Any

from optbench.adapters.adapter import Adapter
from optbench.adapters.unknown import UnknownAdapter
from optbench.live_objects import live_instances

_NAMES = (
    "schedulefree.ScheduleFreeWrapper",
    "schedulefree.ScheduleFreeWrapperReference",
    "timm.optim.lookahead.Lookahead",
    "torch_optimizer.Lookahead",
)
# By package and class name: what `adapter` takes.
CLASSES = {(name.partition(".")[0], name.rpartition(".")[2]) for name in _NAMES}


def around(optimizer: Any) -> Any:
    """The live wrapper that holds `optimizer`, or None."""
    wrappers = live_instances(*_NAMES)
    return next((w for w in wrappers if any(v is optimizer for v in vars(w).values())), None)


def adapter(outer: Any, _adapter_for: Callable[[Any], Adapter]) -> Adapter:
    return UnknownAdapter(outer, f"optbench does not know the optimizer {type(outer).__name__}")
