"""Each framework's Muon, as the settings of one rule.

All iterate in bf16 with the `simple` coefficients and use Nesterov by default, except as noted.
For a matrix of R rows and C columns:

PyTorch's        scales by sqrt(max(1, R/C)), or under match_rms_adamw by 0.2 sqrt(max(R, C)).
                 The job gives its other tensors to a second optimizer.
Keller Jordan's  scales by sqrt(max(1, R/C)), and rounds each product and sum of the iteration.
                 Groups in which use_muon is false take its own Adam.
DeepSpeed's      is Keller Jordan's, but iterates on X X' in fp16, and can take each attention
                 head as a matrix of its own.
Moonlight's      scales by 0.2 sqrt(max(R, C)), and its momentum is a sum: m = mu m + g. Its other
                 tensors take its own Adam, with TensorFlow's eps.
Megatron's       is Emerging-Optimizers'. By default it has no Nesterov, the `quintic` coefficients
                 and a scale of sqrt(max(R, C)). Q, K and V are matrices of their own, and the
                 other tensors take Adam or Lion.
"""

import inspect
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter, Declaration, EagerAdapter
from optbench.adapters.lookup import UnknownOptimizerError
from optbench.placement import local, rank_and_world
from optbench.specs import RULES, Group, Rule

_SHAPE_SCALING: Group = {"scale_mode": "shape_scaling"}
_ADAMW_SIZED: Group = {"scale_mode": "spectral", "extra_scale_factor": 0.2}
# The iteration of every Muon but Megatron's.
_SIMPLE: Group = {"coefficient_type": "simple", "eps": 1e-7}


def _default_of(function: Any, argument: str) -> Any:
    return inspect.signature(function).parameters[argument].default


class MuonAdapter(EagerAdapter):
    def refuse(self, detail: str = "") -> UnknownOptimizerError:
        name = type(self.optimizer).__name__
        return UnknownOptimizerError(f"optbench does not know the optimizer {name}{detail}")


class TorchMuon(MuonAdapter):
    def settings(self, group: Group, param: Tensor) -> Group:
        scales: dict[str | None, Group] = {
            None: _SHAPE_SCALING,
            "original": _SHAPE_SCALING,
            "match_rms_adamw": _ADAMW_SIZED,
        }
        if (name := group.get("adjust_lr_fn")) not in scales:
            raise self.refuse(f" with adjust_lr_fn={name!r}")
        return self.rule.settings(_SIMPLE | group | scales[name])


