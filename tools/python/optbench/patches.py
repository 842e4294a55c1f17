"""Wraps methods of individual objects, and can switch the wrappers off again."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch


class Patches:
    def __init__(self) -> None:
        self.is_active = True

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replaces a method with `around`, which gets the original method and then its arguments.
        torch.compile skips `around`, but still compiles what it calls."""
        original = getattr(owner, name)
        uncompiled = torch.compiler.disable(around, recursive=False)

        def method(caller: Any, *args: Any, **kwargs: Any) -> Any:
            if caller is not owner:  # a deep copy of the owner
                return getattr(type(caller), name)(caller, *args, **kwargs)
            if not self.is_active:
                return original(*args, **kwargs)
            return uncompiled(original, *args, **kwargs)

        # A scheduler expects a bound method, and looks for its own mark on it.
        wrapper = functools.wraps(original)(method)
        setattr(owner, name, types.MethodType(wrapper, owner))

    def undo(self) -> None:
        """Switches the wrappers off but leaves them in place: others may have wrapped them."""
        self.is_active = False
