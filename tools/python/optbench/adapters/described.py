"""The hook for an optimizer that optbench does not know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter, Declaration
from optbench.placement import local
from optbench.specs import DTYPES, RULES, Group, Rule

StateReader = Callable[[Any, Tensor], Tensor | None]


@dataclass(frozen=True)
class Description:
    rule: Rule
    state: Mapping[str, str | StateReader]
    settings: Group | Callable[[Group], Group]
    storage: Mapping[str, Declaration]
    math: str
    count: str
    matrices: Callable[[Tensor], Declaration | None]


DESCRIPTIONS: dict[type, Description] = {}


def describe(
    optimizer_class: type,
    *,
    optimizer: str = "adam",
    state: Mapping[str, str | StateReader] | None = None,
    settings: Group | Callable[[Group], Group] | None = None,
    storage: Mapping[str, Declaration] | None = None,
    math: str = "fp32",
    count: str = "step",
    matrices: Callable[[Tensor], Declaration | None] = lambda _param: None,
) -> None:
    """Says how a class of optimizers keeps its state. Call it before `record`.

    optimizer: the rule that it should follow, as `--optimizer` names it.
    state:     for each slot that it does not keep under PyTorch's name, its key in
               `optimizer.state[param]`, or a function of (optimizer, param) that gives it decoded.
    settings:  values that replace or add to a group's, such as {"decoupled_weight_decay": False};
               or a function of the group that gives them.
    storage:   the format of each slot that is decoded or rounded stochastically, as in a trace.
    math:      what each operation rounds to.
    count:     the key of its step count, which is read once, when recording starts.
    matrices:  for Muon, a function of the parameter that says how it is cut, as in a trace.
    """
    for name, value, choices in (("optimizer", optimizer, RULES), ("math", math, DTYPES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    slots = ("param", "master", *RULES[optimizer].moments)
    for slot in [*(state or {}), *(storage or {})]:
        if slot not in slots:
            raise ValueError(f"unknown slot {slot!r}; the choices are {', '.join(slots)}")
    for field in RULES[optimizer].spec["fields"]:
        name, words = field["name"], field.get("choices")
        if words and isinstance(settings, dict) and settings.get(name, words[0]) not in words:
            raise ValueError(f"{name} must be one of {', '.join(words)}, not {settings[name]!r}")
    DESCRIPTIONS[optimizer_class] = Description(
        RULES[optimizer], state or {}, settings or {}, storage or {}, math, count, matrices
    )


class DescribedAdapter(Adapter):
    def __init__(self, optimizer: Any, description: Description) -> None:
        super().__init__(optimizer, description.rule)
        self.description = description

    def settings(self, group: Group, param: Tensor) -> Group:
        given = self.description.settings
        declared = given(group) if callable(given) else given
        values = super().settings(group | declared, param)
        is_decoupled = self.rule.is_decoupled(values)
        if declared.get("decoupled_weight_decay", is_decoupled) != is_decoupled:
            raise ValueError(
                f"optbench knows no {self.rule.name} with decoupled_weight_decay={not is_decoupled}"
            )
        return values

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots, own = {"param": local(param)}, self.own_state(param)
        # A described slot may be under PyTorch's name too, as an object that is no tensor.
        sources = {slot: slot for slot in self.rule.moments} | dict(self.description.state)
        for slot, source in sources.items() if own else ():
            values = source(self.optimizer, param) if callable(source) else own.get(source)
            if values is not None:
                slots[slot] = self.rule.shaped(slot, local(values), local(param))
        return slots

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        return {slot: dict(entry) for slot, entry in self.description.storage.items()}

    def matrices(self, param: Tensor) -> Declaration | None:
        return self.description.matrices(param)

    def math(self, group: Group, param: Tensor) -> str:
        return self.description.math

    def count(self, group: Group, param: Tensor) -> int:
        own = self.own_state(param)
        key = self.description.count
        return int(own[key]) if key in own else super().count(group, param)
