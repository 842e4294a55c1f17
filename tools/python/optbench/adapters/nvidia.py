"""Apex's and Transformer Engine's FusedAdam and FusedSGD, which need a GPU."""

from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter, ApexStyleAdapter, Declaration
from optbench.adapters.lookup import UnknownOptimizerError
from optbench.placement import local
from optbench.specs import Group, Rule

ENGINE_SLOTS = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "master_param": "master"}
ENGINE_FORMATS: dict[Any, Declaration] = {
    torch.bfloat16: {"dtype": "bf16"},
    torch.float16: {"dtype": "fp16", "block": "tensor"},
    torch.uint8: {"dtype": "fp8", "block": "tensor"},
}


def joined(param: Tensor, remainder: Tensor) -> Tensor:
    """The parameter was rounded up wherever the remainder is negative."""
    return (param.view(torch.int16).int() * 65536 + remainder.int()).view(torch.float32)


def as_scaled_fp16(values: Tensor) -> Tensor:
    """As Transformer Engine stores a new fp16 master, with its operations in their order."""
    wide = values.float()
    scale = wide.abs().max() / (torch.finfo(torch.float16).max / 2)
    return (wide * torch.where(scale > 0, scale.reciprocal(), 0)).half().float() * scale


class GroupCountAdapter(ApexStyleAdapter):
    """One count serves a whole group, and rises even for a tensor that has no gradient."""

    def count(self, group: Group, param: Tensor) -> int:
        return int(group.get("step", 0))

    def counts_step(self, param: Tensor) -> bool:
        return True


class FusedSgdAdapter(Adapter):
    def settings(self, group: Group, param: Tensor) -> Group:
        if getattr(self.optimizer, "wd_after_momentum", False):
            raise UnknownOptimizerError("optbench does not know FusedSGD's wd_after_momentum")
        return super().settings(group, param)


class ApexAdapter(GroupCountAdapter):
    """With `master_weights`, the masters are in `param_groups_master`, in the parameters' order."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        self.places: dict[int, tuple[int, int]] = {}

    def _master(self, param: Tensor) -> Tensor | None:
        masters = getattr(self.optimizer, "param_groups_master", None)
        if not masters:
            return None
        if id(param) not in self.places:
            self.places = {
                id(member): (number, order)
                for number, group in enumerate(self.optimizer.param_groups)
                for order, member in enumerate(group["params"])
            }
        number, order = self.places[id(param)]
        return masters[number]["params"][order] if number < len(masters) else None

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots, master = super().state(param), self._master(param)
        if master is None or param.dtype == torch.float32:
            return slots
        # Apex makes a master for a bf16 parameter too, and then updates only the parameter.
        is_left_behind = param.dtype == torch.bfloat16 and not torch.equal(
            local(master).bfloat16(), slots["param"]
        )
        return slots if is_left_behind else slots | {"master": local(master)}


class TransformerEngineAdapter(GroupCountAdapter):
    def gradient(self, param: Tensor) -> Tensor | None:
        if self.optimizer.use_decoupled_grad:
            return getattr(param, "decoupled_grad", None)
        return param.grad

    def _names(self, param: Tensor) -> list[str]:
        # An fp32 parameter gets a master too, which is never updated.
        unused = "master_param" if param.dtype == torch.float32 else None
        return [name for name in ENGINE_SLOTS if name in self.own_state(param) and name != unused]

    def _awaits_fp16_master(self, param: Tensor) -> bool:
        """The first step makes the state, and so rounds such a master before it updates it."""
        return (
            getattr(self.optimizer, "master_weights", False)
            and self.optimizer.name_to_dtype_map["master_param"] == torch.float16
            and param.dtype != torch.float32
            and local(param).numel() > 0
            and not self.own_state(param)
        )

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots = {"param": local(param)}
        if self._awaits_fp16_master(param):
            slots["master"] = as_scaled_fp16(slots["param"])
        for name in self._names(param):
            values = local(self.optimizer.get_unscaled_state(param, name))
            is_remainder = values.dtype == torch.int16
            slots[ENGINE_SLOTS[name]] = joined(slots["param"], values) if is_remainder else values
        return slots

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        formats = {}
        for name in self._names(param):
            dtype = self.optimizer.name_to_dtype_map[name]
            if self.own_state(param)[name].dtype == torch.int16:
                formats["master"] = {"dtype": "remainder"}
            elif dtype in ENGINE_FORMATS:
                formats[ENGINE_SLOTS[name]] = dict(ENGINE_FORMATS[dtype])
        return formats
