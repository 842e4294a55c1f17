"""What Megatron's OptimizerConfig asks of the step."""

from typing import Any

from optbench.configuration import Asked, Configuration, values_in
from optbench.live_objects import live_instances
from optbench.specs import Group


def scheduled_decays(optimizer: Any) -> list[float]:
    """The ends of a decay that a scheduler ramps. No recorded step need show either."""
    schedulers = live_instances("megatron.core.optimizer_param_scheduler.OptimizerParamScheduler")
    return [
        float(decay)
        for scheduler in schedulers
        if scheduler.optimizer is optimizer and scheduler.wd_incr_style != "constant"
        for decay in (scheduler.start_wd, scheduler.end_wd)
    ]


def configuration_of(config: Any, groups: list[Group], decays: list[float]) -> Configuration:
    """`decays` count as shown, besides those of the groups."""
    decaying = [group for group in groups if group.get("wd_mult", 1)]
    unscaled = [group["weight_decay"] / group.get("wd_mult", 1) for group in decaying]
    usual = [group for group in groups if group.get("default_config", True)]
    betas = [group["betas"] for group in groups if "betas" in group]
    shown = {
        "lr": values_in(usual, "lr", "max_lr"),
        "weight_decay": [*values_in(decaying, "weight_decay"), *unscaled, *decays],
    }
    if config.optimizer == "adam":
        shown["adam_eps"] = values_in(groups, "eps")
        shown |= {f"adam_beta{n + 1}": [float(pair[n]) for pair in betas] for n in range(2)}
    elif config.optimizer == "sgd":
        shown["sgd_momentum"] = values_in(groups, "momentum")
    # A job that gives a setting elsewhere, as to the scheduler, leaves this one at its default.
    fields = config.__dataclass_fields__
    settings = [
        Asked(f"OptimizerConfig.{name}", float(value), sorted(set(found)))
        for name, found in shown.items()
        if (value := getattr(config, name)) not in (None, fields[name].default)
    ]
    limit = Asked("OptimizerConfig.clip_grad", float(config.clip_grad))
    return Configuration(max_norm=limit if limit.value > 0 else None, settings=settings)
