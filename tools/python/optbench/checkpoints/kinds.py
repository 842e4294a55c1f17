"""Tells which kind of checkpoint a place holds, and has its reader fill the index."""

import re
from pathlib import Path

from optbench.checkpoints import (
    dcp,
    deepspeed,
    deepspeed_universal,
    hugging_face,
    lightning,
    megatron,
    torch_save,
)
from optbench.checkpoints.dcp_folder import METADATA, is_dcp
from optbench.checkpoints.files import MISREAD, RefusedError, foreign, inside
from optbench.checkpoints.index import Index
from optbench.checkpoints.weight_files import load_file

_NUMBERED = re.compile(r"(?:checkpoint[-_]|step-|iter_|global_step)(\d+)")
_MEGATRON_POINTER = "latest_checkpointed_iteration.txt"
_POINTERS = (_MEGATRON_POINTER, "latest", "latest_universal")


def _read_file(index: Index, path: Path) -> None:
    saved = load_file(index, path)
    if isinstance(saved, dict) and lightning.MARK in saved:
        lightning.read(index, saved)
    else:
        index.kind = "safetensors" if path.suffix == ".safetensors" else "torch.save"
        torch_save.read(index, saved)


def _read_parts(index: Index, folder: Path) -> None:
    """Files that each hold a part of one checkpoint, as Accelerate's save_state writes them."""
    paths = torch_save.files_in(folder)
    sharded = [path for path in sorted(folder.glob("optimizer_*/")) if is_dcp(path)]
    if len(paths) == 1 and not sharded and not any(folder.glob("*.index.json")):
        index.place = paths[0]
        _read_file(index, paths[0])
        return
    saved = {"model": hugging_face.load_model(index, folder)}
    for path in (path for path in paths if path not in index.files):
        saved[path.name if saved.get(path.stem) else path.stem] = load_file(index, path)
    saved |= {path.name: dcp.load(index, path) for path in sharded}
    if not index.files:
        raise foreign(folder, "it has no file of any kind of checkpoint")
    if wholes := [name for name, part in saved.items() if torch_save.is_whole(part)][1:]:
        raise RefusedError(f"{folder} holds several checkpoints; name one, such as {wholes[-1]}")
    ranks = len(list(folder.glob("random_states_*.pkl")))
    index.kind, index.ranks = "Accelerate" if ranks else "torch.save", max(ranks, index.ranks)
    torch_save.read(index, saved)


def _newest(index: Index, folder: Path) -> Path | None:
    """In a folder of checkpoints: the one that a file points to, or else that of the last step."""
    for pointer in (folder / name for name in _POINTERS if (folder / name).is_file()):
        name = index.open(pointer).line()
        is_iteration = pointer.name == _MEGATRON_POINTER and name.isdecimal()
        path = inside(folder, f"iter_{name:0>7}" if is_iteration else name, pointer)
        if not path.is_dir():
            raise RefusedError(f"{pointer} names {path.name}, which is not there")
        return path
    found = [(int(m[1]), p) for p in folder.iterdir() if (m := _NUMBERED.fullmatch(p.name))]
    return max((entry for entry in found if entry[1].is_dir()), default=(0, None))[1]


def _read_folder(index: Index, folder: Path) -> None:
    index.place = folder
    if hugging_face.is_trainers(folder):
        hugging_face.read_trainer(index, folder)
    elif (folder / deepspeed_universal.COMMON).exists():
        deepspeed_universal.read(index, folder)
    elif deepspeed.is_deepspeed(folder):
        deepspeed.read(index, folder)
    elif is_dcp(folder):
        (megatron if megatron.is_megatron(folder) else dcp).read(index, folder)
    elif newest := _newest(index, folder):
        index.notes.append(f"{newest.name} is the newest checkpoint in {folder}")
        _read_folder(index, newest)
    elif any(folder.glob("mp_rank_*/model_optim_rng.pt")):
        raise foreign(folder, "it has Megatron's format torch, and only torch_dist is read")
    else:
        _read_parts(index, folder)


def read_index(place: Path) -> Index:
    index = Index(place)
    try:
        if place.is_dir() or place.name == METADATA:
            _read_folder(index, place if place.is_dir() else place.parent)
        else:
            _read_file(index, place)
    except MISREAD:
        # A missing file may have held what the rest is read by. That it is missing is the finding.
        if not index.missing:
            raise
        index.groups, index.tensors, index.aliases, index.counts = [], [], [], []
    if not (index.tensors or index.missing or index.unread):
        raise RefusedError(f"{index.place} holds no optimizer state, and no model's weights")
    return index
