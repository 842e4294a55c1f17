"""The folders of Hugging Face's Trainer."""

from pathlib import Path
from typing import Any

from optbench.checkpoints import dcp, deepspeed, trainer_names
from optbench.checkpoints.dcp_folder import is_dcp
from optbench.checkpoints.index import Index
from optbench.checkpoints.inert import fields_of
from optbench.checkpoints.state_dicts import Weights, add_all, groups_of, optimizers_in, weights_of
from optbench.checkpoints.weight_files import load_file, load_weights

STATE = "trainer_state.json"
_STATE_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0")
# Trainer writes these only together with the optimizer's state.
_BESIDE_STATE = ("scheduler.pt", "latest", "rng_state*.pth")
_WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
)


def load_model(index: Index, folder: Path) -> dict[str, Any]:
    if is_dcp(shards := folder / "pytorch_model_fsdp_0"):
        return dict(dcp.load(index, shards).get("model", {}))
    return load_weights(index, folder, *_WEIGHT_FILES)


def _saved(index: Index, path: Path) -> dict[str, Any]:
    return fields_of(load_file(index, path)) if path.exists() else {}


def _read_state(index: Index, folder: Path, weights: Weights, path: Path) -> None:
    saved = dcp.load(index, path) if path.is_dir() else load_file(index, path)
    optimizers = [groups_of(index, found) for found in optimizers_in(saved)]
    if len(optimizers) == 1 and not all(m.is_exact for _, own in optimizers[0] for m in own):
        try:
            trainer_names.name_members(index, folder, optimizers[0], weights)
        except trainer_names.NoNamesError as error:
            index.notes.append(f"tensors go by their indices in {path.name}, since {error}")
    if not weights:
        index.missing.append("the folder has no file of the model's weights")
    if not (folder / "scheduler.pt").exists():
        index.missing.append("scheduler.pt is not there, so a resume would drop the optimizer too")
    if not optimizers:
        index.unread.append((path.name, "it holds no optimizer's state_dict"))
    add_all(index, optimizers, {"": weights})


def _add_counts(index: Index, folder: Path, state: dict[str, Any], may_skip: bool) -> None:
    relation = "with_skips" if may_skip else "equal"
    index.add_count(f"{STATE}'s global_step", state.get("global_step"), relation)
    # Trainer steps a LambdaLR with the optimizer. One that watches a metric counts evaluations.
    if "lr_lambdas" in (scheduler := _saved(index, folder / "scheduler.pt")):
        index.add_count("scheduler.pt's last_epoch", scheduler.get("last_epoch"), relation)


def _explain_absence(index: Index, folder: Path) -> None:
    if others := sorted(folder.glob("*optimizer*")):
        index.unread.append((others[0].name, "it has one rank's share, and can be checked alone"))
    elif beside := [path for name in _BESIDE_STATE for path in sorted(folder.glob(name))]:
        index.missing.append(f"{beside[0].name} is there, and the optimizer's state is not")


def is_trainers(folder: Path) -> bool:
    """Its output folder may have the last state and weights too, beside the checkpoints."""
    is_unfinished = all((folder / name).exists() for name in ("training_args.bin", "optimizer.pt"))
    return is_unfinished or (folder / STATE).exists() and not any(folder.glob("checkpoint-*/"))


def read_trainer(index: Index, folder: Path) -> None:
    state = index.open(folder / STATE).json() if (folder / STATE).exists() else {}
    if not state:
        index.missing.append(f"{STATE}, which Trainer writes last, is not there")
    arguments = _saved(index, folder / "training_args.bin")
    may_skip = bool(arguments.get("fp16")) or (folder / "scaler.pt").exists()
    weights = weights_of(load_model(index, folder))
    whole = [path for name in _STATE_FILES if (path := folder / name).exists()]
    engines = [path for path in folder.glob("global_step*/") if deepspeed.is_deepspeed(path)]
    index.kind = "Hugging Face Trainer"
    index.ranks = max(len(list(folder.glob("rng_state_*.pth"))), 1)
    if whole:
        _read_state(index, folder, weights, whole[0])
    elif engines:
        deepspeed.read(index, max(engines), weights)
        index.kind, may_skip = f"Hugging Face Trainer with {index.kind}", True
    else:
        add_all(index, [], {"": weights})
        _explain_absence(index, folder)
    _add_counts(index, folder, state, may_skip)
    index.planned_steps = state.get("max_steps")
    index.max_norm = index.max_norm or arguments.get("max_grad_norm")
