"""An optimizer whose rule is not known. Its job still gets the checks that need no rule.

Restarts and adjacent steps compare the weights, and a digest of each entry of `optimizer.state`
that holds numbers. A digest is useless after a change of world size, or within DeepSpeed's
partitions, so there only the first entry that has the weight's shape is compared. Replicas are
compared by their gradients and weights alone. If only some groups' rule is unknown, the other
groups' updates are judged as usual.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.guard import NotRecordableError
from optbench.placement import local
from optbench.specs import DTYPE_NAMES, RULES, Group
from optbench.whole_tensor import digest

# DeepSpeed does not reduce the gradient for these, which average their own state over the ranks.
_COMMUNICATING = {"OnebitAdam", "OnebitLamb", "ZeroOneAdam"}
_MOST_DEPTH = 4


def _tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The plain tensors in an entry of the state. A number counts as one, since a load may make it
    one."""
    if isinstance(value, int | float):
        yield torch.tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, Tensor):
        values = local(value)
        if type(values) is Tensor and values.layout == torch.strided and not values.is_complex():
            yield values
    elif isinstance(value, list | tuple | dict) and depth < _MOST_DEPTH:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth + 1)


def digests_of(state: dict[str, Any]) -> dict[str, str]:
    """By key. An entry that holds no number has none."""
    parts = {str(key): " ".join(map(digest, _tensors_in(value))) for key, value in state.items()}
    return {
        key: hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        for key, text in parts.items()
        if text
    }


def nans_in(state: dict[str, Any]) -> dict[str, int]:
    """By key. An infinity, or a single number that is NaN, may only mean "none so far"."""
    counts = {
        str(key): sum(int(x.isnan().sum()) for x in _tensors_in(value) if x.numel() > 1)
        for key, value in state.items()
    }
    return {key: count for key, count in counts.items() if count}


class UnknownAdapter(Adapter):
    def __init__(self, optimizer: Any, why: str) -> None:
        super().__init__(optimizer, RULES["unknown"])
        self.why = why
        if type(optimizer).__name__ in _COMMUNICATING:
            raise NotRecordableError(f"{why}, and cannot follow its gradient")

    def settings(self, group: Group, param: Tensor) -> Group:
        lr = group.get("lr")
        return self.rule.settings({"lr": 0 if lr is None else lr}) | {"why_unknown": self.why}

    def own_state(self, param: Tensor) -> dict[str, Any]:
        return super().own_state(param) if hasattr(self.optimizer, "state") else {}

    def state(self, param: Tensor) -> dict[str, Tensor]:
        """Beside the weight, the first entry that has its shape. A restart's source is recognised
        by that one."""
        weight, own = local(param), self.own_state(param)
        for key in sorted(own, key=str):
            for values in _tensors_in(own[key]) if isinstance(own[key], Tensor) else ():
                if values.shape == weight.shape and values.dtype in DTYPE_NAMES:
                    return {"param": weight, "state": values}
        return {"param": weight}

    def other_state(self, param: Tensor) -> dict[str, Any]:
        return self.own_state(param)

    def moves_weights_between_steps(self) -> bool:
        # A schedule-free optimizer's eval() puts other weights into the model, until its train().
        return all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))
