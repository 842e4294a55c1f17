"""Arrays that stay in their files until a range of them is asked for."""

import bisect
import itertools
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from optbench.checkpoints.files import File, truncated

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # its first index, and its sizes

FLOAT = 4  # bytes


def shape_of(sizes: Any) -> Shape:
    """For sizes, strides or offsets that a file gives."""
    shape = tuple(sizes)
    if not all(type(size) is int and 0 <= size < 2**62 for size in shape):
        raise ValueError(f"{shape!r:.80} is not a shape")
    return shape


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _dot(index: Sequence[int], strides: Shape) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def _span(sizes: Sequence[int], strides: Shape) -> int:
    """The elements from a box's first to its last."""
    return _dot([size - 1 for size in sizes], strides) + 1 if all(sizes) else 0


def _boxes(shape: Shape, first: int, count: int) -> Iterator[Box]:
    """Cuts a range of the row-major order into boxes, in that order."""
    strides = strides_of(shape)
    while count:
        index = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, step in enumerate(strides) if first % step == 0 and step <= count)
        rows = min(count // strides[axis], shape[axis] - index[axis])
        yield index, (1,) * axis + (rows, *shape[axis + 1 :])
        first, count = first + rows * strides[axis], count - rows * strides[axis]


def floats(memory: memoryview) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.float32)


class Array:
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.length = shape, dtype, math.prod(shape)
        # The format that the optimizer kept it in, declared as in a trace, unless that is `dtype`.
        self.storage: dict[str, Any] | None = None

    def read(self, first: int, out: memoryview) -> None:
        """Fills the bytes `out`, which are not empty, with fp32 values from element `first` on."""
        raise NotImplementedError

    def values(self, first: int, count: int) -> Tensor:
        out = memoryview(bytearray(count * FLOAT))
        self.read(first, out)
        return floats(out)

    def item(self) -> float:
        return float(self.values(0, 1))

    def part(self, first: int, shape: Shape) -> "Array":
        return Joined(shape, [(self, first, math.prod(shape))])


class Stored(Array):
    """A strided tensor in a file. `offset` is in bytes."""

    def __init__(
        self, file: File, offset: int, dtype: torch.dtype, shape: Shape, strides: Shape
    ) -> None:
        super().__init__(shape, dtype)
        self.file, self.offset, self.strides = file, offset, strides
        self.bytes = _span(shape, strides) * dtype.itemsize
        steps = zip(shape, strides, strides_of(shape), strict=True)
        self.is_contiguous = all(size == 1 or own == usual for size, own, usual in steps)

    def read(self, first: int, out: memoryview) -> None:
        if not self.is_contiguous:
            self._read_strided(first, floats(out))
        elif self.dtype == torch.float32:
            self.file.read_into(self.offset + first * FLOAT, out)
        else:
            floats(out).copy_(self.raw(first, len(out) // FLOAT))

    def raw(self, first: int, count: int) -> Tensor:
        """Elements in their own dtype, in the order of the file."""
        data = memoryview(bytearray(count * self.dtype.itemsize))
        self.file.read_into(self.offset + first * self.dtype.itemsize, data)
        return torch.frombuffer(data, dtype=self.dtype)

    def item(self) -> float:
        # fp32 cannot hold every count, and would round a setting.
        number: float = self.raw(0, 1).item()
        return number

    def _read_strided(self, first: int, out: Tensor) -> None:
        """A range of a transposed tensor is scattered over all of it, so the tensor is mapped. The
        mapping ends with this call, and its pages then stop counting as resident."""
        descriptor, skipped = self.file.descriptor(), self.offset % mmap.ALLOCATIONGRANULARITY
        if os.fstat(descriptor).st_size < self.offset + self.bytes:
            raise truncated(self.file.path, "it has shrunk since it was opened")
        pages = mmap.mmap(
            descriptor, skipped + self.bytes, access=mmap.ACCESS_COPY, offset=self.offset - skipped
        )
        whole = torch.frombuffer(pages, dtype=self.dtype, offset=skipped)
        for index, sizes in _boxes(self.shape, first, len(out)):
            box = whole.as_strided(sizes, self.strides, _dot(index, self.strides))
            out[: box.numel()].view(sizes).copy_(box)
            out = out[box.numel() :]


class Joined(Array):
    """Ranges of other arrays, end to end. Each piece is an array, a first element and a count."""

    def __init__(self, shape: Shape, pieces: Sequence[tuple[Array, int, int]]) -> None:
        super().__init__(shape, pieces[0][0].dtype if pieces else torch.float32)
        self.storage = pieces[0][0].storage if pieces else None
        self.pieces = [piece for piece in pieces if piece[2]]
        self.starts = [0, *itertools.accumulate(count for _, _, count in self.pieces)]
        fits = all(0 <= first < first + n <= array.length for array, first, n in self.pieces)
        if not fits or self.starts[-1] != self.length:
            raise ValueError(f"the parts of a tensor of shape {list(shape)} do not make it up")

    def read(self, first: int, out: memoryview) -> None:
        number = bisect.bisect_right(self.starts, first) - 1
        skipped = first - self.starts[number]
        while out:
            array, start, count = self.pieces[number]
            size = (count - skipped) * FLOAT
            array.read(start + skipped, out[:size])
            number, skipped, out = number + 1, 0, out[size:]


class Tiled(Array):
    """Boxes that fill a tensor, each with its first index."""

    def __init__(self, shape: Shape, tiles: list[tuple[Shape, Array]]) -> None:
        super().__init__(shape, tiles[0][1].dtype)
        self.tiles, self.storage = tiles, tiles[0][1].storage

    def read(self, first: int, out: memoryview) -> None:
        rest = floats(out)
        for index, sizes in _boxes(self.shape, first, len(rest)):
            box, rest = rest[: math.prod(sizes)].view(sizes), rest[math.prod(sizes) :]
            copied = sum(
                self._copy_overlap(tile, [i - c for i, c in zip(index, corner, strict=True)], box)
                for corner, tile in self.tiles
            )
            if copied != box.numel():
                raise ValueError(f"the chunks of a tensor of shape {list(self.shape)} overlap")

    @staticmethod
    def _copy_overlap(tile: Array, index: list[int], box: Tensor) -> int:
        """`index` is where the box begins, counted from the tile's corner. Gives a count."""
        low = [max(i, 0) for i in index]
        axes = zip(index, box.shape, tile.shape, low, strict=True)
        sizes = [min(i + size, limit) - start for i, size, limit, start in axes]
        if min(sizes) <= 0:
            return 0
        strides = strides_of(tile.shape)
        values = tile.values(_dot(low, strides), _span(sizes, strides))
        place = zip(low, index, sizes, strict=True)
        target = box[tuple(slice(start - i, start - i + size) for start, i, size in place)]
        target.copy_(values.as_strided(sizes, strides))
        return math.prod(sizes)


def tiled(shape: Shape, tiles: list[tuple[Shape, Array]]) -> Array:
    """The tiles must fill the shape. Those that are ranges of it are read without a copy."""
    tiles = sorted((tile for tile in tiles if tile[1].length), key=lambda tile: tile[0])
    if len(tiles) == 1 and tiles[0][1].shape == shape:
        return tiles[0][1]
    strides = strides_of(shape)
    starts = itertools.accumulate((tile.length for _, tile in tiles), initial=0)
    if all(
        _span(tile.shape, strides) == tile.length and _dot(corner, strides) == start
        for (corner, tile), start in zip(tiles, starts, strict=False)
    ):
        return Joined(shape, [(tile, 0, tile.length) for _, tile in tiles])
    return Tiled(shape, tiles)
