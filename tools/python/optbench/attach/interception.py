"""Shows each optimizer to listeners when it is made, and lets them stand around its steps.

Only classes are changed, as PyTorch itself does. A method that was put on a new optimizer would be
copied by any wrapper that shares the optimizer's __dict__, and would hide that wrapper's own.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

Around = Callable[..., Any]


class Listener(Protocol):
    def see_optimizer(self, optimizer: Any) -> None:
        """Is called at least once for each optimizer. Must not raise."""

    def around_step(self, optimizer: Any) -> Around | None:
        """What to call in place of a step, with that step and its arguments. Must not raise."""


LISTENERS: list[Listener] = []


def listen(listener: Listener) -> None:
    _patch_constructors()
    LISTENERS.append(listener)


def _arounds(optimizer: Any) -> list[Around]:
    return [around for listener in LISTENERS if (around := listener.around_step(optimizer))]


def intercept_steps(kind: type[Any]) -> None:
    original = kind.step
    if getattr(original, "intercepted_by", None) is original:
        return
    arounds = torch.compiler.disable(_arounds)

    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, optimizer)
        for around in arounds(optimizer):
            call = functools.partial(around, call)
        return call(*args, **kwargs)

    uncompiled: Any = torch.compiler.disable(step, recursive=False)
    wrapper: Any = functools.wraps(original)(uncompiled)
    wrapper.intercepted_by = wrapper
    kind.step = wrapper


def _showing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            for listener in LISTENERS:
                listener.see_optimizer(optimizer)

    return method


@functools.cache
def _patch_constructors() -> None:
    """An optimizer that is unpickled or copied gets only __setstate__."""
    for name in ("__init__", "__setstate__"):
        setattr(Optimizer, name, _showing(getattr(Optimizer, name)))
