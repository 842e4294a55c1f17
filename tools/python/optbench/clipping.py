"""Sees the calls that clip an optimizer's gradients, and what each was given."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optbench import torch_clipping
from optbench.other_optimizers import is_held_by_any
from optbench.placement import is_dtensor, local_gradient
from optbench.trainee import Trainee
from optbench.whole_tensor import error_of_torch_norm, sum_of_squares

# Jobs pass a limit as large as this, or infinity, only to learn the norm.
NO_LIMIT = 1e6
# A limit below this share of the loss scale has not been multiplied by that scale.
LEAST_SCALED_LIMIT = 1e-3
MOST_CALLS_KEPT = 256


def _gradient_sums(params: Iterable[Tensor]) -> dict[int, float]:
    with_grads = (param for param in params if param.grad is not None)
    return {id(param): sum_of_squares(local_gradient(param.grad, param)) for param in with_grads}


@dataclass
class Clipping:
    """One call to a clipping function, with the gradients' sums of squares around it."""

    max_norm: float
    carried_scale: float  # the loss scale in the gradients at that time
    is_l2: bool
    is_wrapped: bool  # the user wrapped the function, declaring it this optimizer's only clipping
    params: list[Tensor] = field(default_factory=list)
    sums: dict[int, float] = field(default_factory=dict)  # before the call, by parameter id
    results: dict[int, float] = field(default_factory=dict)  # after it
    # How far PyTorch's own norm takes each of `sums` from its value.
    errors: dict[int, float] = field(default_factory=dict)
    unscaled_by: float = 1  # the loss scale that the call removed
    clamps: bool = False  # it limits each element, and not a norm
    is_dealt: bool = False  # other ranks update some of its tensors, and count them in the norm
    # If the call is on the model, while the optimizer has masters: their gradients' sums before it.
    of_masters: dict[int, float] = field(default_factory=dict)
    norm: float | None = None
    precedes_backward: bool = False
    is_added_to: bool = False  # a later backward pass accumulated into the clipped gradient
    hooks: list[Any] = field(default_factory=list)

    def take_sums(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.grad is not None and id(param) not in self.sums:
                grad = local_gradient(param.grad, param)
                self.sums[id(param)] = sum_of_squares(grad)
                self.errors[id(param)] = error_of_torch_norm(grad, self.sums[id(param)])

    def finish(self, norm: Any) -> None:
        given = set(map(id, self.params))
        self.sums = {key: value for key, value in self.sums.items() if key in given}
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
        # Only its id, so that zero_grad still frees the gradient. A new one that gets the same id
        # has a lower version.
        grad, version = (id(clipped), clipped._version) if clipped is not None else (None, 0)

        def see(param: Tensor) -> None:
            # Zeroing in place would be a second write, beside the backward pass's own.
            if id(param.grad) == grad and not self.precedes_backward:
                self.is_added_to = getattr(param.grad, "_version", None) == version + 1
            self.precedes_backward = True

        return torch.compiler.disable(see)

    def release(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def is_of_skipped_step(self) -> bool:
        """Whether the job seems to have skipped its step because the norm was not finite."""
        return self.precedes_backward and not math.isfinite(sum(self.sums.values()))

    def is_shared_beyond(self, sums: dict[int, float]) -> bool:
        """Whether it clips those gradients together with other optimizers', as Muon's with Adam's.
        Only this rank's sums of the others are known, so those must be whole."""
        others = [p for p in self.params if id(p) in self.sums and id(p) not in sums]
        return (
            sums.keys() < self.sums.keys() == self.results.keys()
            and math.isfinite(sum(self.sums.values()) + sum(self.results.values()))
            and not self.is_dealt
            and not any(map(is_dtensor, others))
        )

    def is_final(self) -> bool:
        return bool(self.sums) and not self.precedes_backward


def norm_error(errors: dict[int, float], sums: dict[int, float]) -> float:
    """The signed relative error of a norm, from the errors of its tensors' sums of squares."""
    error = sum(errors[key] for key in sums)
    return math.sqrt(max(1 + error / sum(sums.values()), 0)) - 1 if error else 0


def described(
    calls: list[Clipping], sums: dict[int, float], carried_scale: float
) -> dict[str, Any]:
    """The clipping metadata of a step whose gradients have the sums of squares `sums`. Its key
    "unclipped" has the sums from before the clipping, under the same loss scale."""
    # A step with no gradients leaves nothing to clip.
    calls = [call for call in calls if sums and not call.is_of_skipped_step()]
    for call in calls:
        if call.of_masters == sums and call.results != call.sums:
            facts = {"tensors": len(call.params), "gradients": len(call.sums)}
            return {"clipping": facts | {"after_copy": True}}
    calls = [call for call in calls if not call.of_masters]
    # An unwrapped call on a whole model may have been made for another optimizer's step.
    calls = [c for c in calls if c.is_wrapped or c.is_final() or c.sums.keys() <= sums.keys()]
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
        for scaled in (c for c in final if c.max_norm < LEAST_SCALED_LIMIT * c.carried_scale):
            if scaled.carried_scale > 1 and not scaled.sums.keys().isdisjoint(sums):
                facts = {"tensors": len(scaled.params), "gradients": len(scaled.sums)}
                return {"clipping": facts | {"scaled": True}}
        return {"warnings": [f"the norm and clipping not checked: {obstacle}"]}
    unit = call.carried_scale / carried_scale
    metadata: dict[str, Any] = {
        "max_norm": repr(call.max_norm),
        "unclipped": {key: value / unit**2 for key, value in call.sums.items()},
        "norm_error": norm_error(call.errors, call.sums),
    }
    if others := call.sums.keys() - sums.keys():
        metadata["others_sumsq"] = {
            "grad_sumsq": sum(call.sums[key] for key in others) / unit**2,
            "clipped_sumsq": sum(call.results[key] for key in others) / unit**2,
        }
    return metadata | ({} if call.norm is None else {"grad_norm": repr(call.norm)})


def clamps_of(calls: list[Clipping]) -> dict[int, float]:
    """By parameter id: the limit that its gradient's elements were clamped to."""
    clamps = [call for call in calls if call.clamps and call.is_final()]
    return {key: call.max_norm for call in clamps for key in call.sums}


def factors_of(calls: list[Clipping]) -> dict[int, float]:
    """By parameter id: what the calls after the last backward pass multiplied its gradient by."""
    factors: dict[int, float] = {}
    for call in calls:
        for key, before in call.sums.items() if call.is_final() and not call.clamps else ():
            if 0 < before < math.inf and key in call.results:
                factor = math.sqrt(call.results[key] / before) * call.unscaled_by
                factors[key] = factors.get(key, 1) * factor
    return factors


def _obstacle(call: Clipping, sums: dict[int, float], carried_scale: float) -> str | None:
    if not call.is_l2:
        return "the call does not show that it clips by their L2 norm"
    if call.sums.keys() != sums.keys() and not call.is_shared_beyond(sums):
        return "they cover other gradients than the step's"
    if call.is_wrapped:
        return None
    # The remaining tests are for a call that the user did not wrap: it may be one of several.
    if call.carried_scale > 1 and call.max_norm > 100:
        return "max_norm may have been multiplied by the loss scale"
    clipped = sum(call.results.get(key, 0) for key in sums) / call.carried_scale**2
    used = sum(sums.values()) / carried_scale**2
    tolerance = 1e-12 if call.carried_scale == carried_scale else 0.02
    # NaN on one side alone is a change too.
    if math.isnan(used) != math.isnan(clipped) or abs(used - clipped) > tolerance * clipped:
        return "the gradients were changed after they were clipped"
    return None


class ClipWatch:
    """Collects the clipping calls on one optimizer's gradients since its last step.

    with_masters:    has, as keys, the ids of the weights for which the job keeps its own masters.
    scale_if_chosen: the loss scale that the gradients carry; None on a step that is not recorded.
    on_skip:         is called for a step that the job left out, since its norm was not finite.
    guarded:         wraps a function so that its failure cannot reach the job.
    """

    def __init__(
        self,
        trainee: Trainee,
        with_masters: Mapping[int, object],
        scale_if_chosen: Callable[[], float | None],
        on_skip: Callable[[], None],
        guarded: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        self.calls: list[Clipping] = []
        self.trainee, self.scale_if_chosen = trainee, scale_if_chosen
        self.with_masters = with_masters
        self.is_in_wrapper = False
        self.begin_wrapped = guarded(self._begin_wrapped)
        self.begin_unwrapped = guarded(self._begin_unwrapped)
        self.take_sums = guarded(Clipping.take_sums)
        self.finish = guarded(self._finish)
        self.see_norm = guarded(self._see_norm)
        self.on_skip = on_skip
        self.last_norm: tuple[int, Any] | None = None  # (id of the first tensor, norm)
        torch_clipping.listen(self)

    def take(self) -> list[Clipping]:
        calls, self.calls, self.last_norm = self.calls, [], None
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
                # Pass an iterator on as one: a list would hide a bug that walks it twice.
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
        return [param for _, param in self.trainee.adapter.parameters()]

    def _begin(self, max_norm: Any, norm_type: Any, is_wrapped: bool) -> Clipping | None:
        scale = self.scale_if_chosen()
        if not scale:
            return None
        is_l2 = isinstance(norm_type, int | float | Tensor) and float(norm_type) == 2
        clamps = norm_type is torch_clipping.EACH_ELEMENT
        is_dealt = self.trainee.parallelism.deals_out_tensors
        return Clipping(float(max_norm), scale, is_l2, is_wrapped, clamps=clamps, is_dealt=is_dealt)

    def _begin_wrapped(self, parameters: Any, max_norm: Any, norm_type: Any) -> Clipping | None:
        self._look_for_skip(self._own()[:1] if self.last_norm else [])
        call = self._begin(max_norm, norm_type, True)
        if call is None:
            return None
        # An iterator's tensors are known only as the function walks it, and may be unscaled by
        # then. So the sums start from the optimizer's own, which also covers a function that never
        # walks it.
        given = [parameters] if isinstance(parameters, Tensor) else parameters
        call.params = self._own() if isinstance(given, Iterator) else list(given)
        call.take_sums(call.params)
        return call

    def _begin_unwrapped(
        self, params: list[Tensor], max_norm: Any, norm_type: Any
    ) -> Clipping | None:
        self._look_for_skip(params)
        call = None if self.is_in_wrapper else self._begin(max_norm, norm_type, False)
        if call is None:
            return None
        own = self._own()
        is_whole = self.trainee.parallelism.shows_whole_gradient(own)
        if is_whole and not self.with_masters.keys().isdisjoint(map(id, params)):
            call.of_masters = _gradient_sums(own)
        # A call on tensors that have no gradient and no optimizer could be meant for any optimizer.
        if not is_whole or (
            not call.of_masters
            and set(map(id, own)).isdisjoint(map(id, params))
            and (any(param.grad is not None for param in params) or is_held_by_any(params))
        ):
            return None
        call.params = list(params)
        call.take_sums(params)
        return call

    def _finish(self, call: Clipping, norm: Any) -> None:
        call.finish(norm)
        call.unscaled_by = call.carried_scale / (self.scale_if_chosen() or call.carried_scale)
        self.calls.append(call)
        if len(self.calls) > MOST_CALLS_KEPT:
            self.calls.pop(0).release()

    def _see_norm(self, params: list[Tensor], norm: Any) -> None:
        if params and isinstance(norm, Tensor) and not is_dtensor(norm):
            self.last_norm = (id(params[0]), norm)

    def _look_for_skip(self, params: list[Tensor]) -> None:
        """Reports a skip if the last norm was not finite and no step has followed it. Only then is
        the norm read, since that waits for the GPU."""
        if not params or self.last_norm is None or self.last_norm[0] != id(params[0]):
            return
        is_ours = not set(map(id, self._own())).isdisjoint(map(id, params))
        if is_ours and not self.is_in_wrapper and not self.last_norm[1].isfinite():
            self.take()
            self.on_skip()
