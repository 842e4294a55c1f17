"""Notices the optimizers in the process that are not recorded, when each first steps."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from optbench.adapters.adapter import Adapter
from optbench.job_log import JobLog

_STEPPED: "weakref.WeakSet[Any]" = weakref.WeakSet()
_RECORDED: "weakref.WeakSet[Adapter]" = weakref.WeakSet()
_SUCCESSIONS: list["Succession"] = []
_steps = [0]


def _params_of(optimizer: Any) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def _is_recorded(optimizer: Any) -> bool:
    """Whether `optimizer` is recorded, or wraps or is wrapped by one that is: they share groups."""
    recorded = {id(group) for adapter in list(_RECORDED) for group in adapter.groups()}
    return any(id(group) in recorded for group in optimizer.param_groups)


def note_recorded(adapter: Adapter) -> None:
    _listen()
    _RECORDED.add(adapter)


def steps_so_far() -> int:
    """A number that changes whenever any optimizer steps."""
    return _steps[0]


def note_step() -> None:
    """For a step that PyTorch's hook does not see: a compiled one, or one that a scaler skips."""
    _steps[0] += 1


def stepped_elsewhere(own: set[int]) -> set[int]:
    """The ids of the parameters that any optimizer has stepped, other than those in `own`."""
    ids = {id(param) for optimizer in list(_STEPPED) for param in _params_of(optimizer)}
    return ids - own


class Succession:
    """Logs an unrecorded optimizer that steps a recorded one's tensors. This outlives the recorder,
    which a job drops when it builds a new optimizer, and it keeps no tensor alive."""

    def __init__(self, params: list[Tensor], kind: type, log: JobLog) -> None:
        self.params = weakref.WeakValueDictionary({id(param): param for param in params})
        self.kind = kind
        self.log = log
        _SUCCESSIONS[:] = [*(other for other in _SUCCESSIONS if other.params), self]

    def end(self) -> None:
        self.params.clear()

    def meet(self, optimizer: Any) -> None:
        theirs = {id(param) for param in _params_of(optimizer)}
        if theirs.isdisjoint(self.params):
            return
        counts = [int(state.get("step", 0)) for state in optimizer.state.values()]
        self.log.add_event(
            "other optimizer",
            name=type(optimizer).__name__,
            is_alike=type(optimizer) is self.kind and theirs == set(self.params),
            count=max(counts, default=0),
        )


def _after_step(optimizer: Any, *_call: Any) -> None:
    if torch.compiler.is_compiling():
        return
    note_step()
    # This hook sees every class of optimizer, and ignores one that is unlike torch.optim's.
    with contextlib.suppress(Exception):
        if optimizer not in _STEPPED:
            _STEPPED.add(optimizer)
            for succession in [] if _is_recorded(optimizer) else _SUCCESSIONS:
                succession.meet(optimizer)


@functools.cache
def _listen() -> None:
    register_optimizer_step_post_hook(_after_step)
