"""`optbench compare` and `--baseline`. Times are made up, but for one hundredfold slowdown."""

import copy
import json

from harness import PROGRAM, SMALL, CommandTest

SWEEP = (*SMALL, "--moment-dtype", "fp32,bf16")
SPOILT = f"LD_PRELOAD={PROGRAM.parents[1] / 'tests/libspoilt_kernel.so'}"


class GateTest(CommandTest):
    def verdict(self, change, status, *flags):
        """The text, on one line, after `change` has had the second case of a copy."""
        new = copy.deepcopy(self.baseline)
        change(new["cases"][1])
        new["cases"] = [case for case in new["cases"] if case]
        return self.compared(new, status, *flags)

    def compared(self, new, status, *flags):
        (self.folder / "old.json").write_text(json.dumps(self.baseline))
        (self.folder / "new.json").write_text(json.dumps(new))
        done = self.optbench("compare", "old.json", "new.json", *flags, status=status)
        return " ".join((done.stdout + done.stderr).split())


class Results(GateTest):
    def setUp(self):
        super().setUp()
        self.baseline = self.report(*SWEEP)

    def test_a_second_run_passes_with_other_threads_and_instructions(self):
        text = self.compared(self.report(*SWEEP, "--threads", "1", "--isa", "scalar"), 0)
        self.assertIn("2 cases, 2 digests and 0 timings", text)

    def test_a_wrong_kernel_is_named_with_its_check_and_a_command(self):
        self.compared(self.baseline, 0)
        line = f"OPTBENCH_WRONG=1 {SPOILT} optbench run {' '.join(SWEEP)} --baseline old.json"
        gate = self.shell(line, 1).stdout.partition("Against old.json")[2]
        self.assertRegex(gate, r"REGRESSION +failure +custom/.*\n +a check now fails\. reference: ")
        self.assertIn("\n  repro: optbench run ", gate)
        self.assertIn("\nNext: for a case that now fails", gate)
        saved = json.loads((self.folder / "results/latest.json").read_text())
        self.assertEqual((saved["exit_status"], saved["comparison"]["exit_status"]), (1, 1))

    def test_changed_bits_need_leave_and_that_excuses_nothing_else(self):
        def other_bits(case):
            case["digest"] = 32 * "0"

        text = self.verdict(other_bits, 1)
        self.assertIn("but its checks still pass", text)
        self.assertIn("is meant, make the new report the baseline", text)
        self.verdict(other_bits, 0, "--allow-bit-changes")
        self.verdict(lambda case: case.update(digest=None), 1)
        self.verdict(lambda case: case.update(status="fail"), 1, "--allow-bit-changes")

    def test_each_kind_of_regression(self):
        def scaled(key, factor):
            return lambda case: case["metrics"].update({key: case["metrics"][key] * factor})

        for change, status, words in (
            (dict.clear, 1, "the case vanished"),
            (lambda case: case.update(status="skip", reason="no GPU"), 1, "now skipped: no GPU"),
            (lambda case: case["checks"].pop(0), 1, "reference check no longer runs"),
            (lambda case: case["checks"][0].update(status="xfail"), 1, "a check now fails"),
            (scaled("update_error", 1.2), 1, "update error against FP32 grew"),
            (scaled("update_error", 1.05), 0, "PASS"),
            (lambda case: case["metrics"].update(update_error="nan"), 1, "grew"),
            (scaled("state_bytes_per_param", 1.01), 1, "state for each parameter grew by 1.00%"),
            (scaled("state_bytes_per_param", 0.5), 0, "PASS"),
            (lambda case: case["metrics"].update(allocated_bytes=[10**6]), 1, "allocated memory"),
            (lambda case: case.update(status="error", reason="lost"), 3, "in an error: lost"),
            (lambda case: case["config"].update(steps=4), 3, "it took 4 steps"),
            (lambda case: case["tested"].update(backend="cuda"), 3, "it ran on cuda"),
        ):
            with self.subTest(words):
                self.assertIn(words, self.verdict(change, status))

    def test_an_old_failure_is_no_regression_but_still_fails_its_run(self):
        lossy = (*SWEEP, "--max-drift", "1e-9")
        self.baseline = self.report(*lossy, status=1)
        self.assertIn("still fails", self.compared(self.baseline, 0))
        self.optbench("run", *lossy, "--baseline", "old.json", status=1)
        worse = copy.deepcopy(self.baseline)
        next(c for c in worse["cases"][1]["checks"] if c["name"] == "drift")["value"] *= 2
        self.assertIn("fails by more", self.compared(worse, 1))

    def test_a_red_report_stays_red_when_it_is_rendered(self):
        self.verdict(dict.clear, 1)
        self.optbench("run", *SMALL, "--baseline", "old.json", "--json", "red.json", status=1)
        done = self.optbench("report", "red.json", "--junit", "-", status=1)
        self.assertIn("vanished", done.stdout)
        self.assertIn("vanished", done.stderr)
        self.optbench("report", "red.json", "--baseline", "red.json")
        self.optbench("run", *SMALL, "--lr", "1e-7", "--strict", "--json", "s.json", status=3)
        self.optbench("report", "s.json", status=3)

    def test_nothing_compared_is_no_pass(self):
        self.baseline["cases"] = []
        self.assertIn("no case was judged in both", self.compared(self.report(*SWEEP), 3))

    def test_a_shard_answers_only_for_its_own_cases(self):
        self.assertIn(
            "other shards have 1 case", self.compared(self.report(*SWEEP, "--shard", "2/2"), 0)
        )
        self.compared(self.report(*SMALL, "--shard", "1/2"), 1)
        self.compared(self.report(*SWEEP, "--shard", "1/2", "--threads", "1"), 0)
        whole, self.baseline = self.baseline, self.report(*SWEEP, "--shard", "1/2")
        self.assertIn("another shard of the baseline", self.compared(whole, 3))

    def test_a_brief_report_gates_as_the_whole_one(self):
        self.compared(self.baseline, 0)
        self.optbench("report", "old.json", "--brief", "brief.json")
        whole, self.baseline = self.baseline, json.loads((self.folder / "brief.json").read_text())
        self.compared(whole, 0)
        whole["cases"][1]["metrics"]["update_error"] *= 2
        whole["cases"][0]["digest"] = 32 * "0"
        self.assertIn("2 regressions", self.compared(whole, 1))

    def test_what_is_no_report_is_refused_by_name(self):
        for change, words in (
            (lambda report: report.update(version=2), "its version is 2"),
            (lambda report: report.update(format="optbench-plan"), "it is not a report"),
            (lambda report: report["cases"][1].pop("status"), "case 2: key 'status' not found"),
            (lambda report: report["cases"][0].update(status="fine"), "'fine' is no status"),
            (lambda report: report["cases"][0]["checks"][0].update(status="fail"), "a pass with"),
            (lambda report: report["cases"].append(report["cases"][0]), "appears twice"),
        ):
            new = copy.deepcopy(self.baseline)
            change(new)
            self.assertRegex(self.compared(new, 2), f"new.json: .*{words}")
        self.assertIn("cannot read", self.optbench("run", "--baseline", "absent", status=2).stderr)
        self.optbench("run", *SWEEP, "--baseline", "old.json", "--json", "old.json", status=2)
        self.optbench("run", *SWEEP, "--allow-bit-changes", status=2)
        for limit in ("fast", "0.5", "1"):
            self.compared(self.baseline, 2, "--max-slowdown", limit)


