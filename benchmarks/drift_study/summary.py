"""Prints the study's tables: each format's loss gap, and how well each measure predicts that gap.

    python benchmarks/drift_study/summary.py results/

A gap is the final held-out loss, in nats a token, minus that of fp32 with the same seed. The last
table has each measure's Spearman correlation with the mean gap. In the stored results, no measure
did clearly better than the update error. Read them with these limits in mind:

- Three seeds cannot resolve a gap under about 0.005, the deviation of fp32's loss over seeds. HARM
  was chosen after the first results, and at beta2 0.999 two formats lie on either side of it by
  chance.
- With 18 points, correlations that differ by less than about 0.2 cannot be told apart.
- A higher lr helps this job. So a format that shortens the steps may look worse than it would in a
  tuned job, and one that lengthens them may look better.
- The job is stable: one ulp changes its loss by 2e-6 at most. One that is prone to loss spikes may
  not survive the steps of hundreds of times the lr that FP8 and 8-bit second moments took here.
"""

import argparse
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import tables
from variants import BASELINE, CONTROLS

HARM = 0.01  # the mean gap, in nats, above which a format counts as harmful
KEYS = ("task", "beta2", "steps", "variant")

Job = tuple[str, str, str]  # a task, a beta2 and a number of steps


@dataclass(frozen=True)
class Point:
    job: Job
    variant: str
    gaps: list[float]  # for each seed, the held-out loss minus that of fp32
    measures: dict[str, float]  # none for a control

    @property
    def gap(self) -> float:
        return statistics.mean(self.gaps)


def job_of(row: dict[str, str]) -> Job:
    return row["task"], row["beta2"], row["steps"]


def load(results: Path) -> tuple[dict[Job, list[float]], list[Point]]:
    """Each job's fp32 losses, and a point for each other variant that was trained."""
    losses: dict[tuple[Job, str], dict[str, float]] = defaultdict(dict)
    for row in tables.read(results / tables.LOSSES):
        losses[job_of(row), row["variant"]][row["seed"]] = float(row["held_out_loss"])
    measures = {
        (job_of(row), row["variant"]): {key: float(row[key]) for key in row if key not in KEYS}
        for row in tables.read(results / tables.ERRORS)
    }
    fp32 = {job: by_seed for (job, variant), by_seed in losses.items() if variant == BASELINE}
    points = []
    for (job, variant), by_seed in losses.items():
        gaps = [
            loss - fp32[job][seed] for seed, loss in by_seed.items() if seed in fp32.get(job, {})
        ]
        if gaps and variant != BASELINE and (variant in CONTROLS or (job, variant) in measures):
            points.append(Point(job, variant, gaps, measures.get((job, variant), {})))
    return {job: list(by_seed.values()) for job, by_seed in sorted(fp32.items())}, points


def table(*rows: list[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def gap_table(job: Job, fp32: list[float], points: list[Point]) -> str:
    rows = [["variant", "update error", "worst tensor", "loss gap", "each seed"]]
    for point in sorted(points, key=lambda point: point.measures.get("update_error", -1)):
        errors = [point.measures.get(key) for key in ("update_error", "worst_tensor_error")]
        gap = f"**{point.gap:+.4f}**" if point.gap > HARM else f"{point.gap:+.4f}"
        shown = ["" if error is None else f"{error:.2g}" for error in errors]
        rows.append([point.variant, *shown, gap, ", ".join(f"{each:+.3f}" for each in point.gaps)])
    losses = ", ".join(f"{loss:.3f}" for loss in fp32)
    return f"{job[0]}, beta2 {job[1]}, {job[2]} steps. fp32 ends at {losses}.\n\n{table(*rows)}"


def ranks(values: list[float]) -> list[float]:
    """Equal values share the mean of their ranks."""
    return [sum(other < value for other in values) + values.count(value) / 2 for value in values]


def predictor_table(formats: list[Point]) -> str:
    """A measure's loosest safe limit lies just under its least value among the harmful formats."""
    harmful = [point for point in formats if point.gap > HARM]
    harmless = [point for point in formats if point.gap <= HARM]
    if not harmful or not harmless:
        return "The measures can be compared only on both harmful and harmless formats."
    alarms = f"of {len(harmless)} others, those that reach it"
    rows = [["measure", "rank correlation", f"least among the {len(harmful)} harmful", alarms]]
    gap_ranks = ranks([point.gap for point in formats])
    for name in formats[0].measures:
        values = [point.measures[name] for point in formats]
        is_constant = min(values) == max(values)
        correlation = math.nan if is_constant else statistics.correlation(ranks(values), gap_ranks)
        least = min(point.measures[name] for point in harmful)
        reaching = sum(point.measures[name] >= least for point in harmless)
        rows.append([f"`{name}`", f"{correlation:.2f}", f"{least:.2g}", str(reaching)])
    return table(*rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results = parser.parse_args().results
    fp32, points = load(results)
    if not points:
        raise SystemExit(f"{results} has no variant's loss beside that of fp32")
    for job, losses in fp32.items():
        print(gap_table(job, losses, [point for point in points if point.job == job]), end="\n\n")
    print(predictor_table([point for point in points if point.measures]))


if __name__ == "__main__":
    main()
