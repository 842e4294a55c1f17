"""A folder of torch.distributed.checkpoint (DCP): .metadata, and the chunks that it lists.

PyTorch's reader is not used, since it unpickles .metadata with no restriction.
"""

import copy
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optbench.checkpoints import torch_file
from optbench.checkpoints.arrays import Array, Shape, Stored, shape_of, tiled
from optbench.checkpoints.files import File, damaged, foreign, inside, truncated
from optbench.checkpoints.index import Index
from optbench.checkpoints.inert import fields_of, name_of, unpickle
from optbench.checkpoints.low_bit import UnreadableError, unwrapped

METADATA = ".metadata"
_SMALL_OBJECT = 4096  # bytes

Place = tuple[File, int, int]  # with an offset and a length in bytes


@dataclass
class Chunk:
    corner: Shape
    array: Array
    rank: int  # that wrote it


def is_dcp(folder: Path) -> bool:
    return (folder / METADATA).exists() or any(folder.glob("*.distcp"))


def _rank_of(name: str) -> int:
    found = re.match(r"__(\d{1,9})_", name)
    return int(found[1]) if found else 0


def _sizes(value: Any) -> Shape:
    return shape_of(value.args[0] if name_of(value) == "torch.Size" else value)


def _read_metadata(index: Index, folder: Path) -> dict[str, Any]:
    if not (folder / METADATA).exists():
        if any(folder.glob(f"__*{METADATA}")):
            raise foreign(folder, f"each rank wrote a {METADATA} of its own")
        raise truncated(folder, f"it lacks {METADATA}, which a save writes last")
    file = index.open(folder / METADATA)
    try:
        saved = unpickle(io.BytesIO(file.read(0, file.size)), file.size)
    except EOFError:
        raise truncated(file.path, "it ends within its pickle") from None
    except ValueError as error:
        raise damaged(file.path, f"its pickle cannot be read ({error!s:.200})") from None
    if not name_of(saved).endswith(".Metadata"):
        raise foreign(file.path, "torch.distributed.checkpoint did not write it")
    return fields_of(saved)


class DcpFolder:
    def __init__(self, index: Index, folder: Path) -> None:
        self.index, self.folder = index, folder
        metadata = _read_metadata(index, folder)
        self.entries = {k: fields_of(v) for k, v in metadata["state_dict_metadata"].items()}
        # For each key, the keys that lead to it in the dict that was saved.
        self.paths: dict[str, tuple[Any, ...]] = metadata.get("planner_data") or {}
        # The keys whose tensors older releases of Megatron saved in another shape than their own.
        self.reshaped = set(metadata.get("mcore_data") or ())
        self._files: dict[str, File | None] = {}
        self._places: dict[tuple[str, Shape | None], Place | None] = {}
        for item, storage in metadata["storage_data"].items():
            corner = item.fields.get("offset")
            key = (item.fields["fqn"], None if corner is None else _sizes(corner))
            self._places[key] = self._place(storage.fields)
        # Chunks of one length, with the bytes before the values of the first that was loaded.
        self._layouts: dict[int, list[tuple[bytes, int, Stored]]] = {}
        self._objects: dict[bytes, Any] = {}
        index.ranks = max([index.ranks, *(_rank_of(name) + 1 for name in self._files)])

    def _place(self, storage: dict[str, Any]) -> Place | None:
        name = storage["relative_path"]
        offset, length = shape_of([storage["offset"], storage["length"]])
        if storage.get("transform_descriptors"):
            raise foreign(self.folder, "its chunks are compressed, or otherwise transformed")
        if name not in self._files:
            path = inside(self.folder, name, self.folder / METADATA)
            self._files[name] = self.index.open(path) if path.exists() else None
            if self._files[name] is None:
                self.index.missing.append(f"{METADATA} lists {name}, which is not there")
        if (file := self._files[name]) is None:
            return None
        file.require(offset + length)
        return file, offset, length

    def is_tensor(self, key: str) -> bool:
        return "chunks" in self.entries[key]

    def shape(self, key: str) -> Shape:
        return _sizes(self.entries[key]["size"])

    def _load_chunk(self, file: File, offset: int, length: int) -> Any:
        """Each chunk is an archive of its own, and loading one takes as long as reading a megabyte.
        One that begins with the same bytes as an earlier one has the same layout."""
        for head, start, known in self._layouts.get(length, ()):
            if file.read(offset, len(head)) == head:
                array = copy.copy(known)
                array.file, array.offset = file, offset + start
                return array
        array = unwrapped(torch_file.load(file, offset, length))
        if isinstance(array, Stored) and 0 < (start := array.offset - offset) < _SMALL_OBJECT:
            self._layouts.setdefault(length, []).append((file.read(offset, start), start, array))
        return array

    def chunks(self, key: str) -> list[Chunk] | None:
        """They fill the tensor. None if one is missing or cannot be read, which the index says."""
        found, shape = [], self.shape(key)
        for chunk in self.entries[key]["chunks"]:
            corner, sizes = _sizes(chunk.fields["offsets"]), _sizes(chunk.fields["sizes"])
            if 0 in sizes:
                continue
            if (key, corner) not in self._places:
                self.index.missing.append(f"no file has the chunk of {key} at {list(corner)}")
            if (place := self._places.get((key, corner))) is None:
                return None
            try:
                array = self._load_chunk(*place)
            except UnreadableError as error:
                self.index.unread.append((key, str(error)))
                return None
            if not isinstance(array, Array):
                self.index.unread.append((key, f"optbench cannot decode {name_of(array)}"))
                return None
            if array.length != math.prod(sizes):
                raise damaged(place[0].path, f"a chunk of {key} has another size than is listed")
            whole = array if array.shape == sizes else array.part(0, sizes)
            found.append(Chunk(corner, whole, _rank_of(place[0].path.name)))
        if (length := sum(chunk.array.length for chunk in found)) < math.prod(shape):
            self.index.missing.append(
                f"the chunks of {key} have {length} of its {math.prod(shape)} elements"
            )
            return None
        self.index.is_state_sharded |= len({chunk.rank for chunk in found}) > 1
        return found

    def value(self, key: str) -> Any:
        """An Array or a saved object. None if it is missing."""
        if self.is_tensor(key):
            chunks = self.chunks(key)
            return None if chunks is None else joined(self.shape(key), chunks)
        if (key, None) not in self._places:
            self.index.missing.append(f"no file has {key}")
        if (place := self._places.get((key, None))) is None:
            return None
        if place[2] > _SMALL_OBJECT:
            return torch_file.load(*place)
        # The flattened form repeats each setting for each parameter.
        if (saved := place[0].read(*place[1:])) not in self._objects:
            self._objects[saved] = torch_file.load(*place)
        return self._objects[saved]


def joined(shape: Shape, chunks: list[Chunk]) -> Array:
    return tiled(shape, [(chunk.corner, chunk.array) for chunk in chunks])
