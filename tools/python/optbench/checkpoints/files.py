"""A checkpoint's files. They are only ever opened for reading."""

import json
import os
import stat
from pathlib import Path, PurePosixPath
from typing import Any

_MOST_OPEN = 128
# What the readers raise where a file has a value of the wrong type, or lacks one.
MISREAD = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


class RefusedError(Exception):
    """The checkpoint cannot be read. The message is a sentence for the user."""


def damaged(path: Path, why: str) -> RefusedError:
    return RefusedError(f"{path} is damaged: {why}")


def truncated(path: Path, why: str) -> RefusedError:
    return RefusedError(f"{path} is truncated: {why}")


def foreign(path: Path, why: str) -> RefusedError:
    return RefusedError(f"{path} is not a checkpoint that optbench reads: {why}")


def inside(folder: Path, name: Any, source: Path) -> Path:
    """The path that the file `source` names. It must not lead out of the folder."""
    parts = PurePosixPath(name).parts if isinstance(name, str) and "\0" not in name else ()
    if not parts or parts[0].startswith("/") or ".." in parts:
        raise damaged(source, f"it names {name!r:.100}, which is no path inside {folder}")
    return folder.joinpath(*parts)


class File:
    # Shared by all files, since a checkpoint may have more of them than a process may hold open.
    _descriptors: "dict[File, int]" = {}

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise foreign(path, "it is not a regular file")
        self.path, self.size = path, status.st_size

    def descriptor(self) -> int:
        known = File._descriptors
        if self not in known:
            if len(known) == _MOST_OPEN:
                os.close(known.pop(next(iter(known))))
            known[self] = os.open(self.path, os.O_RDONLY)
        return known[self]

    def require(self, end: int) -> None:
        if end > self.size:
            raise truncated(self.path, f"it has {self.size} bytes, and needs at least {end}")

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            count = os.preadv(self.descriptor(), [out], offset)
            if count == 0:
                raise truncated(self.path, f"it ends before byte {offset + len(out)}")
            offset, out = offset + count, out[count:]

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset + count)
        data = bytearray(count)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def json(self) -> dict[str, Any]:
        text = self.read(0, self.size)
        try:
            value = json.loads(text)
        except ValueError as error:
            refusal = damaged if text.rstrip().endswith(b"}") else truncated
            raise refusal(self.path, f"it is not whole JSON ({error})") from None
        if not isinstance(value, dict):
            raise damaged(self.path, "it is not a JSON object")
        return value

    def line(self) -> str:
        """The text of a file that has one short line."""
        return self.read(0, min(self.size, 4096)).decode(errors="replace").strip()
