"""Measures each format on the gradients of the fp32 run with seed 0, and records its errors.

Some are from the report of `optbench run --grads`, which replays at the peak learning rate. The
others follow the job's schedule: each format takes the fp32 run's gradients as they come, and its
weights are never used.

From the report:
  update_error, worst_tensor_error   over the whole model, and in its worst tensor
  v_bias, v_underflowed              the second moment's absolute bias, and its share of underflows
  stalled                            the largest share of stalled updates in any state

Under the job's schedule:
  scheduled_error                    the update error
  median_error                       the median error of a weight, over the median movement
  norm_error, one_minus_cosine       how far the movement's length and direction are from fp32's
  largest_step                       the largest change of one weight in one step, over the lr
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tables
import torch
from flat_adam import FlatAdam
from gradient_trace import GradientTrace
from options import parser_for
from tasks import TASKS, WEIGHT_DECAY
from torch import Tensor
from training import Training
from variants import BASELINE, FORMATS, STEPS, VARIANTS


class Follower:
    """An optimizer that takes another run's gradients, and what it did with them."""

    def __init__(self, adam: FlatAdam) -> None:
        self.adam = adam
        self.start = self.weights = adam.weights()
        self.largest_step = 0.0  # of one element, over the lr

    def step(self, lr: float) -> None:
        self.adam.step(lr)
        before, self.weights = self.weights, self.adam.weights()
        self.largest_step = max(self.largest_step, float((self.weights - before).abs().max()) / lr)

    def movement(self) -> Tensor:
        return (self.weights - self.start).double()

    def measures(self, fp32: "Follower") -> dict[str, float]:
        own, right = self.movement(), fp32.movement()
        return {
            "scheduled_error": float((own - right).norm() / right.norm()),
            "median_error": float((own - right).abs().median() / right.abs().median()),
            "norm_error": abs(float(own.norm() / right.norm()) - 1),
            "one_minus_cosine": 1 - float(own @ right / (own.norm() * right.norm())),
            "largest_step": self.largest_step,
        }


def follow(
    build: Path, run: Training, names: list[str], beta2: float, steps: int, folder: Path
) -> dict[str, dict[str, float]]:
    """Trains `run`, writes its trace into `folder`, and gives each named format's measures."""
    followers = {
        name: Follower(FlatAdam(build, run.flat, VARIANTS[name].flags, beta2, seed=0))
        for name in (BASELINE, *names)
    }
    trace = GradientTrace(folder, run.flat.tensors)
    group = {"param_names": list(run.flat.tensors), "weight_decay": WEIGHT_DECAY}
    for lr in run.steps(steps):
        trace.write([group | {"lr": lr, "betas": (0.9, beta2), "eps": 1e-8}])
        for follower in followers.values():
            follower.step(lr)
    return {name: followers[name].measures(followers[BASELINE]) for name in names}


def replay(build: Path, trace: Path, flags: str, steps: int) -> dict[str, float]:
    command = [str(build / "bin/optbench"), "run", "--grads", str(trace), "--steps", str(steps)]
    command += [*flags.split(), "--checks", "drift", "--threads", "1", "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    metrics: dict[str, Any] = json.loads(done.stdout)["cases"][0]["metrics"]
    second_moment = metrics["causes"]["exp_avg_sq"]
    return {
        "update_error": metrics["update_error"],
        "worst_tensor_error": max(tensor["update_error"] for tensor in metrics["per_tensor"]),
        "v_bias": abs(second_moment["bias"]),
        "v_underflowed": second_moment["underflowed"],
        "stalled": max(causes["stalled"] for causes in metrics["causes"].values()),
    }


def main() -> None:
    options = parser_for(__doc__).parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    task, table = TASKS[options.task](), options.results / tables.ERRORS
    for beta2 in options.beta2:
        steps = options.steps or STEPS[beta2]
        key = {"task": options.task, "beta2": beta2, "steps": steps}
        names = [name for name in options.variants if name in FORMATS]
        names = [name for name in names if not tables.has(table, key | {"variant": name})]
        if not names:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace")
            run = Training(options.build, task, VARIANTS[BASELINE], beta2, seed=0)
            for name, followed in follow(options.build, run, names, beta2, steps, trace).items():
                measures = replay(options.build, trace, FORMATS[name].flags, steps) | followed
                rounded = {measure: f"{value:.4g}" for measure, value in measures.items()}
                tables.append(table, key | {"variant": name} | rounded)
                print(beta2, name, rounded["update_error"], sep="\t", flush=True)


if __name__ == "__main__":
    main()