class Traces(GateTest):
    def setUp(self):
        super().setUp()
        self.optbench("run", *SMALL, "--trace", "t")
        self.baseline = json.loads(self.optbench("check", "t", "--json", "-").stdout)
        self.new = copy.deepcopy(self.baseline)
        (self.old_case,), (self.case,) = self.baseline["cases"], self.new["cases"]

    def test_a_check_that_is_no_longer_checked_is_a_regression(self):
        (resume,) = (check for check in self.case["checks"] if check["name"] == "resume")
        resume.update(status="skip", reason="no adjacent steps")
        self.assertIn("resume check no longer runs: no adjacent", self.compared(self.new, 1))
        self.case["checks"].remove(resume)
        self.assertIn("resume check no longer runs", self.compared(self.new, 1))

    def test_so_is_a_part_of_a_check_also_against_a_brief_baseline(self):
        warning = "grad_scale not checked: there is no max_norm"
        self.case["warnings"].append(warning)
        self.assertIn(warning, self.compared(self.new, 1))
        self.optbench("report", "old.json", "--brief", "brief.json")
        self.optbench("compare", "brief.json", "new.json", status=1)
        self.old_case["warnings"].append(warning)
        self.compared(self.new, 0)
        del self.old_case["warnings"]
        self.compared(self.new, 0)

    def test_a_check_that_never_ran_or_a_mended_fault_is_none(self):
        skipped = self.case["checks"][0] | {"name": "novel", "status": "skip"}
        self.case["checks"].append(skipped)
        self.case["warnings"].append("novel not checked: there was nothing to compare")
        self.compared(self.new, 0)
        self.old_case["checks"] += [skipped, skipped | {"name": "movement", "status": "fail"}]
        self.old_case["status"] = "fail"
        self.compared(self.new, 0)

    def test_a_trace_with_no_verdict_is_inconclusive_beside_one_that_passes(self):
        other = self.case | {"id": "u", "status": "skip", "reason": "too coarse", "checks": []}
        self.new["cases"].append(other)
        self.compared(self.new, 0)
        other["no_verdict"] = True
        self.assertIn("it has no verdict: too coarse", self.compared(self.new, 3))
        self.baseline = self.new
        self.compared(self.new, 3)


