"""Sees each backward pass begin, however the job starts it.

Forward hooks would show a step earlier, but torch.compile traces them, and the job would then be
compiled differently, with other bits.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.autograd import Variable


class Listener(Protocol):
    def see_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        """A pass is about to start from `roots`, whose gradients are `seeds`. Must not raise."""


_LISTENERS: "list[weakref.ref[Listener]]" = []
_not_accumulating: list[None] = []  # an entry for each autograd.grad that is under way


def listen(listener: Listener) -> None:
    """Shows the passes to `listener` for as long as it lives."""
    _replace_engine()
    _LISTENERS.append(weakref.ref(listener))


def is_accumulating() -> bool:
    """False within autograd.grad, which fires a parameter's hooks and leaves its gradient alone."""
    return not _not_accumulating


def _announce(roots: Sequence[Any], seeds: Sequence[Any]) -> None:
    # Reentrant checkpointing starts passes within a pass, and they are parts of that one.
    if torch._C._current_graph_task_id() != -1:
        return
    _LISTENERS[:] = [reference for reference in _LISTENERS if reference() is not None]
    # A listener may add others, and they see this pass too.
    for reference in _LISTENERS:
        if listener := reference():
            listener.see_backward(roots, seeds)


@functools.cache
def _replace_engine() -> None:
    """Every way to start a pass ends in the engine's run_backward, Megatron's own included."""
    announce = torch.compiler.disable(_announce)
    run = Variable._execution_engine.run_backward

    def run_backward(_engine: Any, tensors: Any, grad_tensors: Any, *args: Any, **kw: Any) -> Any:
        if kw.get("accumulate_grad"):
            announce(tensors, grad_tensors)
            return run(tensors, grad_tensors, *args, **kw)
        _not_accumulating.append(None)
        try:
            return run(tensors, grad_tensors, *args, **kw)
        finally:
            _not_accumulating.pop()

    methods = {"run_backward": torch.compiler.disable(run_backward, recursive=False)}
    Variable._execution_engine = type("Engine", (torch._C._ImperativeEngine,), methods)()
