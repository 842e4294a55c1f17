"""Watches the settings in an optimizer's groups, and changes them only as a scheduler would.

A training job gives its settings once, and its scheduler then writes the lr. Writing all of them
before each step would repair whatever a constructor, a load or a step had done to them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.specs import Group


def agree(own: Any, asked: Any) -> bool:
    """Whether two settings are equal. A number may have been rounded to fp32, as a tensor lr is."""
    if isinstance(asked, list | tuple):
        is_sequence = isinstance(own, list | tuple)
        return is_sequence and len(own) == len(asked) and all(map(agree, own, asked))
    if isinstance(own, float):
        return math.isclose(own, asked, rel_tol=2**-23, abs_tol=2**-149)
    return bool(own == asked)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _write(group: Group, key: str, value: Any) -> None:
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)
    elif key in group:
        group[key] = tuple(value) if isinstance(value, list) else value


@dataclass
class Audit:
    """The tally of a case's comparisons, which the harness makes its `settings` check."""

    compared: int = 0
    wrong: int = 0
    first: dict[str, str] = field(default_factory=dict)  # a reason and a cause


class GroupSettings:
    """`scheduled` has what each of the case's groups should hold now.

    `members` gives, by the id of each tensor that is trained, its name and its group in the case.
    An optimizer may reorder or split its groups, so they are known by their tensors.
    """

    def __init__(
        self,
        adapter: Adapter,
        members: dict[int, tuple[str, int]],
        scheduled: list[Group],
        audit: Audit,
    ) -> None:
        self.adapter = adapter
        self.members = members
        self.scheduled = scheduled
        self.audit = audit

    def _samples(self) -> Iterator[tuple[Group, Tensor, str, int]]:
        """Each of the optimizer's groups, with one tensor of each of the case's groups in it."""
        seen = set()
        for group, param in self.adapter.parameters():
            if id(param) not in self.members:
                continue
            name, index = self.members[id(param)]
            if (id(group), index) not in seen:
                seen.add((id(group), index))
                yield group, param, name, index

    def supply(self, key: str) -> None:
        """Writes a number that the factory does not take."""
        for group, _, _, index in self._samples():
            if key in self.scheduled[index]:
                _write(group, key, self.scheduled[index][key])

    def follow(self, scheduled: list[Group], step: int) -> None:
        """Writes the numbers that the schedule has changed since the last step."""
        earlier, self.scheduled = self.scheduled, scheduled
        if earlier == scheduled:
            return
        for group, param, _, index in self._samples():
            for key in self.adapter.rule_for(param).numbers:
                if scheduled[index].get(key) != earlier[index].get(key):
                    _write(group, key, scheduled[index][key])
        self.compare(
            f"once the schedule is applied for step {step}",
            "the optimizer does not take that setting from its param_groups",
        )

    def compare(self, when: str, cause: str) -> None:
        for group, param, name, index in self._samples():
            self.audit.compared += len(self.scheduled[index])
            differences = self._differences(group, param, self.scheduled[index])
            self.audit.wrong += len(differences)
            if differences and not self.audit.first:
                reason = f"{when}, the group of {name} has {'; '.join(differences)}"
                self.audit.first = {"reason": reason, "cause": cause}

    def _differences(self, group: Group, param: Tensor, asked: Group) -> list[str]:
        try:
            own = self.adapter.settings(group, param)
        except KeyError as error:
            return [f"no {error.args[0]}"]
        except (TypeError, ValueError) as error:
            return [f"a setting that is not a number ({error})"]
        return [
            f"{key} {_text(own.get(key))}, not {_text(value)}"
            for key, value in asked.items()
            # With no decay, Adam and AdamW are the same.
            if (key != "decoupled_weight_decay" or asked["weight_decay"])
            and not agree(own.get(key), value)
        ]
