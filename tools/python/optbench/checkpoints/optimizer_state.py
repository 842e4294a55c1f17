"""Puts one optimizer's groups and state into the index, whatever the layout they were found in."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch

from optbench.checkpoints.arrays import FLOAT, Array, Shape, floats
from optbench.checkpoints.index import Index, SavedTensor, is_count
from optbench.checkpoints.inert import Inert
from optbench.checkpoints.low_bit import UnreadableError, decoded
from optbench.checkpoints.rule_inference import UNKNOWN, Signature, infer
from optbench.checkpoints.torch_file import number_in
from optbench.specs import RULES, Group

# The keys that a group with no parameters lacks.
_VARYING = {"param_names", "step"}


@dataclass
class Member:
    """A parameter of a group. `state` has the optimizer's own keys."""

    name: str
    is_exact: bool
    state: dict[str, Any] = field(default_factory=dict)
    param: Array | None = None
    master: Array | None = None
    shape: Shape | None = None


Groups = list[tuple[Group, list[Member]]]


class _Compensated(Array):
    """A weight plus its Kahan compensation, as the recorder presents them."""

    def __init__(self, weight: Array, owed: Array) -> None:
        super().__init__(weight.shape, torch.float32)
        self.weight, self.owed = weight, owed

    def read(self, first: int, out: memoryview) -> None:
        self.weight.read(first, out)
        floats(out).add_(self.owed.values(first, len(out) // FLOAT))


class _Rejoined(Array):
    """A master of which Transformer Engine keeps only what the bf16 parameter lacks."""

    def __init__(self, param: Array, remainder: Array) -> None:
        super().__init__(param.shape, torch.float32)
        self.param, self.remainder, self.storage = param, remainder, {"dtype": "remainder"}

    def read(self, first: int, out: memoryview) -> None:
        self.param.read(first, out)
        floats(out).view(torch.int32).add_(self.remainder.values(first, len(out) // FLOAT).int())


def is_floating(value: Any) -> TypeGuard[Array]:
    """A float of 8 bits is a code, and means nothing without a scale."""
    return isinstance(value, Array) and value.dtype.is_floating_point and value.dtype.itemsize > 1


def _floating_in(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Array]]:
    if is_floating(value):
        yield key, value
    elif isinstance(value, dict | list | tuple) and depth < 3:
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _floating_in(f"{key}.{inner}", item, depth + 1)


def _moments(index: Index, member: Member, signature: Signature) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for key, value in member.state.items():
        if key == "step" or key in signature.extras.split():
            continue
        found = dict(_floating_in(signature.renames.get(key, key), value))
        # An unknown rule's key must not pass for the model's weight or the master.
        arrays |= {f"state.{k}" if k in ("param", "master") else k: v for k, v in found.items()}
        if not found and isinstance(value, Array | Inert) and getattr(value, "length", 2) > 1:
            form = value.dtype if isinstance(value, Array) else value.name
            index.unread.append((f"{key} of {member.name}", f"optbench cannot decode {form}"))
    return arrays


def _weights(index: Index, member: Member, signature: Signature) -> dict[str, Array]:
    param, master = member.param, member.master
    own = member.state.get("master_param") if signature is not UNKNOWN else None
    # Transformer Engine gives an fp32 parameter a master too, and never updates it.
    if master is None and isinstance(own, Array) and not (param and param.dtype == torch.float32):
        master = own
    if master is not None and master.dtype == torch.int16:
        if param is not None and param.dtype == torch.bfloat16 and param.length == master.length:
            master = _Rejoined(param, master)
        else:
            why = "it holds only the low bits, and the parameter's are not known to be its own"
            index.unread.append((f"the master of {member.name}", why))
            master = None
    return {key: array for key, array in (("param", param), ("master", master)) if array}


def _shape(member: Member, arrays: dict[str, Array]) -> Shape:
    if member.shape is not None:
        return member.shape
    if weight := arrays.get("param") or arrays.get("master"):
        return weight.shape
    return shape_implied(member.state) or ()


def shape_implied(state: dict[str, Any]) -> Shape | None:
    """The parameter's shape, as far as its state shows it."""
    arrays = {key: value for key, value in state.items() if is_floating(value) and key != "step"}
    if "row_var" in arrays and "col_var" in arrays:
        return (*arrays["row_var"].shape[:-1], *arrays["col_var"].shape[-1:])
    if "exp_avg_sq_row" in arrays and "exp_avg_sq_col" in arrays:
        return (*arrays["exp_avg_sq_row"].shape, *arrays["exp_avg_sq_col"].shape[-1:])
    largest = max(arrays.values(), key=lambda a: (a.length, len(a.shape)), default=None)
    return None if largest is None else largest.shape


def _shape_factors(arrays: dict[str, Array], shape: Shape) -> None:
    """Adafactor's averages get the weight's shape, with 1 for the axis that is averaged over."""
    for slot, axis in (("row_var", len(shape) - 1), ("col_var", len(shape) - 2)):
        wanted = (*shape[:axis], 1, *shape[axis + 1 :])
        if (
            len(shape) >= 2
            and slot in arrays
            and arrays[slot].shape == shape[:axis] + shape[axis + 1 :]
        ):
            arrays[slot] = arrays[slot].part(0, wanted)


def _count(index: Index, member: Member, group: Group) -> int | None:
    if not member.state:
        return None
    count = number_in(member.state.get("step", group.get("step")))
    if isinstance(count, float) and not is_count(count):
        index.missing.append(f"{member.name} has {count} in the place of its count of steps")
    return int(count) if is_count(count) else None


def _tensor(index: Index, member: Member, group: Group, signature: Signature) -> SavedTensor:
    arrays = _weights(index, member, signature) | _moments(index, member, signature)
    shape = _shape(member, arrays)
    if signature.rule == "adafactor":
        _shape_factors(arrays, shape)
    if signature.rule == "optimi_adam" and is_floating(owed := member.state.get("kahan_comp")):
        if member.param is not None and member.param.shape == owed.shape:
            arrays["compensated_weight"] = _Compensated(member.param, owed)
        else:
            arrays["kahan_comp"] = owed
    count = _count(index, member, group)
    return SavedTensor(member.name, member.is_exact, shape, arrays, len(index.groups), count)


def decode(index: Index, groups: Groups) -> None:
    """Decodes each member's low-bit state, and drops the members whose state cannot be."""
    for _, members in groups:
        readable = []
        for member in members:
            try:
                member.state = decoded(member.state)
                readable.append(member)
            except UnreadableError as error:
                index.unread.append((f"the state of {member.name}", str(error)))
        members[:] = readable


def _has_another_shape(members: list[Member], signature: Signature) -> bool:
    """Whether a rule's moments are of unlike shapes in most tensors, as NovoGrad's are."""
    if signature is UNKNOWN or any("span" in s for s in RULES[signature.rule].spec["slots"]):
        return False
    shapes = [
        {member.state[key].shape for key in member.state if key in _slot_keys(member, signature)}
        for member in members
    ]
    return sum(len(own) > 1 for own in shapes) * 2 > sum(map(bool, shapes))


def _slot_keys(member: Member, signature: Signature) -> set[str]:
    others = {"step", *signature.extras.split()}
    return {key for key, value in member.state.items() if is_floating(value)} - others


def _schedule(group: Group) -> Group:
    found = {
        "peak_lr": group.get("max_lr") or group.get("initial_lr"),
        "largest_beta1": group.get("max_momentum"),
    }
    return {key: value for key, value in found.items() if type(value) in (int, float)}


def add_optimizer(index: Index, groups: Groups) -> None:
    groups = [({k: number_in(v) for k, v in group.items()}, members) for group, members in groups]
    decode(index, groups)

    # Groups with the same keys follow one rule, so one that has no state takes the others' word.
    def family(group: Group) -> tuple[Any, ...]:
        return frozenset(group.keys() - _VARYING), bool(group.get("use_muon"))

    kin: dict[Any, list[Member]] = defaultdict(list)
    for group, members in groups:
        kin[family(group)] += members
    keys = {name: {key for m in kin[name] for key in m.state} - {"step"} for name in kin}
    for group, members in groups:
        signature, values = infer(group, keys[family(group)])
        if _has_another_shape(kin[family(group)], signature):
            signature, values = infer(
                {key: group.get(key) for key in ("lr", "weight_decay")}, set()
            )
        # LBFGS keeps the state of all its parameters under the first.
        kept = members[:1] if "func_evals" in keys[family(group)] else members
        index.tensors += [_tensor(index, member, group, signature) for member in kept]
        foreign = [] if signature is UNKNOWN else signature.foreign_keys(group)
        entry = {"optimizer": index.optimizers, "values": values, "foreign_keys": foreign}
        index.groups.append(entry | _schedule(group))
    index.optimizers += 1
