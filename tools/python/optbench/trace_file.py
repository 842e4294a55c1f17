"""The safetensors container, written here so that a training job needs no further package."""

import ctypes
import json
import math
import os
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def _spelt_out(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelt_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: Any) -> str:
    """JSON has no numbers that are not finite, so those become "inf", "-inf" and "nan"."""
    return json.dumps(_spelt_out(value), allow_nan=False)


def bytes_of(values: Tensor) -> bytes:
    """The bytes of a contiguous tensor on the host."""
    return ctypes.string_at(values.data_ptr(), values.nbytes) if values.numel() else b""


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    """The file appears whole or not at all, and never in place of another."""
    header: dict[str, Any] = {
        "__metadata__": {
            key: value if isinstance(value, str) else json_text(value)
            for key, value in metadata.items()
        }
    }
    # The widest dtypes go first, so that every array is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    end = 0
    for name, values in ordered:
        offsets = [end, end := end + values.nbytes]
        header[name] = {
            "dtype": DTYPES[values.dtype],
            "shape": values.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for _, values in ordered:
                for piece in values.reshape(-1).split(1 << 26):
                    file.write(bytes_of(piece))
        _publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except OSError:
        if path.exists():
            raise
        draft.rename(path)  # Some file systems have no hard links.


class SavedStep:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            self.header: dict[str, Any] = json.loads(file.read(length))
        self.start = 8 + length

    def value(self, key: str, default: Any) -> Any:
        metadata = self.header["__metadata__"]
        return json.loads(metadata[key]) if key in metadata else default

    def data(self, name: str) -> bytes | None:
        if name not in self.header:
            return None
        begin, end = self.header[name]["data_offsets"]
        with self.path.open("rb") as file:
            file.seek(self.start + begin)
            return file.read(end - begin)
