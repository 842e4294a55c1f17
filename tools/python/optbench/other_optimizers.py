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
from optbench.live_objects import live_instances
from optbench.placement import local

_STEPPED: "weakref.WeakSet[Any]" = weakref.WeakSet()
_RECORDED: "weakref.WeakSet[Adapter]" = weakref.WeakSet()
_SUCCESSIONS: list["Succession"] = []
_steps = [0]
_LAST_STEPS: "weakref.WeakKeyDictionary[Adapter, int]" = weakref.WeakKeyDictionary()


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


def note_step(adapter: Adapter) -> None:
    """A recorded optimizer's. PyTorch's hook sees neither a compiled step nor a skipped one."""
    _steps[0] += 1
    _LAST_STEPS[adapter] = _steps[0]


def stepped_since(adapter: Adapter) -> set[int]:
    """The ids of the tensors that other recorded optimizers have stepped since this one did."""
    last = _LAST_STEPS.get(adapter, _steps[0])
    others = [other for other, step in list(_LAST_STEPS.items()) if step > last]
    return {
        id(param)
        for other in others
        if other.optimizer is not adapter.optimizer
        for _, param in other.parameters()
    }


def is_held_by_any(params: list[Tensor]) -> bool:
    """Whether some optimizer has one of the tensors, even one that has yet to step."""
    optimizers = live_instances("torch.optim.Optimizer")
    held = {
        id(p) for other in optimizers if "param_groups" in vars(other) for p in _params_of(other)
    }
    return not held.isdisjoint(map(id, params))


def stepped_elsewhere(own: set[int]) -> set[int]:
    """The ids of the parameters that any optimizer has stepped, other than those in `own`."""
    ids = {id(param) for optimizer in list(_STEPPED) for param in _params_of(optimizer)}
    ids |= {id(param) for adapter in list(_LAST_STEPS) for _, param in adapter.parameters()}
    return ids - own


class Succession:
    """Logs an unrecorded optimizer that steps a recorded one's tensors. This outlives the recorder,
    which a job drops when it builds a new optimizer, and it keeps no tensor alive."""

    def __init__(self, params: list[Tensor], kind: type, log: JobLog) -> None:
        # By a tensor's id, its storage. A weak reference to the tensor itself would make
        # torch.utils.swap_tensors refuse it, and so break model.to on a DTensor.
        self.params = weakref.WeakValueDictionary(
            {id(param): local(param).untyped_storage() for param in params}
        )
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
    _steps[0] += 1
    # This hook sees every class of optimizer, and ignores one that is unlike torch.optim's.
    with contextlib.suppress(Exception):
        if optimizer not in _STEPPED:
            _STEPPED.add(optimizer)
            for succession in [] if _is_recorded(optimizer) else _SUCCESSIONS:
                succession.meet(optimizer)


@functools.cache
def _listen() -> None:
    register_optimizer_step_post_hook(_after_step)
