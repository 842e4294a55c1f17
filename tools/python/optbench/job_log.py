"""The log of a launch: a line of JSON for each step, and for what else a verdict depends on."""

import os
import weakref
from pathlib import Path
from typing import Any

from torch import Tensor

from optbench.trace_file import json_text

MOST_PENDING = 64
# The first line ends in this many spaces. The recorder's error is written over them, since a full
# disk still takes that.
ERROR_ROOM = 400


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _held(value: Any) -> Any:
    """A copy of the value as it is now. A GPU tensor is cloned, since reading it would wait."""
    if isinstance(value, list):
        return [_held(item) for item in value]
    return value.detach().clone() if _is_on_device(value) else float(value)


class JobLog:
    def __init__(self, path: Path, head: dict[str, Any]) -> None:
        # Unbuffered, so that a killed job loses no line and a forked one repeats none.
        self.file = path.open("xb", buffering=0)
        weakref.finalize(self, self.file.close).atexit = False
        self.pending: list[tuple[int, list[Any], Any, Any]] = []
        self.last: dict[str, Any] = {"loss_scale": 1}
        start = json_text({"format": "optbench-log", "version": 1} | head).encode()[:-1]
        self.error_at = len(start)
        self._write_bytes(start + b" " * ERROR_ROOM + b"}\n")

    def fail(self, text: str) -> None:
        while len(entry := f', "error": {json_text(text)}'.encode()) > ERROR_ROOM:
            text = text[: len(text) * 7 // 8]
        os.pwrite(self.file.fileno(), entry, self.error_at)

    def add_step(self, step: int, lrs: list[Any], loss_scale: Any, skipped: Any) -> None:
        """Each value is a number, or a tensor that holds one."""
        self.pending.append((step, _held(lrs), _held(loss_scale), _held(skipped)))
        is_ready = not any(map(_is_on_device, (*lrs, loss_scale, skipped)))
        if is_ready or len(self.pending) == MOST_PENDING:
            self.settle()

    def settle(self) -> None:
        pending, self.pending = self.pending, []
        for step, lrs, loss_scale, skipped in pending:
            values = {"lr": [float(lr) for lr in lrs], "loss_scale": float(loss_scale)}
            line = {key: value for key, value in values.items() if value != self.last.get(key)}
            self.last = values
            self._write({"step": step} | line | ({"skipped": True} if skipped else {}))

    def add_event(self, event: str, **facts: Any) -> None:
        self.settle()
        self._write({"event": event} | facts)

    def _write(self, line: dict[str, Any]) -> None:
        self._write_bytes(json_text(line).encode() + b"\n")

    def _write_bytes(self, line: bytes) -> None:
        if self.file.write(line) != len(line):
            raise OSError(f"cannot write all of a line to {self.file.name}")
