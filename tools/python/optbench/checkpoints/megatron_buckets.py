"""Finds the parameters in the buckets of Megatron's dp_reshardable type, which names none.

A parameter starts at a multiple of 64 elements, and the gap before it is saved uninitialised. Each
rank saves each part of a parameter and each gap as a chunk of its own, which shows where they are.
A parameter is named only by its values: its master's cast must be a chunk of one of the model's
weights, and of no other.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from optbench.checkpoints.arrays import FLOAT, Array, Shape, tiled
from optbench.checkpoints.dcp_folder import Chunk
from optbench.checkpoints.index import Index
from optbench.checkpoints.optimizer_state import Member, is_floating

MASTER = "param"
_ALIGNMENT = 64
_HEAD, _PROBE = (
    16,
    4096,
)  # elements by which a chunk is looked up, and by which several are told apart
_WINDOW = 2**20

Model = dict[str, tuple[Shape, list[Chunk]]]  # each weight's shape and chunks, by its name
Tile = tuple[str, int]  # a weight's name, and the number of its chunk


@dataclass
class Bucket:
    label: str
    arrays: dict[str, Array]  # by Megatron's keys
    chunks: list[Chunk]  # of the master, in order


@dataclass
class _Run:
    """Elements with no gap among them, which end at one of `cuts`. Those from `certain` on may be
    a gap or a parameter's end, since a rank's share begins just there."""

    start: int
    cuts: list[int] = field(default_factory=list)
    certain: int | None = None


@dataclass
class _Piece:
    bucket: Bucket
    start: int
    length: int
    tiles: list[Tile]  # those that have its master's values

    def arrays(self, shape: Shape) -> dict[str, Array]:
        return {key: array.part(self.start, shape) for key, array in self.bucket.arrays.items()}


def _runs(chunks: list[Chunk]) -> list[_Run]:
    runs: list[_Run] = []
    gap_end, rank = 0, None
    for chunk in chunks:
        start, end = chunk.corner[0], chunk.corner[0] + chunk.array.length
        is_cut_by_rank, rank = runs and chunk.rank != rank, chunk.rank
        if start < gap_end:
            continue
        if start % _ALIGNMENT and not is_cut_by_rank:
            gap_end = start - start % _ALIGNMENT + _ALIGNMENT
            runs[-1].certain = None
            continue
        if start % _ALIGNMENT:
            if end - start >= _ALIGNMENT or end // _ALIGNMENT * _ALIGNMENT not in (
                end,
                start - start % _ALIGNMENT,
            ):
                runs[-1].certain = None
            elif runs[-1].certain is None:
                runs[-1].certain = start
        elif not is_cut_by_rank or start == gap_end or runs[-1].certain is not None:
            runs.append(_Run(start))
        runs[-1].cuts.append(end)
    # A bucket's own padding is not saved, so its last elements are a parameter's unless they align.
    if runs and runs[-1].cuts[-1] % _ALIGNMENT:
        runs[-1].certain = None
    return runs


def _cast(array: Array, first: int, count: int, dtype: torch.dtype) -> tuple[float, ...]:
    return tuple(array.values(first, count).to(dtype).tolist())


class _Weights:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.by_head: dict[tuple[torch.dtype, int], dict[tuple[float, ...], list[Tile]]] = {}
        for name, (_, chunks) in model.items():
            for number, chunk in enumerate(chunks):
                dtype, count = chunk.array.dtype, min(chunk.array.length, _HEAD)
                heads = self.by_head.setdefault((dtype, count), {})
                heads.setdefault(_cast(chunk.array, 0, count, dtype), []).append((name, number))

    def array(self, tile: Tile) -> Array:
        return self.model[tile[0]][1][tile[1]].array

    def found_at(self, master: Array, start: int, cuts: list[int]) -> list[Tile]:
        room, tiles = cuts[-1] - start, []
        for (dtype, count), heads in self.by_head.items():
            tiles += heads.get(_cast(master, start, count, dtype), []) if count <= room else []
        tiles = [tile for tile in tiles if self.array(tile).length <= room]
        if len(tiles) > 1:
            tiles = [tile for tile in tiles if self._ends_alike(master, start, self.array(tile))]
        # A gated MLP's weight is two chunks of the model, with no cut between them in the bucket.
        return [tile for tile in tiles if start + self.array(tile).length in cuts] or tiles

    @staticmethod
    def _ends_alike(master: Array, start: int, weight: Array) -> bool:
        count = min(weight.length, _PROBE)
        first = weight.length - count
        cast = master.values(start + first, count).to(weight.dtype)
        return bool(torch.equal(cast.float(), weight.values(first, count)))


def _pieces(index: Index, bucket: Bucket, run: _Run, weights: _Weights) -> list[_Piece]:
    pieces: list[_Piece] = []
    master, start = bucket.arrays[MASTER], run.start
    end = run.cuts[-1] if run.certain is None else run.certain
    while start < end:
        tiles = weights.found_at(master, start, run.cuts) if is_floating(master) else []
        following = min(cut for cut in run.cuts if cut > start)
        length = max((weights.array(tile).length for tile in tiles), default=following - start)
        if not tiles and pieces and not pieces[-1].tiles:
            pieces[-1].length += length
        else:
            pieces.append(_Piece(bucket, start, length, tiles))
        start += length
    if start < run.cuts[-1] and not pieces[-1].tiles:
        what = f"elements {start} to {run.cuts[-1] - 1} of {bucket.label}"
        index.unread.append((what, "they cannot be told from uninitialised padding"))
    return pieces


def _is_copy(piece: _Piece, other: _Piece) -> bool:
    for key, first in itertools.product(piece.bucket.arrays, range(0, piece.length, _WINDOW)):
        if key not in other.bucket.arrays:
            return False
        values = [bytearray(min(_WINDOW, piece.length - first) * FLOAT) for _ in range(2)]
        for each, out in zip((piece, other), values, strict=True):
            each.bucket.arrays[key].read(each.start + first, memoryview(out))
        if values[0] != values[1]:
            return False
    return True


def _member(name: str, is_exact: bool, arrays: dict[str, Array]) -> Member:
    master = arrays.pop(MASTER)
    return Member(name, is_exact, dict(arrays), master=master)


def _named(name: str, model: Model, owners: dict[Tile, _Piece]) -> Member:
    shape, chunks = model[name]
    tiles = defaultdict(list)
    for number, chunk in enumerate(chunks):
        for key, array in owners[name, number].arrays(chunk.array.shape).items():
            tiles[key].append((chunk.corner, array))
    whole = {key: tiled(shape, own) for key, own in tiles.items() if len(own) == len(chunks)}
    return _member(name, True, whole)


def members_of(index: Index, buckets: list[Bucket], model: Model) -> list[Member]:
    """`model` has the weights that are their masters' casts."""
    weights = _Weights(model)
    pieces = [
        p for b in buckets for run in _runs(b.chunks) for p in _pieces(index, b, run, weights)
    ]
    owners: dict[Tile, _Piece] = {}
    for piece in pieces:
        if len(piece.tiles) == 1:
            owners.setdefault(piece.tiles[0], piece)
    named = [n for n, (_, own) in model.items() if all((n, k) in owners for k in range(len(own)))]
    members, whole = [_named(name, model, owners) for name in named], set(named)
    for _, own in itertools.groupby(pieces, key=lambda piece: piece.bucket.label):
        for number, piece in enumerate(own):
            owner = owners[piece.tiles[0]] if len(piece.tiles) == 1 else None
            # Each tensor-parallel rank has its own state for a weight that all of them hold.
            if owner and piece.tiles[0][0] in whole and (owner is piece or _is_copy(piece, owner)):
                continue
            label = f"{piece.bucket.label} #{number}"
            members.append(_member(label, False, piece.arrays((piece.length,))))
            if model and not piece.tiles and is_floating(piece.bucket.arrays[MASTER]):
                why = "no weight of the model is its master's cast, so one of them may be stale"
                index.unread.append((f"the name of {label}", why))
    if len(members) > len(named):
        index.notes.append(
            "Megatron's buckets name no parameter; those whose masters' values do not single out a"
            " weight of the model go by their places"
        )
    return members
