"""Hooks a step at three points: its beginning, when its gradients are final, and its end."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter, Outcome
from optbench.patches import Patches

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A scaler may outlive many models, and must keep none of them alive."""
    reference = weakref.WeakMethod(method)

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        alive = reference()
        return alive(original, *args, **kwargs) if alive else original(*args, **kwargs)

    return around


class Follower:
    """For each attempted step, calls `on_inputs` at least once, with the tensors whose gradients
    are final, or None for all. Then it calls `on_end` with a function that gives the outcome, or
    with None if the step raised an exception. `on_unscaled` gets the optimizer that was passed to
    the GradScaler's unscale_."""

    def __init__(
        self,
        adapter: Adapter,
        scaler: Any,
        on_inputs: Callable[[list[Tensor] | None], None],
        on_unscaled: Callable[[Any], None],
        on_end: Callable[[Callable[[], Outcome] | None], None],
        guarded: Callable[..., Any],
    ) -> None:
        self.adapter = adapter
        self.scaler: Any = None
        self.ended = 0  # how many attempted steps have ended
        self.on_inputs = on_inputs
        self.on_unscaled = on_unscaled
        self.on_end = on_end
        self.is_stepping = self.has_inputs = self.is_unscaled = False
        self.hook: Any = None
        self.own_scale: float | Tensor | None = None  # a trainer's, from before the step changes it
        # Under torch.compile the optimizer's step must still be compiled, but not these hooks.
        self.see_inputs = torch.compiler.disable(self._see_inputs)
        self.begin = torch.compiler.disable(self._begin)
        self.end = torch.compiler.disable(self._end)
        self.uncompiled_step = torch.compiler.disable(self._step, recursive=False)
        self.ready = guarded(adapter.ready)
        self.begin_step = guarded(adapter.begin_step)
        self.trainers_scale = guarded(self._trainers_scale)
        self.patches = Patches()
        self.patches.wrap(adapter.optimizer, "step", self._step)
        for inner in adapter.inner_optimizers():
            self.patches.wrap(inner, "step", self._inner_step_of(inner))
        self.around_step = torch.compiler.disable(self._step_if_active, recursive=False)
        if scaler is None:
            _listen_for_scalers()
            _SEEKING_SCALER.add(self)
        elif scaler.is_enabled():
            self.follow_scaler(scaler)

    def follow_scaler(self, scaler: Any) -> None:
        self.scaler = scaler
        self.patches.wrap(scaler, "step", _weakly(self.scaler_step))
        self.patches.wrap(scaler, "unscale_", _weakly(self.unscale_))

    def loss_scale(self) -> float | Tensor:
        """The loss scale, left as a tensor if it is one, so that the caller decides when to wait
        for the GPU."""
        if self.own_scale is not None:
            return self.own_scale
        if self.scaler is not None:
            scale = getattr(self.scaler, "_scale", None)
            return scale if isinstance(scale, Tensor) else self.scaler.get_scale()
        scale = getattr(self.adapter.optimizer, "grad_scale", None)
        return scale if isinstance(scale, Tensor) else 1.0

    def _trainers_scale(self) -> float | Tensor | None:
        scale = self.adapter.loss_scale()
        return scale.detach().clone() if isinstance(scale, Tensor) else scale

    def carried_scale(self) -> float:
        """The loss scale that is in the gradients now: 1 once they have been unscaled."""
        return 1.0 if self.is_unscaled or self.own_scale is not None else float(self.loss_scale())

    def is_ours(self, optimizer: Any) -> bool:
        """Whether `optimizer` is the recorded one, or a wrapper around it."""
        first = next((param for _, param in self.adapter.parameters()), None)
        return any(param is first for group in optimizer.param_groups for param in group["params"])

    def unscale_(self, unscale: Callable[..., Any], optimizer: Any) -> Any:
        result = unscale(optimizer)
        if self.is_ours(optimizer):
            self.is_unscaled = True
            self.on_unscaled(optimizer)
        return result

    def scaler_step(
        self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        ended = self.ended
        result = step(optimizer, *args, **kwargs)
        # A scaler skips an unfused optimizer's step by not calling it, so end the attempt here.
        if self.ended == ended and self.is_ours(optimizer):
            self.end(None, is_whole=True)
        return result

    def _inner_step_of(self, inner: Any) -> Callable[..., Any]:
        def inner_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.see_inputs(again=False, inner=inner)
            return step(*args, **kwargs)

        return inner_step

    def _step_if_active(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.patches.is_active or self.is_stepping:
            return step(*args, **kwargs)
        return self.uncompiled_step(step, *args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_stepping:
            return step(*args, **kwargs)
        result, is_whole = None, False
        try:
            args, kwargs = self.begin(args, kwargs)
            result, is_whole = step(*args, **kwargs), True
        finally:
            self.end(result, is_whole)
        return result

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self.begin_step()
        self.is_stepping, self.own_scale = True, self.trainers_scale()
        optimizer = self.adapter.optimizer
        if callable(kwargs.get("closure")):
            kwargs["closure"] = self._then_see_inputs(kwargs["closure"])
        elif args and callable(args[0]):
            args = (self._then_see_inputs(args[0]), *args[1:])
        elif getattr(optimizer, "_optimizer_step_pre_hooks", None):
            # The user's hooks may still change the gradients, so this one goes last.
            self.hook = optimizer.register_step_pre_hook(lambda *_: self.see_inputs(again=False))
        elif not self.adapter.inner_optimizers():
            self._see_inputs(again=False)
        return args, kwargs

    def _then_see_inputs(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def followed() -> Any:
            loss = closure()
            self.see_inputs(again=True)
            return loss

        return followed

    def _see_inputs(self, again: bool, inner: Any = None) -> None:
        ready = self.ready(inner) if self.is_stepping and inner is not None else None
        if self.is_stepping and (again or ready is not None or not self.has_inputs):
            self.has_inputs = True
            self.on_inputs(ready)

    def _skip(self, result: Any) -> Outcome:
        return dataclasses.replace(self.adapter.outcome(result), skipped=True)

    def _end(self, result: Any, is_whole: bool) -> None:
        try:
            outcome = None
            if is_whole and self.has_inputs:
                outcome = functools.partial(self.adapter.outcome, result)
            elif is_whole:
                self.on_inputs(None)
                outcome = functools.partial(self._skip, result)
            self.on_end(outcome)
        finally:
            self.ended += 1
            self.is_stepping = self.has_inputs = self.is_unscaled = False
            if self.hook is not None:
                self.hook.remove()
                self.hook = None


_SEEKING_SCALER: "weakref.WeakSet[Follower]" = weakref.WeakSet()


def _seeking(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            for follower in list(_SEEKING_SCALER):
                if follower.patches.is_active and follower.is_ours(optimizer):
                    _SEEKING_SCALER.discard(follower)
                    follower.follow_scaler(scaler)
                    call = functools.partial(original, scaler)
                    return around(follower, call, optimizer, *args, **kwargs)
        return original(scaler, optimizer, *args, **kwargs)

    return method


@functools.cache
def _listen_for_scalers() -> None:
    """Follows a GradScaler that the recorder was not given, from its first call on our optimizer.
    Without it, a job whose loss scale has collapsed would look as if it had ended."""
    # The base of all GradScalers, which PyTorch 2.3 moved to torch.amp.
    kind = torch.cuda.amp.GradScaler.__mro__[-2]
    kind.step = _seeking(kind.step, Follower.scaler_step)
    kind.unscale_ = _seeking(kind.unscale_, Follower.unscale_)
