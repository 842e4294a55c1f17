"""Measures the speed gate: how often it cries wolf, cannot tell, or misses a real slowdown.

A trial is a baseline, an identical run, and a run whose steps a preloaded library makes slower.
Build with `tools/dev test` first, and leave the machine alone meanwhile.

Of 20 trials, the aim is at most 1 regression and 4 inconclusive verdicts among the identical runs,
and at least 18 regressions among the slower ones. results/gate-trials.json has each case's verdict.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

SWEEP = (
    "--model 4000000 --main-grads-dtype bf16 --moment-dtype fp32,bf16,fp8 --state-block 128 "
    "--clip-grad 0.25 --backend cpu"
)
OUTCOMES = {0: "pass", 1: "regression", 3: "inconclusive"}


def bench(build: Path, report: Path, slowdown: float) -> None:
    spoilt = {
        "LD_PRELOAD": str(build / "tests/libspoilt_kernel.so"),
        "OPTBENCH_SLOWDOWN": str(slowdown),
    }
    subprocess.run(
        [build / "bin/optbench", "bench", *SWEEP.split(), "--json", report],
        env=os.environ | (spoilt if slowdown else {}),
        capture_output=True,
        check=True,
    )


def compare(build: Path, baseline: Path, new: Path) -> dict[str, Any]:
    command: list[str | Path] = [build / "bin/optbench", "compare", baseline, new, "--json", "-"]
    comparison = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    cases = [found["verdict"].replace("note", "pass") for found in comparison["differences"]]
    return {"outcome": OUTCOMES[comparison["exit_status"]], "cases": cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--slowdown", type=float, default=0.15)
    parser.add_argument("--keep", type=Path, help="a folder for the runs' reports")
    arguments = parser.parse_args()
    build = arguments.build.absolute()
    trials: dict[str, list[dict[str, Any]]] = {"identical": [], "slower": []}
    with tempfile.TemporaryDirectory() as scratch:
        for trial in range(arguments.trials):
            baseline = Path(arguments.keep or scratch, f"{trial}-baseline.json")
            bench(build, baseline, 0)
            # In turns, so that neither kind is always the nearer in time.
            for kind in sorted(trials, reverse=trial % 2 == 1):
                new = baseline.with_name(f"{trial}-{kind}.json")
                bench(build, new, arguments.slowdown if kind == "slower" else 0)
                trials[kind].append(compare(build, baseline, new))
    summary = {
        kind: {
            "runs": Counter(trial["outcome"] for trial in own),
            "cases": Counter(verdict for trial in own for verdict in trial["cases"]),
            "trials": [" ".join(trial["cases"]) for trial in own],
        }
        for kind, own in trials.items()
    }
    print(json.dumps({"bench": SWEEP, "slowdown": arguments.slowdown, **summary}, indent=1))


if __name__ == "__main__":
    main()
