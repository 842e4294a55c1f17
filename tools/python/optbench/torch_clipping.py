"""Wraps PyTorch's own clipping functions, so that they are recorded with no change to the job."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WATCHES: "weakref.WeakSet[Any]" = weakref.WeakSet()


def listen(watch: Any) -> None:
    """Shows PyTorch's clipping calls to `watch`, a ClipWatch, for as long as its recorder lives."""
    _patch()
    _WATCHES.add(watch)


def _watched(
    clip: Callable[..., Any], parameters: Any, limit: Any, norm: Any, norm_type: Any
) -> Any:
    """Runs `clip` under every watch. It walks its parameters once, so it can be given a list."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    calls = [(watch, watch.begin_unwrapped(params, limit, norm_type)) for watch in list(_WATCHES)]
    result = clip(params)
    for watch, call in calls:
        watch.see_norm(params, norm)
        if call is not None:
            watch.finish(call, norm)
    return result


def _scaling(scale: Callable[..., Any], norm_type: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scaled(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        def clip(params: Any) -> Any:
            return scale(params, max_norm, total_norm, *args, **kwargs)

        if torch.compiler.is_compiling():
            return clip(parameters)
        return _watched(clip, parameters, max_norm, total_norm, norm_type())

    return scaled


@functools.cache
def _patch() -> None:
    """clip_grad_norm_ looks up its two halves at each call, so wrapping those sees it under any
    name that a job has imported. PyTorch before 2.6 has no such halves, and is left alone. For
    clip_grads_with_norm_ and clip_grad_value_ no norm is known, so only their timing is judged."""
    utils, module = torch.nn.utils, torch.nn.utils.clip_grad
    if not hasattr(module, "_clip_grads_with_norm_"):
        return
    measure, clamp, last_type = module._get_total_norm, utils.clip_grad_value_, [2.0]

    def measured(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            last_type[0] = norm_type
        return measure(tensors, norm_type, *args, **kwargs)

    @functools.wraps(clamp)
    def clamped(parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        def clip(params: Any) -> Any:
            return clamp(params, clip_value, *args, **kwargs)

        if torch.compiler.is_compiling():
            return clip(parameters)
        return _watched(clip, parameters, clip_value, None, None)

    module._get_total_norm = measured
    module._clip_grads_with_norm_ = _scaling(module._clip_grads_with_norm_, lambda: last_type[0])
    utils.clip_grads_with_norm_ = _scaling(utils.clip_grads_with_norm_, lambda: None)
    utils.clip_grad_value_ = clamped
