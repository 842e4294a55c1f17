"""DeepSpeed's universal checkpoints, which have a folder for each parameter."""

import math
from pathlib import Path
from typing import Any

from optbench.checkpoints.arrays import Array, shape_of
from optbench.checkpoints.deepspeed import Saved, add_run, files_in, frozen_weights, stage_of
from optbench.checkpoints.files import inside
from optbench.checkpoints.index import Index
from optbench.checkpoints.optimizer_state import Groups, Member, add_optimizer
from optbench.checkpoints.state_dicts import add_weights, weights_of
from optbench.checkpoints.weight_files import load_file
from optbench.naming import unwrapped_name

COMMON = "zero/optimizer_state.pt"


def _member(index: Index, folder: Path, name: str, shape: Any, state: Saved) -> Member:
    own = inside(folder / "zero", name, folder / COMMON)
    for path in sorted(own.glob("*.pt")):
        saved = load_file(index, path)
        value = saved["param"] if isinstance(saved, dict) else saved
        # The converter leaves the tensors of stage 3 flat.
        is_flat = isinstance(value, Array) and shape and value.shape == (math.prod(shape),)
        state[path.stem] = (
            value.part(0, shape_of(shape)) if is_flat and path.stem != "step" else value
        )
    if "fp32" not in state:
        index.missing.append(f"zero/{name} has no fp32.pt")
    return Member(unwrapped_name(name), True, state, master=state.pop("fp32", None))


def _listed(common: Saved, shapes: list[Saved]) -> list[list[tuple[str, Saved]]]:
    """For each group, its parameters' names, each with the state that it has no file for."""
    if stage_of(common) == 3:
        state = common["optimizer_state_dict"]["state"]
        return [
            [
                (n, {"step": state.get(k, {}).get("step")})
                for k in group["params"]
                for n in shapes[k]
            ]
            for group in common["param_groups"]
        ]
    order = {name: at for at, name in enumerate(name for own in shapes for name in own)}
    return [
        [(name, {}) for name in sorted(names, key=lambda name: order.get(name, len(order)))]
        for names in common.get("param_group_param_names") or shapes
    ]


def read(index: Index, folder: Path) -> None:
    index.kind = "DeepSpeed universal"
    if not (parts := files_in(folder, "model")):
        index.missing.append("no mp_rank_00_model_states.pt names the optimizer's state")
        return
    common = load_file(index, folder / COMMON)
    model = load_file(index, next(iter(parts[min(parts)].values())))
    shapes = {name: shape for own in model["param_shapes"] for name, shape in own.items()}
    # With model parallelism, the model's files have only parts of the weights.
    weights = weights_of(model.get("module") or {}) if len(parts) == 1 else {}
    weights = {name: array for name, array in weights.items() if array.length}
    if stage_of(common) == 3 and len(parts) == 1 and model.get("frozen_param_shapes"):
        models = {rank: load_file(index, path) for rank, path in parts[min(parts)].items()}
        weights |= frozen_weights(models, model["dp_world_size"])
    groups: Groups = []
    listed = _listed(common, model["param_shapes"])
    for group, names in zip(common["param_groups"], listed, strict=True):
        members = [_member(index, folder, name, shapes.get(name), own) for name, own in names]
        for member in members:
            member.param = weights.get(member.name)
        groups.append((group, members))
    add_optimizer(index, groups)
    add_weights(index, weights)
    add_run(index, model)
