"""Finds the optimizers' state_dicts and the models' weights in whatever a job saved."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from optbench.checkpoints.arrays import Array, Stored
from optbench.checkpoints.index import Index, SavedTensor
from optbench.checkpoints.inert import Inert, fields_of
from optbench.checkpoints.low_bit import NESTED, unwrapped
from optbench.checkpoints.optimizer_state import Groups, Member, add_optimizer, is_floating
from optbench.checkpoints.torch_file import number_in
from optbench.naming import unwrapped_name

Weights = dict[str, Array]
Keys = tuple[str, ...]  # those that lead to a place in the saved object

_FLAT_GROUP = "param_groups."
_MOST_DEPTH = 8
_MODEL_KEYS = ("", "model", "state_dict", "model_state_dict", "model_state", "module", "net")


def _is_flattened(fields: dict[Any, Any]) -> bool:
    return any(isinstance(key, str) and key.startswith(_FLAT_GROUP) for key in fields)


def _unflattened(flat: dict[str, Any]) -> dict[str, Any]:
    """DCP's flattened form has the keys state.NAME.KEY and param_groups.NAME.KEY. Parameters whose
    settings are the same become one group."""
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        name, _, setting = key.removeprefix(_FLAT_GROUP).rpartition(".")
        if key.startswith(_FLAT_GROUP) and setting != "param_names":
            settings[name][setting] = number_in(value)
    for key in (key for key in flat if key.startswith("state.")):
        parts = key.split(".")[1:]
        # A key of the state has dots too, if its value was nested.
        cuts = range(len(parts) - 1, 0, -1)
        cut = next((cut for cut in cuts if ".".join(parts[:cut]) in settings), len(parts) - 1)
        state[".".join(parts[:cut])][".".join(parts[cut:]).removeprefix(f"{NESTED}.")] = flat[key]
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        groups.setdefault(repr(sorted(own.items())), own | {"params": []})["params"].append(name)
    return {"state": state, "param_groups": list(groups.values())}


def _is_optimizer(value: Any) -> bool:
    if _is_flattened(fields := fields_of(value)):
        return True
    return isinstance(fields.get("param_groups"), list | tuple) and isinstance(
        fields.get("state", {}), dict
    )


def _places(value: Any, keys: Keys, seen: set[int]) -> Iterator[tuple[Keys, Any]]:
    """Each dict, list of tensors and optimizer, but nothing inside an optimizer."""
    if not isinstance(value, dict | list | tuple | Inert) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict) or _is_optimizer(value):
        yield keys, value
    elif isinstance(value, list | tuple) and value and all(map(is_floating, value)):
        # An average of the weights may be kept as a list.
        yield keys, {str(number): item for number, item in enumerate(value)}
    if not isinstance(value, Inert) and not _is_optimizer(value) and len(keys) < _MOST_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, (*keys, str(key)), seen)


def optimizers_in(saved: Any) -> list[dict[str, Any]]:
    found = [fields_of(value) for _, value in _places(saved, (), set()) if _is_optimizer(value)]
    return [_unflattened(fields) if _is_flattened(fields) else fields for fields in found]


def scheduler_position(saved: Any) -> int | None:
    """The largest, if several are composed. One that waits for a plateau counts evaluations."""
    found = [fields_of(value) for _, value in _places(saved, (), set())]
    own = [f for f in found if f.keys() & {"base_lrs", "_last_lr"} and "patience" not in f]
    return max((f["last_epoch"] for f in own if type(f.get("last_epoch")) is int), default=None)


def optimizer_labels(saved: Any) -> list[str]:
    """The keys that they were saved under, which do not depend on the order of a dict."""
    paths = [keys for keys, value in _places(saved, (), set()) if _is_optimizer(value)]
    last = [".".join(keys[-1:]) for keys in paths]
    return last if len(set(last)) == len(last) else [".".join(keys) for keys in paths]


def has_loss_scaler(saved: Any) -> bool:
    return any("_growth_tracker" in fields_of(value) for _, value in _places(saved, (), set()))


def groups_of(index: Index, state_dict: dict[str, Any]) -> Groups:
    """A parameter is listed by its index, by its name, or, if the optimizer itself was pickled, as
    the tensor that it is."""
    state, groups, position = dict(state_dict.get("state", {})), [], 0
    for group in state_dict["param_groups"]:
        members, keys = [], group.get("params") or ()
        names = group.get("param_names") or ()
        for key, name in zip(keys, names if len(names) == len(keys) else keys, strict=True):
            # A key that is a name is the model's own. `param_names` are what the job passed.
            known = key if isinstance(key, str) else name
            is_exact = isinstance(known, str)
            label = unwrapped_name(known) if is_exact else f"#{position}"
            # DCP makes every key of a dict a string.
            own = state.pop(key if key in state else str(key), {})
            param = key if is_floating(key) else None
            members.append(Member(label, is_exact, dict(own), param))
            position += 1
        groups.append(({k: v for k, v in group.items() if k != "params"}, members))
    for key, own in state.items():
        if isinstance(own, dict) and any(isinstance(value, Array) for value in own.values()):
            index.unread.append((f"the state under the key {key!r:.80}", "no group lists that key"))
    return groups


def weights_of(state_dict: dict[Any, Any]) -> Weights:
    found = {name: unwrapped(value) for name, value in state_dict.items() if isinstance(name, str)}
    return {unwrapped_name(name): value for name, value in found.items() if is_floating(value)}


def models_in(saved: Any, optimizers: list[Groups]) -> dict[str, Weights]:
    """By the prefix that their names get, which is empty for the only model or the plain one."""
    known = {member.name for groups in optimizers for _, own in groups for member in own}
    found = {}
    for keys, value in _places(saved, (), set()):
        if _is_optimizer(value):
            continue
        weights = weights_of(value)
        # A tensor beside other things, such as the best loss so far, is no weight.
        if not all(isinstance(item, Array | Inert) for item in value.values()):
            weights = {k: v for k, v in weights.items() if "." in k or k in known}
        if any(array.shape for array in weights.values()):
            found[keys] = weights
    plain = [keys for keys in found if all(key in _MODEL_KEYS for key in keys)]
    main = next(iter(found)) if len(found) == 1 else plain[0] if len(plain) == 1 else None
    # Beside the model, a dict whose keys are not like its names holds such things as metrics.
    if main is not None:
        like = found[main].keys() | {"weight", "bias", "0"}
        found = {k: own for k, own in found.items() if any("." in n or n in like for n in own)}
    return {"" if keys == main else "".join(f"{k}." for k in keys): found[keys] for keys in found}


def _prefix_of(names: set[str], models: dict[str, Weights]) -> str | None:
    """That of the plain model if it has most of these parameters, as its average has too. Else that
    of the only model that has them all."""
    if 2 * len(names & models.get("", {}).keys()) > len(names):
        return ""
    holders = [prefix for prefix, weights in models.items() if names and names <= weights.keys()]
    return holders[0] if len(holders) == 1 else "" if "" in models else None


def _identity(array: Array) -> Any:
    if isinstance(array, Stored) and array.length:
        return array.file, array.offset, array.shape, array.strides
    return array


def add_weights(index: Index, weights: Weights) -> None:
    """Adds those that no tensor of the index has already. A tied one becomes an alias."""
    names = {tensor.name for tensor in index.tensors}
    params = ((tensor.arrays.get("param"), number) for number, tensor in enumerate(index.tensors))
    seen = {_identity(param): number for param, number in params if param is not None}
    index.model_order += weights
    for name, array in weights.items():
        if name in names:
            continue
        if (owner := seen.setdefault(_identity(array), len(index.tensors))) < len(index.tensors):
            index.aliases.append((name, owner))
        else:
            index.tensors.append(SavedTensor(name, True, array.shape, {"param": array}))


def _note_absent_weights(index: Index, names: set[str], weights: Weights) -> None:
    """A job may save only a part of its model on purpose, but hardly all except a few weights."""
    absent = sorted(names - weights.keys())
    if 0 < len(absent) <= len(names) / 2:
        index.unread.append(
            (f"the weight {absent[0]}", "the optimizer has it, and the model does not")
        )


def add_all(
    index: Index, optimizers: list[Groups], models: dict[str, Weights], labels: Sequence[str] = ()
) -> None:
    """`labels` tell several optimizers apart; by default they are numbered."""
    flat = [[member for _, own in groups for member in own] for groups in optimizers]
    names = [{member.name for member in members if member.is_exact} for members in flat]
    prefixes = [_prefix_of(own, models) for own in names]
    full = [
        {(prefix or "") + name for name in own} for prefix, own in zip(prefixes, names, strict=True)
    ]
    uses = Counter(name for own in full for name in own)
    for number, (prefix, members) in enumerate(zip(prefixes, flat, strict=True)):
        # A name that two optimizers have may be that of two models' parameters.
        is_ambiguous = any(uses[name] > 1 for name in full[number])
        for member in members:
            if is_ambiguous or (len(flat) > 1 and not member.is_exact):
                member.name = f"optimizer {labels[number] if labels else number} {member.name}"
            elif member.is_exact and prefix is not None:
                member.param = member.param or models[prefix].get(member.name)
                member.name = prefix + member.name
        if prefix is not None and not is_ambiguous:
            _note_absent_weights(index, names[number], models[prefix])
        add_optimizer(index, optimizers[number])
    for prefix, weights in models.items():
        add_weights(index, {prefix + name: array for name, array in weights.items()})
