"""A file of torch.save in the job's own layout, or a folder of them, as Accelerate writes."""

from pathlib import Path
from typing import Any

from optbench.checkpoints.index import Index
from optbench.checkpoints.state_dicts import (
    add_all,
    groups_of,
    models_in,
    optimizers_in,
    scheduler_position,
)

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".tar")


def note_indices(index: Index) -> None:
    if any(not tensor.is_exact for tensor in index.tensors):
        index.notes.append(
            "the optimizer saved no names, so tensors go by their indices; it saves them if it is"
            " given model.named_parameters()"
        )


def read(index: Index, saved: Any) -> None:
    optimizers = [groups_of(index, state_dict) for state_dict in optimizers_in(saved)]
    add_all(index, optimizers, models_in(saved, optimizers))
    note_indices(index)
    # A file does not say which of several optimizers a scheduler belongs to.
    if len(optimizers) == 1:
        index.add_count("the scheduler's last_epoch", scheduler_position(saved), "any_pace")


def is_whole(saved: Any) -> bool:
    """Whether it has both an optimizer and a model."""
    return bool(optimizers_in(saved) and models_in(saved, []))


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES and path.is_file())
