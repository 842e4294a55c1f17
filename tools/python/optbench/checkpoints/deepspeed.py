"""DeepSpeed's checkpoints, at each stage of ZeRO."""

import math
import re
from pathlib import Path
from typing import Any

from optbench.checkpoints.arrays import Array, Joined, Shape, shape_of
from optbench.checkpoints.index import Index
from optbench.checkpoints.inert import Inert
from optbench.checkpoints.optimizer_state import Groups, Member, add_optimizer, is_floating
from optbench.checkpoints.state_dicts import (
    Weights,
    add_weights,
    groups_of,
    optimizers_in,
    weights_of,
)
from optbench.checkpoints.torch_file import number_in
from optbench.checkpoints.weight_files import load_file
from optbench.naming import unwrapped_name

Saved = dict[str, Any]
# Where a rank has a part of a parameter: the rank, the first element in its partition, the count.
Fragments = list[tuple[int, int, int]]

_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_(model|optim)_states\.pt")
_MOST_RANKS = 2**20
_MOMENTUM = "momentum_buffer"
_MASTER = "fp32 master"  # its key among a partition's arrays


def files_in(folder: Path, kind: str) -> dict[int, dict[int, Path]]:
    """Those of the "model" or of the "optim", by model-parallel and then data-parallel rank."""
    found: dict[int, dict[int, Path]] = {}
    for path in sorted(folder.iterdir()):
        if (name := _FILE.fullmatch(path.name)) and name[3] == kind:
            found.setdefault(int(name[2]), {})[int(name[1] or 0)] = path
    return found


def is_deepspeed(folder: Path) -> bool:
    return any(_FILE.fullmatch(path.name) for path in folder.iterdir())


def stage_of(saved: Saved) -> int:
    """BF16_Optimizer, which partitions as stage 1 does, saves none."""
    stage = saved.get("zero_stage", 1)
    return int(stage.args[0] if isinstance(stage, Inert) else stage)


def _note_absent(index: Index, what: str, present: Any, count: int) -> None:
    if absent := [rank for rank in range(min(count, _MOST_RANKS)) if rank not in present]:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        index.missing.append(f"of {count} ranks, rank {absent[0]}{more} left no file of {what}")


class _Partitions:
    """One flat group, as each rank that is there has its partition of it."""

    def __init__(self, index: Index, ranks: dict[int, Saved], number: int, key: Any) -> None:
        self.index, self.ranks = index, {}
        for rank, saved in ranks.items():
            masters = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
            self.ranks[rank] = _inner(saved)["state"].get(key, {}) | {_MASTER: masters[number]}
        counts = {rank: number_in(own.get("step")) for rank, own in self.ranks.items()}
        if len(set(counts.values())) > 1:
            low, high = (pick(counts, key=lambda rank: counts[rank] or 0) for pick in (min, max))
            index.missing.append(
                f"rank {low} has counted {counts[low] or 0} steps and rank {high} {counts[high]},"
                " so their files are not of one save"
            )

    def _joined(self, key: str, shape: Shape, fragments: Fragments) -> Array | None:
        pieces = []
        for rank, first, count in fragments:
            array = self.ranks[rank].get(key)
            if not is_floating(array) or first + count > array.length:
                self.index.missing.append(f"rank {rank} lacks all or a part of its {key}")
                return None
            pieces.append((array, first, count))
        return Joined(shape, pieces)

    def member(self, name: str, shape: Shape, fragments: Fragments) -> Member | None:
        """None if a rank that has a part of it is not there."""
        fragments = [part for part in fragments if part[0] in self.ranks and part[2] > 0]
        if sum(count for _, _, count in fragments) != math.prod(shape):
            if not self.index.missing:
                self.index.missing.append(f"the ranks do not have the whole of {name}")
            return None
        state: Saved = {}
        for rank, _, _ in fragments:
            state = self.ranks[rank] | state
        for key, value in state.items():
            if isinstance(value, Array) and value.shape and key != "step":
                state[key] = self._joined(key, shape, fragments)
        master = state.pop(_MASTER, None)
        return Member(unwrapped_name(name), True, state, master=master, shape=shape)


def _inner(saved: Saved) -> Saved:
    return dict(saved.get("base_optimizer_state") or saved["optimizer_state_dict"])


def _partition_length(saved: Saved, number: int) -> int:
    """Stages 1 and 2 save a master without its padding, and BF16_Optimizer with it."""
    padding = saved["group_paddings"][number] if "zero_stage" in saved else 0
    return int(saved["single_partition_of_fp32_groups"][number].length + padding)


