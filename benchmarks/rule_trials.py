"""Counts false alarms on honest optimizers with random settings, dtypes and gradients.

PYTHONPATH=tools/python OPTBENCH=build/bin/optbench python benchmarks/rule_trials.py [TRIALS [SEED]]
"""

import collections
import random
import sys
import tempfile
from typing import Any

import optbench
import optimi
import torch

RECORDED = [1, 5, 6, 60]
LENGTH = 4096


def settings_for(name: str, draw: random.Random) -> dict[str, Any]:
    def flag() -> bool:
        return draw.random() < 0.5

    def beta() -> float:
        return draw.choice([0.0, 0.3, 0.9, 0.99, 0.999, 0.9999])

    betas = {"betas": (draw.choice([0.0, 0.4, 0.9, 0.99]), beta())}
    own: dict[str, dict[str, Any]] = {
        "RAdam": betas | {"decoupled_weight_decay": flag()},
        "NAdam": betas
        | {"decoupled_weight_decay": flag(), "momentum_decay": draw.choice([0.004, 1])},
        "Adamax": betas,
        "Adagrad": {"lr_decay": 0.1 * flag(), "initial_accumulator_value": 0.1 * flag()},
        "RMSprop": {"alpha": max(beta(), 0.9), "centered": flag(), "momentum": 0.9 * flag()},
        "Adadelta": {"rho": beta()},
        "optimi": betas | {"decouple_wd": flag(), "kahan_sum": flag()},
    }
    usual = {
        "lr": 10 ** draw.uniform(-5, -1),
        "eps": 10 ** draw.uniform(-10, -3),
        "weight_decay": draw.choice([0, 0.01, 1]),
        "foreach": flag(),
    }
    return own[name] | usual | ({} if name == "optimi" else {"maximize": flag()})


def trial(name: str, draw: random.Random, folder: str) -> tuple[dict[str, Any], str]:
    """Gives the result of the step check, and what was drawn."""
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    settings = settings_for(name, draw)
    if dtype == torch.float16:
        settings["eps"] = 1e-3  # A smaller one makes the weights NaN, which is rightly a failure.
    torch.manual_seed(draw.getrandbits(32))
    weight = torch.nn.Parameter((torch.randn(LENGTH) * 10 ** (-3 * torch.rand(LENGTH))).to(dtype))
    optimizer = (optimi.Adam if name == "optimi" else getattr(torch.optim, name))(
        [weight], **settings
    )
    sizes = 10 ** (1 - draw.choice([2, 8, 25]) * torch.rand(LENGTH))
    with optbench.record(optimizer, {"weight": weight}, folder, RECORDED, max_elements=2048):
        for _ in range(RECORDED[-1]):
            weight.grad = (sizes * torch.randn(LENGTH) * (torch.rand(LENGTH) < 0.8)).to(dtype)
            optimizer.step()
    checks = optbench.check(folder).report["cases"][0]["checks"]
    step = next(check for check in checks if check["name"] == "step")
    return step | {"diverged": not bool(weight.isfinite().all())}, f"{dtype} {settings}"


def main(trials: int = 100, seed: int = 0) -> None:
    draw = random.Random(seed)
    for name in ("RAdam", "NAdam", "Adamax", "Adagrad", "RMSprop", "Adadelta", "optimi"):
        outcomes: collections.Counter[str] = collections.Counter()
        for _ in range(trials):
            with tempfile.TemporaryDirectory() as folder:
                step, drawn = trial(name, draw, folder)
            outcome = "diverged" if step["diverged"] else step["status"]
            outcomes[outcome] += 1
            if outcome == "fail":
                print(f"  {name} {drawn}: {step['reason']}; {step['failure']}")
        print(name, dict(outcomes), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
