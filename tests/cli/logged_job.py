"""A job for `optbench watch` that needs no PyTorch: it writes traces.py's steps, with a log."""

import json
import os
import time
from pathlib import Path

from traces import adam, over_two_ranks, train

WATCH = json.loads(os.environ.get("OPTBENCH_WATCH", "{}"))


def eps_in_root(*arguments):
    return adam(*arguments, eps_in_root=True)


def write_log(folder, lines=(), rank=None):
    head = {"format": "optbench-log", "version": 1, "first_step": 1, "watch": WATCH["id"]}
    head |= {"world_size": 1 if rank is None else 2}
    folder.mkdir(exist_ok=True)
    name = "log-001.jsonl" if rank is None else f"log-001.rank-{rank}.jsonl"
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in [head, *lines]))


def record(part="", rule=None, rank=None, steps=3, skips=0):
    folder = Path(WATCH["folder"], part)
    lines = [{"step": t, "lr": [0.01], "skipped": t > steps} for t in range(1, steps + skips + 1)]
    write_log(folder, [] if rank else lines, rank)
    made = train(range(1, steps + 1), rule)
    for step in made if rank is None else over_two_ranks(made):
        if step.rank == rank:
            step.save(folder)


def wait_for(name):
    deadline = time.monotonic() + 120
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.02)
