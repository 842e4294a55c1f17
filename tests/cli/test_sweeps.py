"""Shards, merging, --jobs, and runs that do not get to their end."""

import json
import signal
import subprocess
import time

from harness import PROGRAM, ROOT, SMALL, CommandTest

SWEEP = (*SMALL, "--seed", "1,2,3,4,5")
# The third case would take days.
ENDLESS = ("--model", "300", "--backend", "cpu", "--steps", "2,3,1000000000,4")


def outcomes(report):
    return [(c["id"], c["status"], c["digest"], c["checks"], c["repro"]) for c in report["cases"]]


class SweepTest(CommandTest):
    def read(self, name="r.json"):
        return json.loads((self.folder / name).read_text())


class Shards(SweepTest):
    def setUp(self):
        super().setUp()
        for index in (1, 2, 3):
            self.optbench("run", *SWEEP, "--shard", f"{index}/3", "--json", f"{index}.json")

    def test_they_merge_into_the_whole_run_in_any_order(self):
        self.optbench("report", "3.json", "1.json", "2.json", "--json", "r.json")
        whole = self.report(*SWEEP)
        self.assertEqual(outcomes(self.read()), outcomes(whole))
        self.assertEqual(
            (self.read()["summary"], self.read()["complete"]), (whole["summary"], True)
        )

    def test_a_missing_one_is_no_verdict_and_stays_so(self):
        done = self.optbench(
            "report", "1.json", "3.json", "--json", "r.json", "--junit", "-", status=3
        )
        self.assertIn("of 3 shards, 2 is missing", done.stderr)
        self.assertIn("<error message=", done.stdout)
        self.optbench("report", "r.json", status=3)
        self.optbench("compare", "r.json", "r.json", status=3)

    def test_one_that_comes_twice_is_refused(self):
        done = self.optbench("report", "1.json", "2.json", "3.json", "2.json", status=2)
        self.assertIn("shard 2/3 comes twice", done.stderr)
        self.optbench("run", *SWEEP, "--json", "all.json")
        self.assertIn("comes twice", self.optbench("report", "1.json", "all.json", status=2).stderr)

    def test_one_of_another_sweep_or_build_does_not_stand_in(self):
        stale = self.read("2.json")
        stale["environment"]["build"] = 32 * "0"
        (self.folder / "2.json").write_text(json.dumps(stale))
        self.assertIn(
            "different builds",
            self.optbench("report", "1.json", "2.json", "3.json", status=3).stdout,
        )
        self.optbench("run", *SMALL, "--seed", "6,7", "--shard", "2/3", "--json", "2.json")
        self.optbench("report", "1.json", "2.json", "3.json", status=3)

    def test_nor_does_one_whose_suite_file_was_another(self):
        for index in (1, 2):
            (self.folder / "s.json").write_text(f'{{"steps": [2, 3]}} // {index}')
            self.optbench("run", "s.json", "--shard", f"{index}/2", "--json", f"{index}.json")
        self.optbench("report", "1.json", "2.json", status=3)

    def test_a_shard_must_be_one_of_its_count(self):
        for shard in ("0/3", "4/3", "1", "1/2/3", "a/b", ""):
            self.assertIn("--shard", self.optbench("run", "--shard", shard, status=2).stderr)


class Jobs(SweepTest):
    def test_cases_side_by_side_give_the_same_report(self):
        mixed = (*SWEEP, "--dp", "1,2", "--moment-dtype", "fp32,fp8", "--max-drift", "1e-9")
        one, four = self.report(*mixed, status=1), self.report(*mixed, "--jobs", "4", status=1)
        self.assertEqual(outcomes(four), outcomes(one))

    def test_an_error_ends_only_its_case(self):
        for jobs in ("1", "3"):
            report = self.report(
                "--model", "300,281474976710656,301", "--steps=2", "--jobs", jobs, status=3
            )
            self.assertEqual(
                [case["status"] for case in report["cases"]], ["pass", "error", "pass"]
            )


