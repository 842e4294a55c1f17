"""Times a checked step of `optbench run`, in steps of PyTorch's fused fp32 AdamW.

    python benchmarks/check_cost.py PROGRAM [OTHER_PROGRAM] [--rounds 5] [--json FILE]

A checked step is the wall time of the whole command over the steps of its four cases. Each round
runs each program once, and times PyTorch on as many elements just before and just after it.
results/check-cost.json is the output for the defaults.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import torch

FORMATS = ("fp32", "bf16", "fp16", "fp8")
STEPS = 5
THREADS = 2
PYTORCH_STEPS = 15


def time_pytorch(optimizer: torch.optim.Optimizer) -> list[float]:
    seconds = []
    for _ in range(PYTORCH_STEPS):
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def time_round(command: list[str], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    around = time_pytorch(optimizer)
    start = time.perf_counter()
    done = subprocess.run([*command, "--json", "-"], capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
    pytorch = statistics.median(around + time_pytorch(optimizer))
    cases = json.loads(done.stdout)["cases"]
    return {
        "seconds": round(seconds, 3),
        "case_seconds": [round(case["metrics"]["wall_seconds"], 3) for case in cases],
        "pytorch_step_seconds": round(pytorch, 6),
        "ratio": round(seconds / (len(cases) * STEPS) / pytorch, 1),
        "tested": cases[0]["tested"],
        "digests": [case["digest"] for case in cases],
    }


def summary(rounds: list[dict[str, Any]]) -> dict[str, Any]:
    lasting = {key: rounds[0][key] for key in ("tested", "digests")}
    return {
        "median_ratio": statistics.median(one["ratio"] for one in rounds),
        **lasting,
        "rounds": [{key: one[key] for key in one if key not in lasting} for one in rounds],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program")
    parser.add_argument("other_program", nargs="?")
    parser.add_argument("--elements", type=int, default=2**25)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    arguments = (
        f"run --model {options.elements} --moment-dtype {','.join(FORMATS)} --grads gaussian "
        f"--steps {STEPS} --backend cpu --threads {THREADS}"
    )
    torch.set_num_threads(THREADS)
    weights = torch.randn(options.elements)
    weights.grad = torch.randn(options.elements)
    optimizer = torch.optim.AdamW([weights], fused=True)
    optimizer.step()
    names = [name for name in ("program", "other_program") if getattr(options, name)]
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for turn in range(options.rounds):
        # Each goes first in every other round, since the second finds its memory just freed.
        for name in names[:: -1 if turn % 2 else 1]:
            rounds[name].append(time_round([getattr(options, name), *arguments.split()], optimizer))
    result = {"command": f"optbench {arguments}", "pytorch": torch.__version__}
    print(text := json.dumps(result | {name: summary(rounds[name]) for name in names}, indent=1))
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
