"""The wall time and the peak memory of some whole commands, from one run of each.

    python benchmarks/command_cost.py build/bin/optbench > results/command-cost.json

The commands run in order in an empty folder, so that `check` finds the trace before it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SHARDED = "--use-distributed-optimizer"
COMMANDS = (
    "run",
    "run --model gpt2 --moment-dtype fp32,bf16,fp16,fp8 --grads gaussian --steps 5",
    "run large",
    "run --model 20000000 --params-dtype fp32 --steps 2 --trace t",
    "check t",
    "run topology",
    f"run --tp 8 --dp 8 {SHARDED}",
    f"run --model gpt2 --tp 2 --pp 2 --dp 2 --steps 3 --clip-grad 0.25 {SHARDED}",
    f"plan --model llama3-70b --tp 8 --pp 8 --world 4096 {SHARDED}",
)


def cost_of(program: Path, arguments: str, folder: str) -> dict[str, Any]:
    start = time.perf_counter()
    child = subprocess.Popen([program, *arguments.split()], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        raise SystemExit(f"optbench {arguments} ended with status {child.returncode}")
    return {
        "command": f"optbench {arguments}",
        "seconds": round(seconds, 2),
        "peak_mib": round(usage.ru_maxrss / 1024),
    }


def main(program: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([cost_of(program, line, folder) for line in COMMANDS], indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
