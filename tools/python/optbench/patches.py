"""Wraps methods of single objects, and undoes that."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch


class Patches:
    def __init__(self) -> None:
        self.is_active = True

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and then its arguments. torch.compile passes over it, but not
        over what it calls."""
        original = getattr(owner, name)
        uncompiled = torch.compiler.disable(around, recursive=False)

        def method(caller: Any, *args: Any, **kwargs: Any) -> Any:
            if caller is not owner:  # a deep copy of it
                return getattr(type(caller), name)(caller, *args, **kwargs)
            if not self.is_active:
                return original(*args, **kwargs)
            return uncompiled(original, *args, **kwargs)

        # A scheduler expects a bound method, and looks for its own mark on it.
        wrapper = functools.wraps(original)(method)
        setattr(owner, name, types.MethodType(wrapper, owner))

    def undo(self) -> None:
        """The wrappers stay, idle, since others may have been put around them."""
        self.is_active = False
