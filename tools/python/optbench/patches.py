"""Wraps methods of single objects, and undoes that."""

import functools
import types
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self.is_active = True

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and then its arguments."""
        original = getattr(owner, name)

        # A scheduler expects a bound method, and looks for its own mark on it.
        @functools.wraps(original)
        def method(_owner: Any, *args: Any, **kwargs: Any) -> Any:
            return (
                around(original, *args, **kwargs) if self.is_active else original(*args, **kwargs)
            )

        setattr(owner, name, types.MethodType(method, owner))

    def undo(self) -> None:
        """The wrappers stay, idle, since others may have been put around them."""
        self.is_active = False
