"""Opens what torch.save wrote, as plain containers whose tensors stay in the file.

A file is loaded onto the meta device by torch.load with weights_only=True, with an inert stand-in
for each global that PyTorch does not allow. That loader cannot fill the stand-in of a dict's or a
tensor's subclass, knows only pickle protocol 2, and would read all of a file in the format before
PyTorch 1.6. Such files go to the unpickler of inert.py, for which every global is a stand-in.
"""

import contextlib
import io
import re
import struct
import warnings
import zipfile
import zlib
from typing import Any

import torch

from optbench.checkpoints.arrays import Array, Stored, shape_of
from optbench.checkpoints.files import File, damaged, foreign, truncated
from optbench.checkpoints.inert import Inert, bounded_memory, name_of, stand_in, unpickle

_ZIP = b"PK\x03\x04"
_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_GLOBAL = re.compile(rb"(?=c([\w.]{1,200})\n([\w.]{1,200})\n)")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_STORAGES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
}
_NUMPY_SCALARS = {"f8": "<d", "f4": "<f", "f2": "<e", "i8": "<q", "i4": "<i", "b1": "?"}

Extents = dict[str, tuple[int, int]]  # each storage's offset and bytes in the file, by its key


def dtype_named(value: Any) -> torch.dtype:
    """For a dtype, or its stand-in."""
    return value if isinstance(value, torch.dtype) else _DTYPES[name_of(value)]


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self.start, self.size, self.position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("a seek to before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(self.size - self.position, 0)]
        self.file.read_into(self.start + self.position, out)
        self.position += len(out)
        return len(out)


def _storage_dtype(storage: Inert) -> torch.dtype:
    return _STORAGES[name_of(storage.args[1]).rpartition(".")[2].removesuffix("Storage")]


class _Converter:
    """Makes the result of either unpickler into dicts, lists, numbers, Arrays and Inerts."""

    def __init__(self, file: File, extents: Extents) -> None:
        self.file, self.extents = file, extents
        # By id. The original is kept too, so that no later object can get its id.
        self.done: dict[int, tuple[Any, Any]] = {}

    def convert(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | bytes):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = (value, None)  # An object that holds itself finds None there.
            self.done[id(value)] = (value, self._converted(value))
        return self.done[id(value)][1]

    def _converted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.convert(key): self.convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.convert, value))
        if isinstance(value, Inert):
            return self._called(value, value.name, value.args)
        if isinstance(value, torch.Tensor):
            return self._located(value)
        return _DTYPES.get(name_of(value), value)

    def _located(self, tensor: torch.Tensor) -> Stored:
        storage: Any = tensor.untyped_storage()
        extent = (storage._checkpoint_offset, storage.nbytes())
        return self._stored(
            self.extents[f"at {extent[0]}"] if extent[1] else extent,
            tensor.dtype,
            (tensor.storage_offset(), tensor.shape, tensor.stride()),
        )

    def _stored(self, extent: tuple[int, int], dtype: torch.dtype, view: Any) -> Stored:
        (first,), shape, strides = shape_of(view[:1]), shape_of(view[1]), shape_of(view[2])
        array = Stored(self.file, extent[0] + first * dtype.itemsize, dtype, shape, strides)
        if array.length and first * dtype.itemsize + array.bytes > extent[1]:
            raise damaged(self.file.path, "a tensor reaches past the end of its storage")
        # A tensor may repeat an element with a stride of 0, but no honest one does so this often.
        if array.length > 2**20 + 2**10 * self.file.size:
            raise damaged(self.file.path, f"a tensor has the shape {list(shape)}")
        return array

    def _called(self, made: Inert, name: str, args: Any) -> Any:
        """What a call would have given, for the calls that make tensors and plain values."""
        function = name.rpartition(".")[2] if name.startswith(("torch.", "numpy.")) else name
        if function in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            dtype = dtype_named(args[6]) if function.endswith("3") else _storage_dtype(args[0])
            return self._stored(self.extents[args[0].args[2]], dtype, self.convert(args[1:4]))
        if function.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from_cpu")):
            return self.convert(args[0])
        if function == "_rebuild_from_type_v2":
            return self._subclass(*args)
        if function == "Size":
            return tuple(args[0])
        if function == "_codecs.encode":
            return args[0].encode("latin1")
        if function == "scalar" and (layout := _NUMPY_SCALARS.get(args[0].args[0])):
            return struct.unpack(layout, self.convert(args[1]))[0]
        if made.entries is not None or name in (
            "collections.OrderedDict",
            "collections.defaultdict",
        ):
            return self.convert(made.entries) or {}
        if made.members is not None:
            return self.convert(made.members)
        copy = type(made)(*self.convert(args))
        copy.state = self.convert(made.state)
        return copy

    def _subclass(self, function: Any, kind: Any, args: Any, state: Any) -> Any:
        """A subclass that only wraps other tensors becomes an Inert whose argument is its shape."""
        if not name_of(function).endswith("_rebuild_wrapper_subclass"):
            return self._called(Inert(), name_of(function), args)
        wrapper = stand_in(name_of(kind))(shape_of(self.convert(args[2])))
        wrapper.state = self.convert(state)
        return wrapper


