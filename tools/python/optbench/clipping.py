"""Sees the calls that clip an optimizer's gradients, and what each was given."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.placement import is_dtensor, local_gradient, rank_and_world
from optbench.whole_tensor import sum_of_squares

# Jobs pass a limit as large as this, or infinity, only to learn the norm.
NO_LIMIT = 1e6


def _gradient_sums(params: Iterable[Tensor]) -> dict[int, float]:
    with_grads = (param for param in params if param.grad is not None)
    return {id(param): sum_of_squares(local_gradient(param.grad, param)) for param in with_grads}


@dataclass
class Clipping:
    """One call."""

    max_norm: float
    carried_scale: float  # the loss scale in the gradients at that time
    is_l2: bool
    is_wrapped: bool  # by the user, who thereby says that it is this optimizer's whole clipping
    params: list[Tensor] = field(default_factory=list)
    sums: dict[int, float] = field(default_factory=dict)  # of the squares before it, by id
    results: dict[int, float] = field(default_factory=dict)  # and after it, if it is not wrapped
    norm: float | None = None
    precedes_backward: bool = False
    is_added_to: bool = False  # by that backward pass, since the gradient was not cleared first
    hooks: list[Any] = field(default_factory=list)

    def take_sums(self, params: Iterable[Tensor]) -> None:
        self.sums |= _gradient_sums(param for param in params if id(param) not in self.sums)

    def finish(self, norm: Any) -> None:
        given = set(map(id, self.params))
        self.sums = {key: value for key, value in self.sums.items() if key in given}
        if not self.is_wrapped:
            self.results = _gradient_sums(self.params)
        # Reading a DTensor's norm is collective, so it is left out unless the user asked for it.
        if norm is not None and self.is_l2 and (self.is_wrapped or not is_dtensor(norm)):
            self.norm = float(norm.full_tensor() if is_dtensor(norm) else norm)
        self.hooks = [
            param.register_post_accumulate_grad_hook(self._backward_hook(param.grad))
            for param in self.params
            if param.requires_grad and param.is_leaf
        ]

    def _backward_hook(self, clipped: Tensor | None) -> Any:
        # A weak reference, so that zero_grad still frees the gradient.
        grad, version = (
            (weakref.ref(clipped), clipped._version) if clipped is not None else (None, 0)
        )

        def see(param: Tensor) -> None:
            # Zeroing in place would be a second write, beside the backward pass's own.
            if grad and param.grad is grad() and not self.precedes_backward:
                self.is_added_to = param.grad._version == version + 1
            self.precedes_backward = True

        return torch.compiler.disable(see)

    def release(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def is_of_skipped_step(self) -> bool:
        """A job may leave out its step, with no word to us, for a norm that is not finite."""
        return self.precedes_backward and not math.isfinite(sum(self.sums.values()))

    def is_final(self) -> bool:
        return bool(self.sums) and not self.precedes_backward


def described(
    calls: list[Clipping], sums: dict[int, float], carried_scale: float
) -> dict[str, Any]:
    """The metadata of a step whose gradients have these sums of squares. `unclipped` has the sums
    from before the clipping, in the same units."""
    calls = [call for call in calls if not call.is_of_skipped_step()]
    limiting = [call for call in calls if call.max_norm < NO_LIMIT]
    early = [call for call in limiting if call.is_added_to]
    if early or (limiting and not any(call.is_final() for call in limiting)):
        last = (early or limiting)[-1]
        facts = {"tensors": len(last.params), "gradients": len(last.sums)}
        return {"clipping": facts | {"before_backward": last.precedes_backward}}
    final = [call for call in limiting or calls if call.is_final()]
    if not final:
        return {}
    call = final[-1]
    if obstacle := _obstacle(call, sums, carried_scale):
        return {"warnings": [f"the norm and clipping not checked: {obstacle}"]}
    unit = call.carried_scale / carried_scale
    metadata = {
        "max_norm": repr(call.max_norm),
        "unclipped": {key: value / unit**2 for key, value in call.sums.items()},
    }
    return metadata | ({} if call.norm is None else {"grad_norm": repr(call.norm)})


def _obstacle(call: Clipping, sums: dict[int, float], carried_scale: float) -> str | None:
    if not call.is_l2:
        return "there is no L2 norm"
    if call.sums.keys() != sums.keys():
        return "they cover other gradients than the step's"
    if call.is_wrapped:
        return None
    # What follows is for a call that nobody pointed out, and that may be one stage among several.
    if call.carried_scale > 1 and call.max_norm > 100:
        return "max_norm may have been multiplied by the loss scale"
    clipped = sum(call.results.values()) / call.carried_scale**2
    used = sum(sums.values()) / carried_scale**2
    if abs(used - clipped) > (1e-12 if call.carried_scale == carried_scale else 0.02) * clipped:
        return "the gradients were changed after they were clipped"
    return None


class ClipWatch:
    """One optimizer's calls since its last step.

    replicas:        the ranks that hold the same plain tensors.
    scale_if_chosen: the loss scale that the gradients carry; None on a step that is not recorded.
    guarded:         wraps a function so that its failure cannot reach the job.
    """

    def __init__(
        self,
        adapter: Adapter,
        replicas: list[int],
        scale_if_chosen: Callable[[], float | None],
        guarded: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        self.calls: list[Clipping] = []
        self.adapter, self.replicas, self.scale_if_chosen = adapter, replicas, scale_if_chosen
        self.is_in_wrapper = False
        self.begin_wrapped = guarded(self._begin_wrapped)
        self.begin_unwrapped = guarded(self._begin_unwrapped)
        self.take_sums = guarded(Clipping.take_sums)
        self.finish = guarded(self._finish)
        _patch_torch()
        _WATCHES.add(self)

    def take(self) -> list[Clipping]:
        calls, self.calls = self.calls, []
        for call in calls:
            call.release()
        return calls

    def wrapped(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            norm_type = kwargs.get("norm_type", args[0] if args else 2)
            call = self.begin_wrapped(parameters, max_norm, norm_type)
            if call is None:
                return clip(parameters, max_norm, *args, **kwargs)
            if isinstance(parameters, Iterator):
                # It stays an iterator: a list would mend a function that walks it twice.
                parameters = self._passing_on(parameters, call)
            self.is_in_wrapper = True
            try:
                norm = clip(parameters, max_norm, *args, **kwargs)
            finally:
                self.is_in_wrapper = False
            self.finish(call, norm)
            return norm

        return recorded

    def _passing_on(self, parameters: Iterator[Tensor], call: Clipping) -> Iterator[Tensor]:
        call.params = []
        for param in parameters:
            call.params.append(param)
            self.take_sums(call, [param])
            yield param

    def _own(self) -> list[Tensor]:
        return [param for _, param in self.adapter.parameters()]

    def _begin(self, max_norm: Any, norm_type: Any, is_wrapped: bool) -> Clipping | None:
        scale = self.scale_if_chosen()
        if not scale:
            return None
        is_l2 = isinstance(norm_type, int | float | Tensor) and float(norm_type) == 2
        return Clipping(float(max_norm), scale, is_l2, is_wrapped)

    def _begin_wrapped(self, parameters: Any, max_norm: Any, norm_type: Any) -> Clipping | None:
        call = self._begin(max_norm, norm_type, True)
        if call is None:
            return None
        # An iterator's tensors are known only as the function walks it, by when that may have
        # unscaled them. And a function that never walks it is taken to clip the optimizer's.
        given = [parameters] if isinstance(parameters, Tensor) else parameters
        call.params = self._own() if isinstance(given, Iterator) else list(given)
        call.take_sums(call.params)
        return call

    def _begin_unwrapped(
        self, params: list[Tensor], max_norm: Any, norm_type: Any
    ) -> Clipping | None:
        call = None if self.is_in_wrapper else self._begin(max_norm, norm_type, False)
        if call is None:
            return None
        own = self._own()
        # Of tensors that the ranks split by hand, PyTorch's clipping sees only this rank's part.
        is_whole = len(self.replicas) == rank_and_world()[1] or all(map(is_dtensor, own))
        # A call on no tensors could have been meant for any optimizer.
        if not is_whole or (params and set(map(id, own)).isdisjoint(map(id, params))):
            return None
        call.params = list(params)
        call.take_sums(params)
        return call

    def _finish(self, call: Clipping, norm: Any) -> None:
        call.finish(norm)
        self.calls.append(call)


_WATCHES: "weakref.WeakSet[ClipWatch]" = weakref.WeakSet()


@functools.cache
def _patch_torch() -> None:
    """clip_grad_norm_ looks its two halves up at each call, so wrapping those sees it under any
    name that a job has imported. PyTorch before 2.6 has no such halves, and is left alone."""
    module = torch.nn.utils.clip_grad
    if not hasattr(module, "_clip_grads_with_norm_"):
        return
    measure, scale = module._get_total_norm, module._clip_grads_with_norm_
    last_type = [2.0]

    def measured(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            last_type[0] = norm_type
        return measure(tensors, norm_type, *args, **kwargs)

    def scaled(parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(parameters, list):
            return scale(parameters, max_norm, total_norm, *args, **kwargs)
        calls = [(w, w.begin_unwrapped(parameters, max_norm, last_type[0])) for w in list(_WATCHES)]
        result = scale(parameters, max_norm, total_norm, *args, **kwargs)
        for watch, call in calls:
            if call is not None:
                watch.finish(call, total_norm)
        return result

    module._get_total_norm, module._clip_grads_with_norm_ = measured, scaled