class EmergingMuon(MuonAdapter):
    """Emerging-Optimizers keeps the iteration's settings only in a function's closure."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        own = type(optimizer)
        # Its subclasses in these packages are other rules, such as AdaMuon.
        if own.__module__.startswith(("emerging_optimizers.", "megatron.")) and (
            own.__name__ not in ("Muon", "TensorParallelMuon")
        ):
            raise self.refuse()
        if (method := optimizer.weight_decay_method) not in ("decoupled", "independent"):
            raise self.refuse(f" with the decay {method!r}")
        function = optimizer.scaled_orthogonalize_fn
        kept = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        keys = ("coefficient_type", "scale_mode", "extra_scale_factor", "num_ns_steps")
        if not kept.keys() >= set(keys):
            raise self.refuse(" with an orthogonalisation of its own")
        if kept["coefficient_type"] not in ("simple", *rule.spec["coefficients"]):
            raise self.refuse(f" with the coefficients {kept['coefficient_type']!r}")
        steps = sys.modules["emerging_optimizers.orthogonalized_optimizers.muon_utils"]
        self.iteration = {key: kept[key] for key in keys} | {
            "ns_steps": kept["num_ns_steps"],
            "eps": _default_of(steps.newton_schulz, "eps"),
        }

    def settings(self, group: Group, param: Tensor) -> Group:
        return self.rule.settings(group | self.iteration | {"nesterov": self.optimizer.nesterov})

    def variants(self) -> list[str]:
        return ["unscaled-decay"] * (self.optimizer.weight_decay_method == "independent")


class MegatronMuon(EmergingMuon):
    """A parameter is one tensor-parallel rank's shard."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        if any(getattr(p, "is_gtp_weight_remat", False) for _, p in self.parameters()):
            raise self.refuse(" on rematerialised weights")

    def shards(self, param: Tensor) -> int:
        groups = self.optimizer.pg_collection
        if groups is None or not getattr(param, "tensor_model_parallel", False):
            return 1
        return int((groups.expt_tp if getattr(param, "expert_tp", False) else groups.tp).size())

    def matrices(self, param: Tensor) -> Declaration:
        own, shards, (rows, columns) = self.optimizer, self.shards(param), param.shape
        by_columns = getattr(param, "partition_dim", 0) == 1
        layout: Declaration = {"count": 1, "columns": columns * (shards if by_columns else 1)}
        is_blockwise = own.tp_mode == "blockwise"
        if own.split_qkv and own.is_qkv_fn(param):
            kinds = list(getattr(param, "qkv_split_shapes", None) or own.qkv_split_shapes)
            layout["row_kinds"] = kinds
            if getattr(own, "split_qkv_per_head", False):
                layout["count"], is_blockwise = rows // sum(kinds), True
        if not is_blockwise or shards == 1:
            return layout
        if by_columns:
            return layout | {"column_blocks": shards}
        # A gated MLP's shard has some rows of the gate, and the same rows of the up projection.
        if (stride := getattr(param, "partition_stride", 1)) > 1:
            return layout | {"row_kinds": [rows // stride] * shards}
        return layout | {"count": layout["count"] * shards}


class KellerMuon(MuonAdapter):
    """Keller Jordan's four classes, also where they are pasted into a job, and DeepSpeed's copies.
    Groups without `use_muon` go to Adam."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        super().__init__(optimizer, rule)
        kinds = [kind for kind in type(optimizer).__mro__ if "Muon" in kind.__name__]
        steps = [
            (kind, inspect.unwrap(vars(kind)["step"])) for kind in kinds if "step" in vars(kind)
        ]
        # Its class's name alone says too little: many other rules go by it.
        known = [(kind, step) for kind, step in steps if "muon_update" in step.__code__.co_names]
        if not known:
            raise self.refuse()
        kind, step = known[0]
        self.update = inspect.unwrap(step.__globals__["muon_update"])
        self.is_deepspeeds = kind.__module__.startswith("deepspeed.")
        self.keys_in_step = {key for key in step.__code__.co_consts if isinstance(key, str)}
        self.is_dealt_out = "all_gather" in step.__code__.co_names
        if not all("momentum" in group for group in self.groups() if group.get("use_muon", True)):
            raise self.refuse()
        if not {"ns_steps", "nesterov"} <= inspect.signature(self.update).parameters.keys():
            raise self.refuse()
        self.groups_by_param: dict[int, Group] = {}
        self.fixed = _SIMPLE | _SHAPE_SCALING
        self.fixed |= {key: _default_of(self.update, key) for key in ("ns_steps", "nesterov")}

    def _group_of(self, param: Tensor) -> Group:
        known = self.groups_by_param
        if id(param) not in known:
            known |= {id(each): group for group in self.groups() for each in group["params"]}
        return known[id(param)]

    def rule_for(self, param: Tensor) -> Rule:
        return self.rule if self._group_of(param).get("use_muon", True) else RULES["adam"]

    def parameters(self) -> Iterator[tuple[Group, Tensor]]:
        rank, world = rank_and_world() if self.is_dealt_out else (0, 1)
        for group in self.groups():
            own = slice(rank, None, world) if group.get("use_muon", True) else slice(None)
            yield from ((group, param) for param in group["params"][own])

    def trained(self) -> list[Tensor]:
        return [param for group in self.groups() for param in group["params"]]

    def is_dealt(self, param: Tensor) -> bool:
        return self.is_dealt_out and self.rule_for(param) is self.rule

    def gradient(self, param: Tensor) -> Tensor | None:
        return torch.zeros_like(param) if param.grad is None else param.grad

    def settings(self, group: Group, param: Tensor) -> Group:
        if self.rule_for(param) is not self.rule:
            is_decoupled = getattr(self.optimizer, "adam_w_mode", True)
            return RULES["adam"].settings(group | {"decoupled_weight_decay": is_decoupled})
        if param.ndim < 2:
            raise self.refuse(" on a vector")
        return self.rule.settings(
            self.fixed | self._passed_on(group) | self._convolution_scale(param)
        )

    def _passed_on(self, group: Group) -> Group:
        """A pasted copy is often edited to take the last two from its groups. One whose step never
        names them leaves them at the function's defaults, whatever a group has."""
        keys = ("lr", "weight_decay", "momentum", *{"ns_steps", "nesterov"} & self.keys_in_step)
        return {key: group[key] for key in keys if key in group}

    def _convolution_scale(self, param: Tensor) -> Group:
        """Some releases take a convolution's scale from its kernel's height and width."""
        if (
            param.ndim != 4
            or self.is_deepspeeds
            or "grad.size" not in inspect.getsource(self.update)
        ):
            return {}
        flat = max(1, param.shape[0] ** 2 / param.numel())
        return {"extra_scale_factor": math.sqrt(max(1, param.shape[2] / param.shape[3]) / flat)}

    def matrices(self, param: Tensor) -> Declaration | None:
        return self.matrices_of(param, param.shape)

    def matrices_of(self, param: Tensor, shape: Sequence[int]) -> Declaration | None:
        """Under ZeRO-3, a parameter does not have its own shape."""
        if self.is_deepspeeds and (heads := getattr(param, "muon_num_heads", None)):
            return {"count": heads}
        has_experts = self.is_deepspeeds and getattr(param, "is_expert_group", False)
        is_stack = len(shape) > 4 or has_experts
        return {"count": math.prod(shape[:-2]), "columns": shape[-1]} if is_stack else None


class MoonlightMuon(MuonAdapter):
    """One group has the settings of both rules, and each tensor's state says which is its own."""

    def rule_for(self, param: Tensor) -> Rule:
        return self.rule if self.optimizer.state[param]["use_muon"] else RULES["adam"]

    def settings(self, group: Group, param: Tensor) -> Group:
        group = group | {"weight_decay": group["wd"]}
        if self.rule_for(param) is self.rule:
            return self.rule.settings(group | _SIMPLE | _ADAMW_SIZED | {"sums_gradients": True})
        return RULES["adam"].settings(
            group | {"betas": group["adamw_betas"], "eps": group["adamw_eps"]}
        )

    def state(self, param: Tensor) -> dict[str, Tensor]:
        own, names = self.own_state(param), {"moment1": "exp_avg", "moment2": "exp_avg_sq"}
        return super().state(param) | {names[key]: local(own[key]) for key in names if key in own}

    def variants(self) -> list[str]:
        return ["tensorflow-eps"]


def pasted_muon(optimizer: Any, rule: Rule) -> Adapter:
    """For a class named Muon that belongs to no package that optbench knows."""
    keys = {"wd", "momentum", "nesterov", "ns_steps", "adamw_betas", "adamw_eps"}
    if hasattr(optimizer, "adjust_lr_for_muon") and keys <= optimizer.defaults.keys():
        return MoonlightMuon(optimizer, rule)
    return KellerMuon(optimizer, rule)
