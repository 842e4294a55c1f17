"""The rules, formats and variants, from the spec files that the C++ program is built with."""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Group = dict[str, Any]

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Rule:
    """lib/core/rule_spec.h says what the entries of a spec mean."""

    name: str
    spec: dict[str, Any]

    @property
    def code(self) -> ModuleType:
        """The module of its name in `optbench.rules`."""
        return import_module(f"optbench.rules.{self.name}")

    @property
    def moments(self) -> list[str]:
        return [slot["name"] for slot in self.spec["slots"]]

    @property
    def required_numbers(self) -> list[str]:
        """The keys of a group that an optimizer of this rule has no usual value for."""
        fields = [field for field in self.spec["fields"] if "range" in field]
        return list(
            {field.get("key", field["name"]): 0 for field in fields if field.get("required")}
        )

    @property
    def numbers(self) -> list[str]:
        return ["lr", *self.required_numbers, "weight_decay"]

    @property
    def options(self) -> Group:
        """The other keys, with the values that an optimizer has if it lacks them."""
        usual: Group = {}
        for field in self.spec["fields"]:
            key = field.get("key", field["name"])
            value = field.get("defaults_in", {}).get("subject", field["default"])
            usual[key] = [*usual.get(key, ()), value] if "index" in field else value
        return {key: usual[key] for key in usual if key not in self.numbers} | {"maximize": False}

    def settings(self, group: Group) -> Group:
        """The values of a parameter group as a trace holds them. A missing number is a KeyError."""
        values: Group = {
            "optimizer": self.name,
            "lr": float(group["lr"]),
            "weight_decay": float(group.get("weight_decay", 0)),
            "maximize": bool(group.get("maximize", False)),
        }
        given: Group = self.options | dict.fromkeys(self._switches(), 0) | group
        for field in self.spec["fields"]:
            key = field.get("key", field["name"])
            if "index" in field:
                values[key] = [float(item) for item in given[key]]
            elif field.get("range") in ("choice", "count"):
                values[key] = type(field["default"])(given[key])
            elif "range" in field:
                values[key] = float(given[key])
            else:
                values[key] = bool(given[key] and given[field.get("needs", key)])
        return values

    def _switches(self) -> list[str]:
        """The fields without which a moment is not kept. A group that lacks one has it off."""
        return [slot["kept_if"] for slot in self.spec["slots"] if "kept_if" in slot]

    def is_decoupled(self, settings: Group) -> bool:
        flag = self.spec["decoupled_decay"]
        return bool(settings[flag] if isinstance(flag, str) else flag)

    def shaped(self, slot: str, values: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
        """Gives a moment that is kept by rows or columns the weight's shape, with 1 for the
        dimension that is averaged over."""
        spans = {entry["name"]: entry.get("span", "weight") for entry in self.spec["slots"]}
        if spans.get(slot, "weight") == "weight" or param.dim() < 2:
            return values
        shape = list(param.shape)
        shape[-1 if spans[slot] == "rows" else -2] = 1
        return values.reshape(shape)


RULES = {
    path.stem: Rule(path.stem, json.loads(path.read_bytes()))
    for path in sorted(_FOLDER.glob("rules/*.json"))
}
VARIANTS = tuple(json.loads((_FOLDER / "variants.json").read_bytes()))

# The formats that a tensor can have as its own dtype.
DTYPES: dict[str, torch.dtype] = {
    entry["name"]: getattr(torch, entry["torch"])
    for entry in json.loads((_FOLDER / "formats.json").read_bytes())
    if "torch" in entry and not entry.get("needs_scale")
}
DTYPE_NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}