class Endings(SweepTest):
    def stop_with(self, number, *flags):
        command = [PROGRAM, "run", *ENDLESS, "--json", "r.json", "--html", "r.html", *flags]
        with subprocess.Popen(
            ["env", "--default-signal=HUP", *command],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as run:
            try:
                next(line for line in run.stdout if line.startswith(b"   2 pass"))
                run.send_signal(number)
                return run.communicate(timeout=60)[1].decode(), run.returncode
            finally:
                run.kill()

    def test_an_interrupt_leaves_a_report_that_says_it_is_partial(self):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self.assertEqual(self.stop_with(number)[1], 3)
            report = self.read()
            self.assertEqual(
                [case["status"] for case in report["cases"]], 2 * ["pass"] + 2 * ["error"]
            )
            self.assertEqual((report["complete"], report["exit_status"]), (False, 3))
            self.assertIn(number.name, report["incomplete"])
            self.assertEqual({path.name for path in self.folder.iterdir()}, {"r.json", "r.html"})

    def test_an_interrupt_leaves_no_draft_of_a_trace(self):
        words = ("run", "--model", "500x500", "--steps", "999", "--checks", "step", "--trace", "t")
        with subprocess.Popen([PROGRAM, *words], cwd=self.folder, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None and not list(self.folder.glob("t/.optbench-*.part")):
                time.sleep(0.001)
            run.terminate()
        self.assertEqual((run.returncode, list(self.folder.glob("t/.optbench-*"))), (3, []))

    def test_a_kill_loses_no_case_and_no_older_report_and_passes_no_gate(self):
        self.optbench("run", *ENDLESS[:-1], "2,3", "--json", "r.json")
        older = (self.folder / "r.json").read_bytes()
        (self.folder / "old.json").write_bytes(older)
        self.stop_with(signal.SIGKILL)
        self.assertEqual((self.folder / "r.json").read_bytes(), older)
        with (self.folder / "r.json.journal").open("a") as journal:
            journal.write('{"id": "torn')
        self.assertIn("was killed", self.optbench("compare", "old.json", "r.json", status=3).stdout)
        self.assertIn("2 of 4 cases are taken", self.stop_with(signal.SIGINT, "--resume")[0])

    def test_a_resumed_run_runs_only_the_rest_and_keeps_its_failures(self):
        sweep = ("run", *SWEEP, "--moment-dtype", "bf16", "--max-drift", "1e-9", "--json", "r.json")
        first = self.optbench(*sweep, status=1).stdout
        whole, cut = self.read(), self.read()
        cut["cases"][3].update(status="error", finished=False)
        (self.folder / "r.json").write_text(json.dumps(cut))
        again = self.optbench(*sweep, "--resume", status=1).stdout
        self.assertEqual(outcomes(self.read()), outcomes(whole))
        same = [a == b for a, b in zip(self.read()["cases"], whole["cases"], strict=True)]
        self.assertEqual(same, [True, True, True, False, True])
        self.assertEqual(again.partition("\nFAIL #1")[2], first.partition("\nFAIL #1")[2])

    def test_nothing_is_resumed_once_an_input_has_changed(self):
        for text, note in (
            ("", "nothing to resume"),
            ("", "1 of 1 case"),
            ("//", "every case runs again"),
        ):
            (self.folder / "s.json").write_text('{"steps": 2}' + text)
            self.assertIn(note, " ".join(self.optbench("run", "s.json", "--resume").stderr.split()))

    def test_a_full_disk_loses_no_case_and_no_older_report(self):
        (self.folder / "r.json").write_text("older")
        run = f"optbench run {' '.join(SWEEP)} --json r.json"
        self.shell(f"ulimit -f 12; {run}", 3)
        self.assertEqual((self.folder / "r.json").read_text(), "older")
        self.shell(f"ulimit -f 0; {run} --resume", 3)
        self.assertRegex(self.shell(f"{run} --resume").stderr, "[1-4] of 5 cases are taken")

    def test_a_report_that_a_later_run_could_not_replace_passes_no_gate(self):
        run = f"optbench run {' '.join(SMALL)}"
        self.shell(f"{run} --json r.json && cp r.json old.json && {run} --trace t")
        self.shell(f"ulimit -f 0; {run} --json r.json", 3)
        self.optbench("compare", "old.json", "r.json", status=3)
        self.shell("optbench check t --json r.json && optbench report r.json")

    def test_a_version_1_journal_still_opens(self):
        done = self.optbench("report", ROOT / "tests/data/killed-v1.json", "--json", "-", status=3)
        self.assertEqual(json.loads(done.stdout)["summary"]["pass"], 2)
