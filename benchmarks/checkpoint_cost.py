"""Times `optbench check` and `diff` on a checkpoint of GPT-2's tensors, beside reading its files.

    python benchmarks/checkpoint_cost.py FOLDER [--copies 10] [--rounds 3] [--json FILE]

Each round reads the files and runs the command, in turn. A cold round first drops the files from
the page cache. FOLDER needs 3 GB for each copy of the model.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

WIDTH = 768
LAYER = {
    "ln_1": (WIDTH,),
    "attn.c_attn": (WIDTH, 3 * WIDTH),
    "attn.c_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,),
    "mlp.c_fc": (WIDTH, 4 * WIDTH),
    "mlp.c_proj": (4 * WIDTH, WIDTH),
}
MIB = 2**20


def gpt2_shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from (("wte.weight", (50257, WIDTH)), ("wpe.weight", (1024, WIDTH)))
    modules = {f"h.{layer}.{name}": shape for layer in range(12) for name, shape in LAYER.items()}
    for name, shape in (modules | {"ln_f": (WIDTH,)}).items():
        yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[-1:]))


def write_checkpoint(path: Path, copies: int) -> None:
    """Further copies map the first one's file again, so they need no memory of their own."""
    params = {name: torch.randn(shape).mul_(0.02) for name, shape in gpt2_shapes()}
    optimizer = torch.optim.AdamW(params.items(), fused=True)
    for _ in range(2):
        for param in params.values():
            param.grad = torch.randn_like(param)
        optimizer.step()
    seed = path.with_name("one-copy.pt")
    torch.save((params, optimizer.state_dict()), seed)
    model: dict[str, torch.Tensor] = {}
    state: dict[int, object] = {}
    groups = []
    for copy in range(copies):
        weights, saved = torch.load(seed, mmap=True, weights_only=True)
        model |= {f"{copy}.{name}": weight for name, weight in weights.items()}
        places = range(len(state), len(state) + len(weights))
        state |= dict(zip(places, saved["state"].values(), strict=True))
        names = [f"{copy}.{name}" for name in weights]
        groups.append(saved["param_groups"][0] | {"params": list(places), "param_names": names})
    torch.save({"model": model, "optimizer": {"state": state, "param_groups": groups}}, path)
    seed.unlink()


def drop_from_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(paths: list[Path]) -> float:
    start, buffer = time.perf_counter(), bytearray(32 * MIB)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def run_measured(command: list[str]) -> tuple[float, int]:
    """Its seconds, and the most that it and its children held at once."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    if process.returncode != 0:
        raise SystemExit(f"{command} exited with status {process.returncode}")
    return time.perf_counter() - start, peak


def measure(verb: str, paths: list[Path], is_cold: bool, rounds: int) -> dict[str, object]:
    command = ["optbench", verb, *map(str, paths), "--subject-python", sys.executable]
    reads, runs = [], []
    prepare = drop_from_cache if is_cold else seconds_to_read
    for _ in range(rounds):
        prepare(paths)
        reads.append(seconds_to_read(paths))
        prepare(paths)
        runs.append(run_measured([*command, "--json", os.devnull]))
    return {
        "command": verb,
        "cache": "cold" if is_cold else "warm",
        "read_seconds": round(statistics.median(reads), 2),
        "seconds": round(statistics.median(run[0] for run in runs), 2),
        "ratio": round(statistics.median(r[0] / s for r, s in zip(runs, reads, strict=True)), 2),
        "peak_mib": math.ceil(max(run[1] for run in runs) / MIB),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        first, second = Path(folder, "first.pt"), Path(folder, "second.pt")
        write_checkpoint(first, options.copies)
        shutil.copy(first, second)
        size = first.stat().st_size
        rows = [
            measure(verb, paths, is_cold, options.rounds)
            for verb, paths in (("check", [first]), ("diff", [first, second]))
            for is_cold in (True, False)
            if is_cold or size * len(paths) < 0.8 * psutil.virtual_memory().available
        ]
    seconds, peak = run_measured([sys.executable, "-c", "import os, torch; os._exit(0)"])
    result = {
        "tensors": options.copies * len(list(gpt2_shapes())),
        "bytes": size,
        "importing_torch": {"seconds": round(seconds, 2), "peak_mib": math.ceil(peak / MIB)},
        "rows": rows,
    }
    print(text := json.dumps(result, indent=1))
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
