"""A model's weights in safetensors files or torch.save files, whole or in shards."""

import json
import struct
from pathlib import Path
from typing import Any

import torch

from optbench.checkpoints import torch_file
from optbench.checkpoints.arrays import Stored, shape_of, strides_of
from optbench.checkpoints.files import File, damaged, foreign, inside
from optbench.checkpoints.index import Index

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _load_safetensors(file: File) -> dict[str, Any]:
    """The package's own reader maps the file, and does not tell where a tensor is."""
    size, brace = struct.unpack("<Qc", file.read(0, 9))
    if brace != b"{":
        raise foreign(file.path, "it has no safetensors header")
    found = {}
    try:
        header = json.loads(file.read(8, size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = shape_of(entry["data_offsets"])
            file.require(8 + size + end)
            if dtype := _FLOATS.get(entry["dtype"]):
                shape = shape_of(entry["shape"])
                found[name] = Stored(file, 8 + size + begin, dtype, shape, strides_of(shape))
                if found[name].bytes != end - begin:
                    raise ValueError(f"{name} does not have the size of its shape")
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(file.path, f"its header cannot be read ({error})") from None
    return found


def load_file(index: Index, path: Path) -> Any:
    load = _load_safetensors if path.suffix == ".safetensors" else torch_file.load
    return load(index.open(path))


def load_weights(index: Index, folder: Path, *names: str) -> dict[str, Any]:
    """From the first of these files that is there, or whose list of shards is."""
    for name in names:
        if (folder / name).exists():
            return dict(load_file(index, folder / name))
        if (listing := folder / f"{name}.index.json").exists():
            weights: dict[str, Any] = {}
            for shard in dict.fromkeys(index.open(listing).json()["weight_map"].values()):
                if (path := inside(folder, shard, listing)).exists():
                    weights |= load_file(index, path)
                else:
                    index.missing.append(f"{listing.name} lists {shard}, which is not there")
            return weights
    return {}
