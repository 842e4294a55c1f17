"""A file of torch.save in the job's own layout, or a folder of them, as Accelerate writes."""

from pathlib import Path
from typing import Any

from optbench.checkpoints.index import Index
from optbench.checkpoints.state_dicts import (
    add_all,
    groups_of,
    has_loss_scaler,
    models_in,
    optimizer_labels,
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
    add_all(index, optimizers, models_in(saved, optimizers), optimizer_labels(saved))
    note_indices(index)
    position, relation = scheduler_position(saved), "any_pace"
    count = max((tensor.count or 0 for tensor in index.tensors), default=0)
    if len(optimizers) != 1:
        relation = "unrelated"  # A file does not say which of them a scheduler belongs to.
    elif position is not None and position > count:
        # Accelerate advances a scheduler once for each rank.
        if index.kind == "Accelerate" and position == count * index.ranks:
            position = count
        elif has_loss_scaler(saved):
            relation = "with_skips"
    index.add_count("the scheduler's last_epoch", position, relation)


def is_whole(saved: Any) -> bool:
    """Whether it has both an optimizer and a model."""
    return bool(optimizers_in(saved) and models_in(saved, []))


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES and path.is_file())
