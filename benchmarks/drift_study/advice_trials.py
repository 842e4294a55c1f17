"""Holds `optbench advise` to replays of every step of real jobs.

python advice_trials.py OPTBENCH RESULT.json JOB...

Each JOB is a folder that job.py has filled: full/ has every step's gradient, default/ and short/
are what `optbench watch` recorded of the whole job and of its first 100 steps, and checkpoint-N.pt
is its state. Replays are kept in RESULT.json and are not repeated. It exits 1 if any advice was
too bold, and prints a row for each trial.

results/advice-trials.json has four jobs. The Llama of tasks.py takes 1,000 steps at beta2 0.95, and
the BERT layer of 4.9 million weights takes 600; both take 5,000 at 0.999. The BERT's replay has one
block in 31 of each large tensor. The margin and the probes of `advise` were fixed before any advice
or replay of the BERT was seen.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LIMIT = 0.05
TENSOR_LIMIT = 5 * LIMIT
HOPELESS = 4 * LIMIT
LOSSY_MASTER = re.compile(r"--main-params-dtype (none|kahan|fp16)")


def output_of(program: str, *arguments: object) -> Any:
    command = [program, *map(str, arguments), "--threads", "1", "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(f"{command}: {done.stderr}")
    return json.loads(done.stdout)


class Job:
    def __init__(self, program: str, folder: Path, replays: dict[str, Any]) -> None:
        self.program, self.folder, self.replays = program, folder, replays
        with (folder / "default/log-001.jsonl").open() as log:
            self.lr = max(max(json.loads(line).get("lr", [0])) for line in log)
        self.beta2 = folder.name.rpartition("-")[2]

    def replay(self, flags: str) -> Any:
        """The errors of those formats on every real gradient."""
        # A remainder master has the bits of an fp32 one.
        flags = flags.replace("bf16 --main-params-dtype remainder", "fp32")
        # A tensor in fp32 only takes its own error away, so the unmixed formats give a bound.
        flags = flags.partition(" --fp32-")[0]
        if flags not in self.replays:
            # A constant lr is the harder for moments, and the job's decay for narrow weights.
            decay = f"--lr-decay-style cosine --lr-warmup-fraction 0.05 --min-lr {self.lr / 10}"
            words = f"{flags} {decay if LOSSY_MASTER.search(flags) else ''}".split()
            # With no limit to approach, no resampled probe follows the real steps.
            words += [
                "--grads",
                str(self.folder / "full"),
                "--checks",
                "drift",
                "--max-drift",
                "1e9",
            ]
            metrics = output_of(self.program, "run", *words)["cases"][0]["metrics"]
            worst = max(float(tensor["update_error"]) for tensor in metrics["per_tensor"])
            self.replays[flags] = {
                "update_error": float(f"{float(metrics['update_error']):.3g}"),
                "worst_tensor": float(f"{worst:.3g}"),
            }
        return self.replays[flags]

    def is_safe(self, flags: str) -> bool:
        errors = self.replay(flags)
        return bool(errors["update_error"] <= LIMIT and errors["worst_tensor"] <= TENSOR_LIMIT)

    def cheapest_safe(self, advice: Any) -> Any:
        """The first unmixed candidate that is safe. A replay of 5,000 steps takes most of a minute,
        so candidates that the advice puts at over HOPELESS are not replayed."""
        for candidate in advice["candidates"]:
            if float(candidate["update_error"]) <= HOPELESS and self.is_safe(candidate["flags"]):
                return {key: candidate[key] for key in ("flags", "state_bytes_per_param")}
        raise AssertionError("fp32 state is always safe")

    def trials(self) -> list[Any]:
        checkpoints = self.folder.glob("checkpoint-*.pt")
        last = max(checkpoints, key=lambda path: int(path.stem.partition("-")[2]))
        saved = [last, "--subject-python", sys.executable]
        narrow = ["--params-dtype", "bf16"]
        with tempfile.TemporaryDirectory() as folder:
            recipe = Path(folder) / "recipe.txt"
            recipe.write_text(f"--lr {self.lr} --adam-beta2 {self.beta2} --weight-decay 0.1")
            evidence: dict[str, list[Any]] = {
                "default trace": [self.folder / "default"],
                "trace of 100 steps": [self.folder / "short"],
                "checkpoint": saved,
                "recipe": ["--from", recipe],
                "default trace, bf16 weights": [self.folder / "default", *narrow],
            }
            return [self.trial(name, arguments) for name, arguments in evidence.items()]

    def trial(self, name: str, arguments: list[Any]) -> Any:
        advice = output_of(self.program, "advise", *arguments)
        chosen = advice["recommendation"]
        offered = [offer["flags"] for offer in advice["frameworks"].values() if "flags" in offer]
        return {
            "evidence": name,
            "flags": chosen["flags"],
            "state_bytes_per_param": chosen["state_bytes_per_param"],
            "predicted_error": chosen["update_error"],
            "true": self.replay(chosen["flags"]),
            "too_bold": [flags for flags in [chosen["flags"], *offered] if not self.is_safe(flags)],
            "cheapest_safe": self.cheapest_safe(advice) if name == "default trace" else None,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("result", type=Path)
    parser.add_argument("jobs", type=Path, nargs="+")
    arguments = parser.parse_args()
    result = json.loads(arguments.result.read_text()) if arguments.result.exists() else {}
    for folder in arguments.jobs:
        entry = result.setdefault(folder.name, {"trials": [], "replays": {}})
        entry["trials"] = Job(arguments.program, folder, entry["replays"]).trials()
        arguments.result.write_text(json.dumps(result, indent=1) + "\n")
    trials = [(name, trial) for name, entry in result.items() for trial in entry["trials"]]
    for name, trial in trials:
        print(
            f"| {name} | {trial['evidence']} | {trial['flags']} |",
            f"{trial['state_bytes_per_param']:.2f} | {trial['predicted_error']:.2g} |",
            f"{trial['true']['update_error']:.2g} | {trial['cheapest_safe'] or ''} |",
        )
    sys.exit(any(trial["too_bold"] for _, trial in trials))


if __name__ == "__main__":
    main()
