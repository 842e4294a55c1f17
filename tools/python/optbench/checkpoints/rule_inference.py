"""A state_dict does not record its optimizer's class, so the rule is inferred from its keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from optbench.specs import RULES, Group

# Keys of a group that say nothing about how its moments are averaged.
_BOOKKEEPING = frozenset(
    " ".join(
        (
            "params param_names lr weight_decay maximize step name group_name",
            "foreach fused capturable differentiable",
            # What schedulers leave.
            "initial_lr max_lr min_lr max_momentum base_momentum swa_lr lr_scale",
            # Megatron's.
            "wd_mult lr_mult is_expert_parallel is_decoupled_lr default_config start_wd end_wd",
            "pre_mult_lr pre_mult_wd is_dsa_indexer optimizer",
            # Muon's that hand some groups to Adam.
            "use_muon",
        )
    ).split()
)


@dataclass(frozen=True)
class Signature:
    """The keys that one family of optimizers saves for a rule. Lists of keys are spaced words."""

    rule: str
    needs: str  # of the group
    may_have: str = ""  # in the group, besides the rule's own settings
    renames: dict[str, str] = field(default_factory=dict)  # state keys that are no slot's name
    extras: str = ""  # in the state, besides the slots
    marker: str = ""  # a key that the state must have
    # The settings that the group has under other names, or implies.
    settings: Callable[[Group], Group] = lambda _group: {}

    def slots(self, keys: set[str]) -> set[str]:
        return {self.renames.get(key, key) for key in keys - set(self.extras.split())}

    def foreign_keys(self, group: Group) -> list[str]:
        fields = RULES[self.rule].spec["fields"]
        own = {entry.get("key", entry["name"]) for entry in fields}
        known = own | _BOOKKEEPING | {*self.needs.split(), *self.may_have.split()}
        return sorted(str(key) for key in group if key not in known)

    def values(self, group: Group) -> Group:
        # AdamW is the usual one where the group does not say how the decay is applied.
        usual = {"decoupled_weight_decay": True} if self.rule == "adam" else {}
        return RULES[self.rule].settings(usual | group | self.settings(group))


def _transformers_adafactor(group: Group) -> Group:
    from optbench.rules.adafactor import transformers_settings

    return transformers_settings(group)


def _optimi(group: Group) -> Group:
    from optbench.rules.optimi_adam import optimi_settings

    return optimi_settings(group) | {"kahan_sum": bool(group["kahan_sum"])}


def _torch_adafactor(group: Group) -> Group:
    eps1, eps2 = group["eps"]
    return {"eps": (torch.finfo(torch.float32).eps if eps1 is None else eps1, eps2)}


def _torch_muon(group: Group) -> Group:
    scales: dict[Any, Group] = {
        None: {},
        "original": {},
        "match_rms_adamw": {"scale_mode": "spectral", "extra_scale_factor": 0.2},
    }
    return scales[group["adjust_lr_fn"]]


def _apex_lamb(group: Group) -> Group:
    limit = float(group.get("trust_clip", 0))
    return {"max_grad_norm": group["max_grad_norm"] or 0, "max_ratio": limit}


def _deepspeed_lamb(group: Group) -> Group:
    limits = {"min_ratio": group["min_coeff"], "max_ratio": group["max_coeff"]}
    return limits | {"form": "deepspeed", "always_adapt": True}


def _ademamix(group: Group) -> Group:
    return {key: group[key] or 0 for key in ("t_alpha", "t_beta3")}


_ADAM = "betas eps weight_decay"
_BITSANDBYTES = {"state1": "exp_avg", "state2": "exp_avg_sq"}
_BITSANDBYTES_GROUP = f"{_ADAM} alpha t_alpha t_beta3"
_PLAIN_LAMB: Group = {"max_grad_norm": 0, "always_adapt": True}

# Where two fit equally well, the earlier wins.
SIGNATURES = (
    Signature("adam", f"{_ADAM} amsgrad", extras="master_param"),
    Signature("nadam", f"{_ADAM} momentum_decay", extras="mu_product"),
    Signature("radam", f"{_ADAM} decoupled_weight_decay foreach"),
    Signature("adam", _ADAM, "correct_bias adam_w_mode", extras="master_param"),
    Signature("adam", _ADAM, "alpha t_alpha t_beta3", _BITSANDBYTES, marker="state2"),
    Signature(
        "ademamix",
        _BITSANDBYTES_GROUP,
        renames=_BITSANDBYTES | {"state3": "exp_avg_slow"},
        marker="state3",
        settings=_ademamix,
    ),
    Signature(
        "optimi_adam",
        "beta1 beta2 eps decouple_wd decouple_lr kahan_sum",
        "triton gradient_release setup",
        extras="kahan_comp",
        settings=_optimi,
    ),
    Signature("adamax", _ADAM, marker="exp_inf"),
    Signature("lion", "betas weight_decay"),
    Signature("sgd", "momentum dampening nesterov"),
    Signature("rmsprop", "alpha eps momentum centered"),
    Signature("adagrad", "eps lr_decay"),
    Signature("adadelta", "rho eps"),
    Signature(
        "adafactor", "beta2_decay eps d", renames={"variance": "row_var"}, settings=_torch_adafactor
    ),
    Signature(
        "adafactor",
        "decay_rate eps clip_threshold beta1 relative_step scale_parameter warmup_init",
        renames={"exp_avg_sq": "row_var", "exp_avg_sq_row": "row_var", "exp_avg_sq_col": "col_var"},
        extras="RMS",
        settings=_transformers_adafactor,
    ),
    Signature(
        "lamb",
        f"{_ADAM} grad_averaging max_grad_norm",
        "trust_clip",
        settings=_apex_lamb,
    ),
    Signature("lamb", f"{_ADAM} min_coeff max_coeff", settings=_deepspeed_lamb),
    Signature(
        "lamb",
        _ADAM,
        extras="weight_norm adam_norm trust_ratio",
        marker="trust_ratio",
        settings=lambda _group: _PLAIN_LAMB | {"form": "deepspeed"},
    ),
    Signature(
        "lamb",
        _BITSANDBYTES_GROUP,
        renames=_BITSANDBYTES,
        extras="unorm_vec",
        marker="unorm_vec",
        settings=lambda _group: _PLAIN_LAMB | {"form": "bitsandbytes", "max_ratio": 1},
    ),
    Signature("muon", "momentum ns_steps ns_coefficients adjust_lr_fn", settings=_torch_muon),
    Signature("muon", "momentum use_muon", "ns_method"),
    Signature("muon", "momentum wd_mult"),
)
UNKNOWN = Signature("unknown", "")


def _fits(signature: Signature, group: Group, keys: set[str]) -> bool:
    slots, spec = signature.slots(keys), RULES[signature.rule].spec
    if not group.keys() >= set(signature.needs.split()) or not keys >= set(
        signature.marker.split()
    ):
        return False
    if not slots <= {slot["name"] for slot in spec["slots"]}:
        return False
    if len(group.get("betas", ())) != sum(entry.get("key") == "betas" for entry in spec["fields"]):
        return signature.rule == "optimi_adam"
    always = {s["name"] for s in spec["slots"] if "kept_if" not in s and s.get("in_vectors", True)}
    if keys and slots >= always:
        return True
    # With state lost or not yet made, only the group's keys speak. If some state is there, they
    # are trusted only for torch.optim's own classes, whose groups have `foreach`.
    return not signature.foreign_keys(group) and (not keys or "foreach" in group)


def infer(group: Group, keys: set[str]) -> tuple[Signature, Group]:
    """Takes the keys of the tensors' states, but for `step`. Also gives the group's values."""
    fitting = []
    for signature in SIGNATURES:
        try:
            if _fits(signature, group, keys):
                fitting.append((signature, signature.values(group)))
        except (LookupError, TypeError, ValueError, ArithmeticError):
            continue  # A setting has a type or a value that this rule has no meaning for.
    if fitting:
        return min(fitting, key=lambda found: len(found[0].foreign_keys(group)))
    numbers = {key: group.get(key) for key in ("lr", "weight_decay")}
    return UNKNOWN, UNKNOWN.values(
        {key: value if isinstance(value, int | float) else 0 for key, value in numbers.items()}
    )
