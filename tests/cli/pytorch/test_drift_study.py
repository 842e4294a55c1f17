"""The scripts of benchmarks/drift_study, for a few steps, and the page that has their results."""

import csv
import re
import sys

from harness import PROGRAM, ROOT, CommandTest

BUILD = PROGRAM.parents[1]


class DriftStudy(CommandTest):
    def script(self, name, *arguments):
        path = ROOT / f"benchmarks/drift_study/{name}.py"
        return self.finish([sys.executable, "-B", path, *arguments], 0).stdout

    def column(self, table, name):
        with (self.folder / f"drift-study-{table}.csv").open() as file:
            return {row["variant"]: float(row[name]) for row in csv.DictReader(file)}

    def test_the_library_trains_as_pytorch_does_and_a_harmful_format_shows(self):
        job = ["--beta2", "0.95", "--steps", "100"]
        study = [".", "--build", BUILD, *job, "--variants", "fp32", "bf16 moments", "bf16 weights"]
        self.script("losses", *study, "--seeds", "0")
        self.assertEqual(self.script("losses", *study, "--seeds", "0"), "", "nothing is run twice")
        losses = self.column("losses", "held_out_loss")
        pytorch = float(self.script("job", "gpt", "job", *job).split()[-1])
        self.assertAlmostEqual(losses["fp32"], pytorch, delta=1e-3)
        self.assertAlmostEqual(losses["bf16 moments"], losses["fp32"], delta=0.01)
        self.assertGreater(losses["bf16 weights"], losses["fp32"] + 0.01)

        self.script("errors", *study)
        for measure in ("update_error", "scheduled_error"):
            errors = self.column("errors", measure)
            self.assertTrue(0 < errors["bf16 moments"] < 0.01 < errors["bf16 weights"], errors)
        self.assertIn("| `update_error` | 1.00 |", self.script("summary", "."))

    def test_a_gradient_trace_replays_as_the_recorders_does(self):
        job = [sys.executable, "-B", ROOT / "benchmarks/drift_study/job.py", "gpt", "."]
        job += ["--beta2", "0.95", "--steps", "100", "--gradients"]
        self.optbench("watch", "--trace", "recorded", "--steps", "1-100", "--", *job)
        replay = ["--moment-dtype", "bf16", "--checks", "drift"]
        ours, recorded = (
            self.report("--grads", trace, *replay)["cases"][0] for trace in ("full", "recorded")
        )
        self.assertEqual(ours["digest"], recorded["digest"])

    def test_the_page_has_the_stored_results(self):
        stored, beta2 = [], None
        for line in self.script("summary", ROOT / "results").splitlines():
            if line.startswith("gpt, beta2 "):
                beta2 = line.split()[2].rstrip(",")
            elif len(cells := line.strip("| ").split(" | ")) == 5:
                stored.append(f"| {cells[0]} | {beta2} | {cells[1]} | {cells[3]} |")
        page = (ROOT / "docs/reference/evidence.md").read_text()
        shown = re.findall(r"^\| .* \| 0\.9\d+ \| .*$", page, re.MULTILINE)
        self.assertIn(f"These are {len(shown)} of the", page)
        self.assertLessEqual(set(shown), set(stored))
