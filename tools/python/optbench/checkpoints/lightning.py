"""Lightning's checkpoints: one file, or a sharded folder with meta.pt."""

from typing import Any

from optbench.checkpoints.index import Index
from optbench.checkpoints.state_dicts import (
    add_all,
    groups_of,
    has_loss_scaler,
    optimizers_in,
    weights_of,
)
from optbench.checkpoints.torch_save import note_indices

MARK = "pytorch-lightning_version"


def _entry(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def add_counts(index: Index, saved: dict[str, Any]) -> None:
    """Under manual optimization, global_step adds up whichever optimizers the module steps through
    Lightning, and so bounds none of them."""
    progress = _entry(
        saved, "loops", "fit_loop", "epoch_loop.automatic_optimization.optim_progress"
    )
    steps = _entry(progress, "optimizer", "step", "total", "completed")
    if not steps or index.optimizers != 1:
        return
    index.add_count("Lightning's global_step", saved.get("global_step"), "with_skips")
    # With no loss scaler, only a training_step that returns None makes it skip an update.
    if not has_loss_scaler(saved):
        index.add_count("its loop's count of optimizer steps", steps, "any_pace")


def read(index: Index, saved: dict[str, Any]) -> None:
    index.kind = "Lightning"
    sharded = [value for key, value in saved.items() if str(key).startswith("optimizer_")]
    optimizers = [groups_of(index, state_dict) for state_dict in optimizers_in(sharded)]
    add_all(index, optimizers, {"": weights_of(saved.get("state_dict", saved.get("model", {})))})
    note_indices(index)
    add_counts(index, saved)
    # A scheduler counts epochs unless the module says otherwise, which is not saved.
    for number, scheduler in enumerate(saved.get("lr_schedulers") or ()):
        index.add_count(
            f"scheduler {number}'s last_epoch", _entry(scheduler, "last_epoch"), "unrelated"
        )
