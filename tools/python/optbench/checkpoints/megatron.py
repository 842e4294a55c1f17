"""Megatron's distributed checkpoints, of the format torch_dist."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from optbench.checkpoints.arrays import Array
from optbench.checkpoints.dcp_folder import Chunk, DcpFolder, joined
from optbench.checkpoints.files import File, foreign
from optbench.checkpoints.index import Index
from optbench.checkpoints.inert import fields_of
from optbench.checkpoints.megatron_buckets import MASTER, Bucket, Model, members_of
from optbench.checkpoints.optimizer_state import Groups, Member, add_optimizer, is_floating
from optbench.checkpoints.state_dicts import add_weights, optimizers_in
from optbench.checkpoints.torch_file import number_in
from optbench.checkpoints.weight_files import load_file
from optbench.naming import unwrapped_name
from optbench.specs import RULES, Group

_CHAINED = r"(?:chained_(?P<chain>\d+)\.)*optimizer\."
_OF_OPTIMIZER = re.compile(_CHAINED)
_BY_NAME = re.compile(_CHAINED + r"state\.(?P<key>\w+)\.(?P<name>.+)")
_OF_RANK = _CHAINED + r"distributed\.dp_group_idx_(?P<part>\d+)\."
_IN_BUCKET = re.compile(
    _OF_RANK + r"gbuf_idx_(?P<buffer>\d+)\..+\.bucket_idx_(?P<bucket>\d+)\.(?P<key>\w+)"
)
_OBJECT = re.compile(_OF_RANK + r"(?P<kind>optimizer|param_state)/.*")
_STACKED = re.compile(r"(.*\blayers)\.(?!\d+\.)(.+)")
_NARROW = {"exp_avg": "exp_avg_dtype", "exp_avg_sq": "exp_avg_sq_dtype"}


def is_megatron(folder: Path) -> bool:
    mark = folder / "metadata.json"
    has_mark = mark.is_file() and "sharded_backend" in File(mark).line()
    return has_mark or (folder / "common.pt").exists()


def _in_order(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _unstacked(saved: DcpFolder, key: str, name: str) -> Model:
    """Layers that are alike are saved as one tensor, with the layer as its first axis."""
    name = unwrapped_name(name)
    shape, chunks, stacked = saved.shape(key), saved.chunks(key), _STACKED.fullmatch(name)
    if not chunks:
        return {}
    if not (stacked and len(shape) > 1 and all(chunk.array.shape[0] == 1 for chunk in chunks)):
        return {name: (shape, chunks)}
    layers: Model = {}
    for chunk in chunks:
        own = Chunk(chunk.corner[1:], chunk.array.part(0, chunk.array.shape[1:]), chunk.rank)
        label = f"{stacked[1]}.{chunk.corner[0]}.{stacked[2]}"
        layers.setdefault(label, (shape[1:], []))[1].append(own)
    return layers


def _model(saved: DcpFolder) -> Model:
    found: Model = {}
    for key in saved.entries:
        if saved.is_tensor(key) and not _OF_OPTIMIZER.match(key):
            found |= _unstacked(saved, key, key)
    names = sorted(found, key=_in_order)
    return {name: found[name] for name in names if is_floating(found[name][1][0].array)}


def _named_members(saved: DcpFolder) -> list[Member]:
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in saved.entries:
        if (found := _BY_NAME.fullmatch(key)) and saved.is_tensor(key):
            for name, tensor in _unstacked(saved, key, found["name"]).items():
                states[name][found["key"]] = joined(*tensor)
    return [
        Member(name, True, state, master=state.pop(MASTER, None) or state.pop("fp32_param", None))
        for name, state in sorted(states.items(), key=lambda item: _in_order(item[0]))
    ]


def _label(found: re.Match[str], *numbers: Any) -> str:
    """The optimizer if there are several, the model-parallel rank, and the numbers."""
    return ".".join(
        str(part) for part in (found["chain"], found["part"], *numbers) if part is not None
    )


def _buckets(saved: DcpFolder) -> list[Bucket]:
    buckets: dict[str, Bucket] = {}
    for key in sorted(filter(_IN_BUCKET.fullmatch, saved.entries), key=_in_order):
        if (found := _IN_BUCKET.fullmatch(key)) and (chunks := saved.chunks(key)):
            label = f"bucket {_label(found, found['buffer'], found['bucket'])}"
            bucket = buckets.setdefault(label, Bucket(label, {}, []))
            bucket.arrays[found["key"]] = joined(saved.shape(key), chunks)
            if found["key"] == MASTER:
                bucket.chunks = sorted(chunks, key=lambda chunk: chunk.corner)
    for bucket in buckets.values():
        if not bucket.chunks:
            saved.index.missing.append(f"{bucket.label} has no masters")
    return [bucket for bucket in buckets.values() if bucket.chunks]


def _gathered_members(found: re.Match[str], state: dict[Any, Any]) -> Iterator[Member]:
    """dp_zero_gather_scatter keeps whole buffers, with zeros in the gaps and no mark of them."""
    for number, by_dtype in state.items():
        for own in by_dtype.values() if isinstance(number, int) else ():
            arrays = {key: value for key, value in own.items() if isinstance(value, Array)}
            yield Member(
                f"buffer {_label(found)} #{number}", False, arrays, master=arrays.pop(MASTER)
            )


def _groups_in(saved: Any) -> list[Group]:
    groups = []
    for optimizer in optimizers_in(saved):
        own = optimizer["param_groups"]
        steps = [optimizer.get("state", {}).get("common_step"), *(g.get("step") for g in own)]
        # A group that is empty on the rank that saved it may have no count.
        step = max((number_in(step) for step in steps if step is not None), default=None)
        groups += [group | {"step": step} for group in own]
    return groups


def _with_muon_settings(group: Group, arguments: dict[str, Any]) -> Group:
    """Muon's groups lack the settings of its iteration, and the job's arguments have them."""
    if "betas" in group or "dampening" in group:
        return group
    fields = [field for field in RULES["muon"].spec["fields"] if "index" not in field]
    return {f["name"]: arguments.get(f["axis"], f["default"]) for f in fields} | group


def _place_in_groups(index: Index, groups: list[Group], members: list[Member]) -> Groups:
    """A checkpoint does not say which group has a parameter. This follows Megatron's defaults."""
    placed: Groups = [(group, []) for group in groups]
    for member in members:
        has_betas = "momentum_buffer" not in member.state
        fitting = [own for own in placed if ("betas" in own[0]) == has_betas] or placed
        if len({repr(group.get("betas")) for group, _ in fitting}) != 1:
            why = "its group is not saved, and the groups have no one pair of betas"
            index.unread.append((f"the state of {member.name}", why))
            continue
        shape = next((array.shape for array in member.state.values()), ())
        decays = not member.is_exact or (len(shape) > 1 and not member.name.endswith(".bias"))
        min(fitting, key=lambda own: bool(own[0].get("wd_mult", 1)) != decays)[1].append(member)
    return [own for own in placed if own[1]]


