"""The folders of Hugging Face's Trainer, and of Accelerate's save_state."""

from pathlib import Path
from typing import Any

from optbench.checkpoints import trainer_names
from optbench.checkpoints.index import Index
from optbench.checkpoints.inert import fields_of
from optbench.checkpoints.state_dicts import Weights, add_all, groups_of, optimizers_in, weights_of
from optbench.checkpoints.weight_files import load_file, load_weights

STATE = "trainer_state.json"
WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
)


def _saved(index: Index, path: Path) -> dict[str, Any]:
    return fields_of(load_file(index, path)) if path.exists() else {}


def _read_state(index: Index, folder: Path, weights: Weights, path: Path) -> None:
    optimizers = [groups_of(index, found) for found in optimizers_in(load_file(index, path))]
    if len(optimizers) == 1 and not all(m.is_exact for _, own in optimizers[0] for m in own):
        try:
            trainer_names.name_members(index, folder, optimizers[0], weights)
        except trainer_names.NoNamesError as error:
            index.notes.append(f"Tensors go by their indices in {path.name}, since {error}.")
    if not optimizers:
        index.unread.append((path.name, "it holds no optimizer's state_dict"))
    add_all(index, optimizers, {"": weights})


def _add_counts(index: Index, folder: Path, state: dict[str, Any], may_skip: bool) -> None:
    relation = "with_skips" if may_skip else "equal"
    index.add_count(f"{STATE}'s global_step", state.get("global_step"), relation)
    # Trainer steps a LambdaLR with the optimizer. One that watches a metric counts evaluations.
    if "lr_lambdas" in (scheduler := _saved(index, folder / "scheduler.pt")):
        index.add_count("scheduler.pt's last_epoch", scheduler.get("last_epoch"), relation)


def read_trainer(index: Index, folder: Path) -> None:
    state = index.open(folder / STATE).json()
    arguments = _saved(index, folder / "training_args.bin")
    may_skip = bool(arguments.get("fp16")) or (folder / "scaler.pt").exists()
    weights = weights_of(load_weights(index, folder, *WEIGHT_FILES))
    whole = [path for name in ("optimizer.pt", "optimizer.bin") if (path := folder / name).exists()]
    index.kind = "Hugging Face Trainer"
    index.ranks = max(len(list(folder.glob("rng_state_*.pth"))), 1)
    if whole:
        _read_state(index, folder, weights, whole[0])
    else:
        add_all(index, [], {"": weights})
        # Trainer writes these only together with the optimizer's state.
        if beside := [*folder.glob("scheduler.pt"), *folder.glob("rng_state*.pth")]:
            index.missing.append(f"{beside[0].name} is there, and the optimizer's state is not")
    if index.optimizers:
        _add_counts(index, folder, state, may_skip)
    index.planned_steps = state.get("max_steps")
    index.max_norm = index.max_norm or arguments.get("max_grad_norm")
