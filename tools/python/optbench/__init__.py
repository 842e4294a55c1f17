"""Records an optimizer's steps, for `optbench check`, `optbench diff` and `optbench run --grads`.

optbench.record(optimizer, model, "trace/")
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optbench.adapters.described import describe
    from optbench.adapters.lookup import UnknownOptimizerError
    from optbench.checking import check
    from optbench.recorder import Recorder, record

__all__ = ["Recorder", "UnknownOptimizerError", "check", "describe", "record"]

_HOMES = {
    "Recorder": "recorder",
    "UnknownOptimizerError": "adapters.lookup",
    "check": "checking",
    "describe": "adapters.described",
    "record": "recorder",
}


# Imports are lazy, because the `optbench` command starts from this package and needs no PyTorch.
def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'optbench' has no attribute {name!r}")
    return getattr(import_module(f"optbench.{_HOMES[name]}"), name)
