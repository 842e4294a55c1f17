"""Wraps PyTorch's own clipping functions, so that they are recorded with no change to the job."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WATCHES: "weakref.WeakSet[Any]" = weakref.WeakSet()
# In place of a norm's type, for a call that limits each element.
EACH_ELEMENT = object()


def listen(watch: Any) -> None:
    """Shows PyTorch's clipping calls to `watch`, a ClipWatch, for as long as its recorder lives."""
    patch()
    _WATCHES.add(watch)


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _watched(
    clip: Callable[..., Any], params: list[Tensor], limit: Any, norm: Any, norm_type: Any
) -> Any:
    """Runs `clip` under every watch. It walks its parameters once, so it can be given a list."""
    calls = [(watch, watch.begin_unwrapped(params, limit, norm_type)) for watch in list(_WATCHES)]
    result = clip(params)
    for watch, call in calls:
        watch.see_norm(params, norm)
        if call is not None:
            watch.finish(call, norm)
    return result


def _scaling(
    scale: Callable[..., Any], norm_type: Callable[[list[Tensor]], Any]
) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scaled(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        def clip(params: Any) -> Any:
            return scale(params, max_norm, total_norm, *args, **kwargs)

        if torch.compiler.is_compiling():
            return clip(parameters)
        params = _listed(parameters)
        return _watched(clip, params, max_norm, total_norm, norm_type(params))

    return scaled


@functools.cache
def patch() -> None:
    """clip_grad_norm_ looks up its two halves at each call, so wrapping those sees it under any
    name that a job has imported. PyTorch before 2.6 has no such halves, and is left alone."""
    utils, module = torch.nn.utils, torch.nn.utils.clip_grad
    if not hasattr(module, "_clip_grads_with_norm_"):
        return
    measure, clamp = module._get_total_norm, utils.clip_grad_value_
    last: dict[str, Any] = {"type": None, "ids": []}  # of the last norm that was taken

    @functools.wraps(measure)
    def measured(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            tensors = _listed(tensors)
            last.update(type=norm_type, ids=list(map(id, tensors)))
        return measure(tensors, norm_type, *args, **kwargs)

    def type_if_measured(params: list[Tensor]) -> Any:
        """A norm that a job passes in is known only if it has just taken it, of these gradients."""
        ids = [id(param.grad) for param in params if param.grad is not None]
        return last["type"] if ids == last["ids"] else None

    @functools.wraps(clamp)
    def clamped(parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        def clip(params: Any) -> Any:
            return clamp(params, clip_value, *args, **kwargs)

        if torch.compiler.is_compiling():
            return clip(parameters)
        return _watched(clip, _listed(parameters), clip_value, None, EACH_ELEMENT)

    module._get_total_norm = utils.get_total_norm = measured
    module._clip_grads_with_norm_ = _scaling(module._clip_grads_with_norm_, lambda _: last["type"])
    utils.clip_grads_with_norm_ = _scaling(utils.clip_grads_with_norm_, type_if_measured)
    module.clip_grad_value_ = utils.clip_grad_value_ = clamped
