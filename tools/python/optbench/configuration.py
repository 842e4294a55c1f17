"""What a trainer's configuration asks of the step."""

from dataclasses import dataclass, field
from typing import Any

from optbench.live_objects import live_instances
from optbench.specs import Group

HUGGING_FACE = "transformers.trainer.Trainer"
LIGHTNING = (
    "lightning.pytorch.trainer.trainer.Trainer",
    "pytorch_lightning.trainer.trainer.Trainer",
)
# A scheduler changes a group's lr, and keeps the one that it was given under one of these keys.
_LR_KEYS = ("lr", "initial_lr", "max_lr")


@dataclass
class Asked:
    name: str  # as the user wrote it, such as "TrainingArguments.weight_decay"
    value: float
    found: list[float] = field(default_factory=list)  # the step shows it if one of these equals it


@dataclass
class Configuration:
    max_norm: Asked | None = None  # the limit on the L2 norm of the gradient
    max_value: Asked | None = None  # the limit on each of its elements
    settings: list[Asked] = field(default_factory=list)


def values_in(groups: list[Group], *keys: str) -> list[float]:
    return sorted(
        {float(group[key]) for group in groups for key in keys if group.get(key) is not None}
    )


def lr_of(group: Group) -> Any:
    """0 for an optimizer that has none, such as an Adafactor with a relative step."""
    return 0 if group.get("lr") is None else group["lr"]


def trainer_of(groups: list[Group]) -> Any:
    """The Hugging Face or Lightning Trainer whose optimizer has these groups, or None."""
    for trainer in live_instances(HUGGING_FACE, *LIGHTNING):
        is_lightning = "strategy" in dir(trainer)
        optimizers = trainer.optimizers if is_lightning else [getattr(trainer, "optimizer", None)]
        theirs = [g for optimizer in optimizers for g in getattr(optimizer, "param_groups", ())]
        if any(group is groups[0] for group in theirs):
            return trainer
    return None


def steps_behind(trainer: Any) -> int:
    """The steps of the checkpoint that a Trainer resumes from, or 0. Ask at its first step."""
    if hasattr(trainer, "args"):
        return int(trainer.state.global_step)
    return int(trainer.global_step) if getattr(trainer, "ckpt_path", None) else 0


def _of_hugging_face(arguments: Any, groups: list[Group]) -> Configuration:
    def asked(name: str, *keys: str) -> Asked:
        value = float(getattr(arguments, name) or 0)
        return Asked(f"TrainingArguments.{name}", value, values_in(groups, *keys))

    settings = [asked("learning_rate", *_LR_KEYS), asked("weight_decay", "weight_decay")]
    # A job that brings its own optimizer leaves these at their defaults, which then ask nothing.
    defaults = {
        f"TrainingArguments.{n}": f.default for n, f in arguments.__dataclass_fields__.items()
    }
    limit = asked("max_grad_norm")
    return Configuration(
        max_norm=limit if limit.value > 0 else None,
        settings=[setting for setting in settings if setting.value != defaults[setting.name]],
    )


def configuration_of(trainer: Any, groups: list[Group]) -> Configuration:
    if hasattr(trainer, "args"):
        return _of_hugging_face(trainer.args, groups)
    if not (value := getattr(trainer, "gradient_clip_val", None)):
        return Configuration()
    limit = Asked("the Trainer's gradient_clip_val", float(value))
    by_value = trainer.gradient_clip_algorithm == "value"
    return Configuration(max_value=limit) if by_value else Configuration(max_norm=limit)
