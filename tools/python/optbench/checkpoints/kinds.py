"""Tells which kind of checkpoint a place holds, and has its reader fill the index."""

import re
from pathlib import Path

from optbench.checkpoints import hugging_face, lightning, torch_save
from optbench.checkpoints.files import RefusedError, foreign
from optbench.checkpoints.index import Index
from optbench.checkpoints.weight_files import load_file, load_weights

_NUMBERED = re.compile(r"(?:checkpoint[-_]|step-)(\d+)")


def _read_file(index: Index, path: Path) -> None:
    saved = load_file(index, path)
    if isinstance(saved, dict) and lightning.MARK in saved:
        lightning.read(index, saved)
    else:
        index.kind = "safetensors" if path.suffix == ".safetensors" else "torch.save"
        torch_save.read(index, saved)


def _read_files(index: Index, folder: Path) -> None:
    paths = torch_save.files_in(folder)
    if len(paths) == 1:
        index.place = paths[0]
        _read_file(index, paths[0])
        return
    saved = {"model": load_weights(index, folder, *hugging_face.WEIGHT_FILES)}
    saved |= {path.stem: load_file(index, path) for path in paths if path not in index.files}
    if not index.files:
        raise foreign(folder, "it has no file of any kind of checkpoint")
    index.kind = "Accelerate" if any(folder.glob("random_states_*.pkl")) else "torch.save"
    torch_save.read(index, saved)


def _newest(folder: Path) -> Path | None:
    found = [(int(m[1]), p) for p in folder.iterdir() if (m := _NUMBERED.fullmatch(p.name))]
    return max((entry for entry in found if entry[1].is_dir()), default=(0, None))[1]


def _read_folder(index: Index, folder: Path) -> None:
    index.place = folder
    if newest := _newest(folder):
        index.notes.append(f"{newest.name} is the newest checkpoint in {folder}.")
        _read_folder(index, newest)
    elif (folder / hugging_face.STATE).exists():
        hugging_face.read_trainer(index, folder)
    else:
        _read_files(index, folder)


def read_index(place: Path) -> Index:
    index = Index(place)
    if place.is_dir():
        _read_folder(index, place)
    else:
        _read_file(index, place)
    if not (index.tensors or index.missing or index.unread):
        raise RefusedError(f"{index.place} holds no optimizer state, and no model's weights")
    return index