def _holds_remainders(master: Array) -> bool:
    """The types that gather the state copy a master's low 16 bits into fp32, as whole numbers."""
    values = master.values(0, min(master.length, 4096))
    return bool((values == values.round()).all() and values.abs().max() > 256)


def _declare_formats(member: Member, arguments: dict[str, Any]) -> None:
    """The precision-aware optimizer saves its state unscaled, in fp32."""
    from optbench.adapters.nvidia import ENGINE_FORMATS

    if member.master and member.master.length and _holds_remainders(member.master):
        member.master.dtype = torch.int16
    arrays = {_NARROW[key]: array for key, array in member.state.items() if key in _NARROW}
    for setting, array in (arrays | {"main_params_dtype": member.master}).items():
        if is_floating(array):
            array.storage = ENGINE_FORMATS.get(arguments.get(setting))


def _common(index: Index, saved: DcpFolder) -> dict[str, Any]:
    if (path := saved.folder / "common.pt").exists():
        return dict(load_file(index, path))
    key = "common_state/shard_0_1"
    return dict((saved.value(key) or [{}])[0]) if key in saved.entries else {}


def read(index: Index, folder: Path) -> None:
    index.kind, saved = "Megatron", DcpFolder(index, folder)
    common, model = _common(index, saved), _model(saved)
    arguments = fields_of(common.get("args"))
    if saved.reshaped:
        raise foreign(folder, "its optimizer is of the older type fully_sharded_model_space")
    index.is_state_sharded = False
    groups, members = _groups_in(common.get("optimizer")), _named_members(saved)
    # Weights of 8 bits or fewer are saved in a wider dtype, and are not their masters' casts.
    casts = {} if arguments.get("fp8_param_gather") or arguments.get("fp4_param_gather") else model
    if buckets := _buckets(saved):
        index.kind = "Megatron dp_reshardable"
        members += members_of(index, buckets, casts)
    for key in sorted(filter(_OBJECT.fullmatch, saved.entries), key=_in_order):
        if (found := _OBJECT.fullmatch(key)) and (value := saved.value(key)):
            groups += _groups_in(value)
            members += _gathered_members(found, value[0]) if found["kind"] == "param_state" else ()
    if groups and not members:
        index.missing.append("it has the optimizer's groups, and none of its state")
    for member in members:
        member.param = joined(*casts[member.name]) if member.name in casts else None
        if arguments.get("use_precision_aware_optimizer"):
            _declare_formats(member, arguments)
    if members:
        groups = [_with_muon_settings(group, arguments) for group in groups]
        add_optimizer(index, _place_in_groups(index, groups, members))
        index.add_count("Megatron's iteration", common.get("iteration"), "with_skips")
        # With no loss scaler, Megatron skips a step only if it is told to.
        if arguments and not arguments.get("fp16"):
            index.add_count("Megatron's iteration", common.get("iteration"), "any_pace")
        index.is_state_sharded |= index.ranks > 1 and bool(
            arguments.get("use_distributed_optimizer")
        )
    add_weights(index, {name: joined(*tensor) for name, tensor in model.items()})
    index.planned_steps, index.max_norm = arguments.get("train_iters"), arguments.get("clip_grad")
