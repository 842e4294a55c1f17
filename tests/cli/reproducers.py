"""Runs the `optbench run` commands of examples/defects/reproducers.csv."""

import csv
import re
import subprocess
import sys

from harness import PROGRAM, ROOT


def run_reproducers(test, of_pytorch):
    with (ROOT / "examples/defects/reproducers.csv").open() as file:
        rows = [
            (row["reproducer"].removeprefix("optbench run "), row["optbench_says"])
            for row in csv.DictReader(file)
            if row["reproducer"].startswith("optbench run ")
        ]
    rows = [row for row in rows if bool(re.match("--subject torch[ -]", row[0])) == of_pytorch]
    test.assertGreater(len(rows), 4)
    for arguments, words in rows:
        flags = [*arguments.split(), "--subject-python", sys.executable, "--backend", "cpu"]
        done = subprocess.run(
            [PROGRAM, "run", *flags], cwd=test.folder, capture_output=True, text=True, check=False
        )
        with test.subTest(arguments):
            test.assertIn(words, " ".join(done.stdout.split()))
