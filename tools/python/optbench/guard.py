"""Keeps the recorder's own failures from the job."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch


class SharedFolderError(RuntimeError):
    """The job's own mistake in calling the recorder, and so the one error that reaches it."""


class NotRecordableError(RuntimeError):
    """The job does something that the recorder cannot follow. The text says what."""


class StillWrappingError(RuntimeError):
    """A framework steps an optimizer while it wraps it, only to make its state."""


def text_of(error: Exception) -> str:
    is_worded = isinstance(error, OSError | NotRecordableError)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # The job turns warnings into errors.
        print(text, file=sys.stderr)


def guarded(on_error: Callable[[str], None], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that its failure goes to `on_error`, and it is never compiled."""

    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except SharedFolderError:
            raise
        except Exception as error:
            on_error(text_of(error))
            return None

    uncompiled: Callable[..., Any] = torch.compiler.disable(call)
    return uncompiled