def _directory(window: _Window) -> dict[str, zipfile.ZipInfo]:
    """The archive's records, by their names without the folder that holds them all."""
    path = window.file.path
    try:
        with zipfile.ZipFile(window) as archive:
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        if "not a zip file" in str(error):
            raise truncated(path, "the directory at the end of its archive is missing") from None
        raise damaged(path, f"its archive cannot be read ({error})") from None
    if "data.pkl" not in records or "constants.pkl" in records:
        raise foreign(path, "it is a zip archive that torch.save did not write")
    if any(info.compress_type for name, info in records.items() if name.startswith("data")):
        raise foreign(path, "its archive has been compressed; load it and torch.save it again")
    return records


def _extent(window: _Window, info: zipfile.ZipInfo) -> tuple[int, int]:
    file, header = window.file, info.header_offset
    if 0 <= header <= window.size - 30:
        magic, name, extra = struct.unpack("<4s22xHH", file.read(window.start + header, 30))
        start = header + 30 + name + extra
        if magic == _ZIP and start + info.file_size <= window.size:
            return window.start + start, info.file_size
    raise damaged(file.path, f"its record {info.filename} is not where its directory says")


def _load_weights_only(window: _Window, pickled: bytes) -> Any:
    names = {b".".join(found).decode() for found in _GLOBAL.findall(pickled)}
    # A package that has been imported may have allowed its own classes.
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals([(stand_in(name), name) for name in names])
    window.seek(0)
    try:
        with warnings.catch_warnings(), bounded_memory(len(pickled)):
            warnings.simplefilter("ignore")
            return torch.load(io.BufferedReader(window), map_location="meta", weights_only=True)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)


def _load_archive(window: _Window) -> Any:
    file, records = window.file, _directory(window)
    if "byteorder" in records and file.read(*_extent(window, records["byteorder"])) == b"big":
        raise foreign(file.path, "a big-endian machine wrote it")
    pickled = file.read(*_extent(window, records["data.pkl"]))
    # torch.save can be told to leave the checksums at zero.
    if records["data.pkl"].CRC not in (0, zlib.crc32(pickled)):
        raise damaged(file.path, "its pickle does not have the checksum that was saved with it")
    extents = {
        name.removeprefix("data/"): _extent(window, info)
        for name, info in records.items()
        if name.startswith("data/")
    }
    # The meta device knows a storage by an offset that PyTorch works out and does not read. In an
    # archive that another tool has rewritten, no storage is there.
    by_offset = {f"at {extent[0] - window.start}": extent for extent in extents.values()}
    with contextlib.suppress(Exception):
        return _Converter(file, by_offset).convert(_load_weights_only(window, pickled))
    return _Converter(file, extents).convert(unpickle(io.BytesIO(pickled), len(pickled)))


def _storages_in(tree: Any) -> dict[str, Inert]:
    found, seen, pending = {}, set(), [tree]
    while pending:
        value = pending.pop()
        if not isinstance(value, dict | list | tuple | Inert) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Inert):
            if value.name == "persistent id" and value.args[0] == "storage":
                found[value.args[2]] = value
            pending += [value.args, value.state, value.entries, value.members]
        else:
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return found


def _load_legacy(window: _Window) -> Any:
    """Five pickles, of which the last lists the storages. Each follows, after its length."""
    file, stream = window.file, io.BufferedReader(window)
    _, _, host, tree, keys = (unpickle(stream, min(window.size, 2**23)) for _ in range(5))
    if not host["little_endian"]:
        raise foreign(file.path, "a big-endian machine wrote it")
    storages, extents, offset = _storages_in(tree), {}, window.start + stream.tell()
    for key in keys:
        (count,) = struct.unpack("<Q", file.read(offset, 8))
        if count != storages[key].args[4]:
            raise damaged(file.path, "a storage does not have the length that its tensor gives")
        extents[key] = (offset + 8, count * _storage_dtype(storages[key]).itemsize)
        offset = sum(extents[key])
    file.require(offset)
    return _Converter(file, extents).convert(tree)


def load(file: File, start: int = 0, size: int | None = None) -> Any:
    """With `start` and `size`, what torch.save wrote is only that part of the file."""
    window = _Window(file, start, file.size if size is None else size)
    head = file.read(start, min(window.size, 32))
    try:
        if head.startswith(_ZIP):
            return _load_archive(window)
        if head.startswith(b"\x80") and _LEGACY in head:
            return _load_legacy(window)
    except EOFError:
        raise truncated(file.path, "it ends within a pickle") from None
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise damaged(file.path, f"its pickle cannot be read ({error!s:.200})") from None
    if _ZIP.startswith(head):
        raise truncated(file.path, f"it has only {len(head)} bytes")
    if head.startswith(b"version https://git-lfs"):
        raise foreign(file.path, "it is a Git LFS pointer, whose file has not been fetched")
    if size is not None:
        raise damaged(file.path, f"no saved tensor begins at byte {start}")
    raise foreign(file.path, "torch.save did not write it")


def number_in(value: Any) -> Any:
    """The value of a tensor that has one element. Anything else is returned as it is."""
    if isinstance(value, list | tuple):
        return [number_in(item) for item in value]
    return value.item() if isinstance(value, Array) and value.length == 1 else value
