"""Records an optimizer's steps, for `optbench check`, `optbench diff` and `optbench run --grads`.

optbench.record(optimizer, model, "trace/", steps=[1, 2, 3, 300, 301])
"""

from optbench.adapters.described import describe
from optbench.adapters.lookup import UnknownOptimizerError
from optbench.recorder import Recorder, record

__all__ = ["Recorder", "UnknownOptimizerError", "describe", "record"]