def _places(ranks: dict[int, Saved], number: int, shapes: Saved) -> dict[str, Fragments]:
    """The parameters lie in the order of `shapes`. The files' param_slice_mappings are not used:
    with round_robin_gradients, they give the places that the parameters had before reordering."""
    length = max(_partition_length(saved, number) for saved in ranks.values())
    gaps = next(iter(ranks.values())).get("param_alignment_paddings")
    places, start = {}, 0
    for at, (name, shape) in enumerate(shapes.items()):
        end = start + math.prod(shape)
        holders = range(start // length, min(-(-end // length), _MOST_RANKS))
        cuts = [
            (rank, max(start - rank * length, 0), min(end - rank * length, length))
            for rank in holders
        ]
        places[name] = [(rank, first, last - first) for rank, first, last in cuts]
        start = end + (gaps[number][at] if gaps else 0)
    return places


def _whole_momenta(partitions: _Partitions, places: dict[str, Fragments], shapes: Saved) -> Weights:
    """Under stages 1 and 2, Muon's buffer holds the whole of each matrix that the rank touches."""
    buffers = {
        rank: own.pop(_MOMENTUM) for rank, own in partitions.ranks.items() if _MOMENTUM in own
    }
    found, taken = {}, dict.fromkeys(buffers, 0)
    for name, fragments in places.items():
        for rank in (rank for rank, _, _ in fragments if rank in buffers):
            found[name] = buffers[rank].part(taken[rank], shape_of(shapes[name]))
            taken[rank] += found[name].length
    return found


def _split_groups(index: Index, ranks: dict[int, Saved], model: Saved) -> Groups:
    """Stages 1 and 2 cut each flat group into one range for each rank."""
    first, groups = next(iter(ranks.values())), []
    offload = model["ds_config"].get("zero_optimization", {}).get("offload_optimizer") or {}
    keeps_whole = "zero_stage" in first and offload.get("device") != "cpu"
    for number, group in enumerate(_inner(first)["param_groups"]):
        if group.get("moe"):
            index.unread.append((f"group {number}", "optbench does not put experts together"))
            continue
        partitions = _Partitions(index, ranks, number, group["params"][0])
        places = _places(ranks, number, shapes := model["param_shapes"][number])
        is_whole = keeps_whole and group.get("use_muon")
        momenta = _whole_momenta(partitions, places, shapes) if is_whole else {}
        members = []
        for name, shape in shapes.items():
            if member := partitions.member(name, shape_of(shape), places[name]):
                member.state |= {_MOMENTUM: momenta[name]} if name in momenta else {}
                members.append(member)
        groups.append((group, members))
    return groups


def _shares(length: int, ranks: int, first: int = 0) -> Fragments:
    share = -(-length // ranks)
    return [(rank, first, min(share, length - rank * share)) for rank in range(ranks)]


def _interleaved_groups(index: Index, ranks: dict[int, Saved], model: Saved) -> Groups:
    """Stage 3 gives each rank an equal share of every parameter, and steps by sub-groups."""
    first, groups, number = next(iter(ranks.values())), [], 0
    world = min(first["partition_count"], _MOST_RANKS)
    if first.get("ds_zero_partition_groups"):
        index.unread.append(("the optimizer's state", "optbench does not put experts together"))
        return []
    for group in _inner(first)["param_groups"]:
        members = []
        for key in group["params"]:
            partitions, start = _Partitions(index, ranks, number, key), 0
            for name, shape in model["param_shapes"][number].items():
                fragments = _shares(math.prod(shape), world, start)
                members.append(partitions.member(name, shape_of(shape), fragments))
                start += fragments[0][2]
            number += 1
        groups.append((group, [member for member in members if member]))
    return groups


def frozen_weights(models: dict[int, Saved], world: int) -> Weights:
    """Under stage 3, each rank's file has its share of each."""
    weights = {}
    shapes = next(iter(models.values())).get("frozen_param_shapes") or {}
    for name, shape in shapes.items() if len(models) == world else ():
        shares = [share for share in _shares(math.prod(shape), world) if share[2] > 0]
        pieces = [(models[r]["frozen_param_fragments"][name], 0, count) for r, _, count in shares]
        weights[name] = Joined(shape_of(shape), pieces)
    return weights_of(weights)


def _unpartitioned(index: Index, model: Saved) -> Groups:
    """Without ZeRO, no names are saved. Under fp16 a group's parameters may be one flat tensor."""
    wrapper = model["optimizer"]
    groups = groups_of(index, optimizers_in(wrapper)[0])
    masters = wrapper.get("fp32_groups") or [[flat] for flat in wrapper.get("fp32_groups_flat", ())]
    for (_, members), own in zip(groups, masters, strict=False):
        for member, master in zip(members, own, strict=True):
            member.master = master
    return groups


def _read_part(
    index: Index, models: dict[int, Saved], state_files: dict[int, Path]
) -> tuple[Groups, Weights]:
    """What one model-parallel rank holds."""
    ranks = {rank: load_file(index, path) for rank, path in sorted(state_files.items())}
    ranks = {rank: saved["optimizer_state_dict"] for rank, saved in ranks.items()}
    model = next(iter(models.values()))
    # Stage 3 leaves an empty tensor in the place of each parameter.
    weights = {k: v for k, v in weights_of(model.get("module") or {}).items() if v.length}
    if not model.get("param_shapes"):
        return _unpartitioned(index, model) if model.get("optimizer") else [], weights
    # MiCS partitions over fewer ranks than there are. Stages 1 and 2 give a count for each group.
    count = next((saved["partition_count"] for saved in ranks.values()), model["dp_world_size"])
    world = max(count) if isinstance(count, list) else count
    _note_absent(index, "its optimizer's state", ranks, world)
    if not ranks:
        return [], weights
    stage = stage_of(next(iter(ranks.values())))
    index.kind, index.is_state_sharded = f"DeepSpeed ZeRO-{stage}", world > 1
    if stage < 3:
        return _split_groups(index, ranks, model), weights
    _note_absent(index, "its model's state", models, world)
    return _interleaved_groups(index, ranks, model), weights | frozen_weights(models, world)


def add_run(index: Index, model: Saved) -> None:
    """The counts and settings of the engine."""
    config = model.get("ds_config") or {}
    version = tuple(map(int, re.findall(r"\d+", str(model.get("ds_version")))[:2]))
    # The fp16 wrappers, and ZeRO in older releases, take a step to make the state.
    index.may_have_dummy_step = version < (0, 15) or not model.get("param_shapes")
    index.ranks = max(min(model["dp_world_size"] * _model_parts(model), _MOST_RANKS), 1)
    index.max_norm = config.get("gradient_clipping")
    steps = model["global_steps"] - model["skipped_steps"]
    index.add_count("DeepSpeed's global_steps less its skipped_steps", steps, "equal")
    scheduler = config.get("scheduler") or {}
    settings = scheduler.get("params", {})
    index.planned_steps = settings.get("total_num_steps")
    schedule = {"peak_lr": settings.get("warmup_max_lr", settings.get("cycle_max_lr"))}
    if scheduler.get("type") == "OneCycle" and settings.get("cycle_momentum", True):
        schedule["largest_beta1"] = settings.get("cycle_max_mom", 0.9)
    for group in index.groups:
        group |= {key: value for key, value in schedule.items() if isinstance(value, float)}


def _model_parts(model: Saved) -> int:
    """Sequence-parallel ranks name their files as model-parallel ones, and have the whole model."""
    if degrees := model.get("checkpoint_parallel_dimensions"):
        return int(degrees["pp_degree"] * degrees["tp_degree"])
    is_by_sequence = model["ds_config"].get("sequence_parallel_size", 1) > 1
    return 1 if is_by_sequence else int(model["mp_world_size"])


def _as_one_part(files: dict[int, dict[int, Path]]) -> dict[int, dict[int, Path]]:
    return {0: {rank: path for own in files.values() for rank, path in own.items()}}


def read(index: Index, folder: Path, gathered: Weights | None = None) -> None:
    """`gathered` are the whole weights, if a trainer saved those too."""
    index.kind = "DeepSpeed"
    model_files, state_files = files_in(folder, "model"), files_in(folder, "optim")
    if not model_files:
        index.missing.append("no file of the model's state names the optimizer's")
        return
    if (folder / "offloaded_tensors").exists() or any(folder.glob("expp_rank_*")):
        index.unread.append(("the optimizer's state", "it is on NVMe, or with the experts"))
        return
    paths = [path for files in model_files.values() for path in files.values()]
    saved = {path: load_file(index, path) for path in paths}
    if (parts := _model_parts(model := saved[paths[0]])) == 1 and model["mp_world_size"] > 1:
        model_files, state_files = _as_one_part(model_files), _as_one_part(state_files)
    parts = max(parts, 1 + max(state_files, default=0))
    _note_absent(index, "its part of the model", model_files, parts)
    groups: Groups = []
    weights: Weights = {}
    for part, files in sorted(model_files.items()):
        models = {rank: saved[path] for rank, path in files.items()}
        own_groups, own_weights = _read_part(index, models, state_files.get(part, {}))
        if len(model_files) == 1 and index.kind.endswith("3"):
            own_weights = {k: v for k, v in (gathered or {}).items() if v.length} | own_weights
        # A file does not say how the model-parallel ranks' tensors fit together.
        suffix = f" of mp_rank_{part:02}" if len(model_files) > 1 else ""
        for member in (member for _, members in own_groups for member in members):
            member.param = own_weights.get(member.name) if member.is_exact else None
            member.name += suffix
        groups += own_groups
        weights |= {name + suffix: array for name, array in own_weights.items()}
    if groups:
        add_optimizer(index, groups)
    add_weights(index, weights)
    add_run(index, model)