def slower(factor):
    def change(case):
        case["samples"]["seconds"] = [factor * time for time in case["samples"]["seconds"]]

    return change


class Times(GateTest):
    def setUp(self):
        super().setUp()
        self.baseline = json.loads(self.optbench("bench", *SWEEP, "--rounds=3", "--json=-").stdout)
        for case in self.baseline["cases"]:
            wobble = [1 + 0.001 * (7 * turn % 21) for turn in range(21)]
            case["samples"].update(seconds=wobble, throttled=21 * [False])
            case["samples"].update(roofline_seconds=21 * [0.95], arithmetic_seconds=21 * [0.3])

    def test_the_limit_is_five_percent_unless_it_is_given(self):
        self.verdict(slower(1.03), 0)
        self.assertIn(
            "its step is slower by more than 5%: 1.01 s became 1.16 s",
            self.verdict(slower(1.15), 1),
        )
        for limit in ("20%", "20", "0.2"):
            self.verdict(slower(1.15), 0, "--max-slowdown", limit)
        self.assertIn(
            "| **REGRESSION** | speed | <code>custom/", self.verdict(slower(1.15), 1, "--markdown")
        )

    def test_a_slower_machine_is_no_regression(self):
        def busy(case):
            slower(1.4)(case)
            case["samples"].update(roofline_seconds=21 * [1.33], arithmetic_seconds=21 * [0.42])

        self.verdict(busy, 0)

    def test_what_cannot_be_told_is_never_a_pass(self):
        noise = [0.5 + 0.05 * turn for turn in range(21)]
        for change, words in (
            (lambda case: case["samples"].update(seconds=noise), "too noisy"),
            (lambda case: case["samples"].update(throttled=21 * [True]), "too few samples"),
            (lambda case: case["tested"].update(backend="cuda"), "it ran on cuda"),
            (lambda case: case["tested"].update(device="Other"), "it ran on cpu (Other"),
            (lambda case: case["samples"].update(threads=99), "it had 99 threads"),
            (lambda case: case["samples"].update(calibration=0), "different calibration"),
            (lambda case: case["samples"].update(arithmetic_seconds=21 * [3]), "too far"),
            (lambda case: case.pop("samples"), "the new run does not"),
        ):
            with self.subTest(words):
                self.assertIn(words, self.verdict(change, 3))

    def test_a_baseline_with_no_time_is_no_pass_for_a_timed_run(self):
        timed = copy.deepcopy(self.baseline)
        del self.baseline["cases"][0]["samples"]
        self.assertIn("the baseline has no time", self.compared(timed, 3))

    def test_measured_memory_may_wobble_but_not_grow(self):
        self.verdict(lambda case: case["metrics"].update(peak_bytes=2**21), 0)
        self.assertIn(
            "peak", self.verdict(lambda case: case["metrics"].update(peak_bytes=2**30), 1)
        )

    def test_a_kernel_that_is_a_hundred_times_slower_is_a_regression(self):
        def timed(prefix):
            line = f"{prefix} optbench bench {' '.join(SWEEP)} --rounds 21 --json -"
            report = json.loads(self.shell(line).stdout)
            # The steps' times are real. The calibrations are made steady, since those of a busy
            # machine would rightly make the comparison inconclusive.
            steady = {"roofline_seconds": 1e-9, "arithmetic_seconds": 1e-9, "throttled": False}
            for case in report["cases"]:
                case["samples"] |= {key: 21 * [value] for key, value in steady.items()}
            return report

        self.baseline = timed("")
        words = self.compared(timed(f"OPTBENCH_SLOWDOWN=99 {SPOILT}"), 1)
        self.assertEqual(words.count("its step is slower by more than 5%"), 2)
