"""`drift` passes only where a run answered the question. Each verdict has an honest twin."""

import json
import math

from harness import CommandTest, decider_of, drift_of, safetensors_bytes

# A horizon of 100 steps.
QUICK = ("--adam-beta2", "0.95", "--backend", "cpu", "--threads", "1")
BF16 = (*QUICK, "--moment-dtype", "bf16")


def runs_of(case):
    return [(run["grads"], run["steps"], run["probe"]) for run in case.get("drift_runs", [])]


class DriftTest(CommandTest):
    def case(self, *arguments, status=0):
        (case,) = self.report(*arguments, status=status)["cases"]
        return case

    def assert_repro_agrees(self, case, status):
        (again,) = json.loads(self.shell(f"{case['repro']} --json -", status).stdout)["cases"]
        self.assertEqual((drift_of(again), again["digest"]), (drift_of(case), case["digest"]))


class Horizon(DriftTest):
    def test_one_step_short_is_not_checked_and_says_what_it_needs(self):
        short = self.case(*BF16, "--model", "512", "--steps", "99")
        self.assertEqual(drift_of(short)["status"], "skip")
        self.assertRegex(drift_of(short)["reason"], "99 updates of the 100 .* or 100 or more")
        self.assertGreater(short["metrics"]["update_error"], 0)
        enough = self.case(*BF16, "--model", "512", "--steps", "100")
        self.assertEqual(drift_of(enough)["status"], "pass")

    def test_a_short_run_can_still_fail(self):
        flags = (*QUICK, "--model", "512", "--steps", "5", "--lr", "1e-6")
        self.case(*flags, "--main-params-dtype", "none", status=1)

    def test_lossless_state_needs_no_horizon_and_no_probe(self):
        case = self.case("--model", "512", "--steps", "2")
        self.assertEqual((drift_of(case)["status"], runs_of(case)), ("pass", []))

    def test_skipped_steps_do_not_count_and_auto_makes_up_for_them(self):
        flags = (*BF16, "--model", "512", "--grads", "nonfinite")
        self.assertEqual(drift_of(self.case(*flags, "--steps", "100"))["status"], "skip")
        case = self.case(*flags)
        self.assertEqual(drift_of(case)["status"], "pass")
        self.assertEqual(runs_of(case), [("nonfinite", 100, False), ("nonfinite", 168, True)])
        self.assert_repro_agrees(case, 0)

    def test_the_slower_moment_sets_it(self):
        case = self.case(*BF16, "--model", "512", "--adam-beta1", "0.98", "--grads", "gaussian")
        self.assertEqual(runs_of(case), [("gaussian", 100, False), ("gaussian", 250, True)])

    def test_an_error_on_its_way_to_the_limit_is_no_pass(self):
        flags = ("--model", "512", "--moment-dtype", "bf16", "--adam-beta2", "0.998")
        flags += ("--grads", "decaying", "--steps", "2500", "--checks", "step,drift")
        far = self.case(*flags, "--threads", "1", "--max-drift", "100")
        self.assertEqual(drift_of(far)["status"], "pass")
        limit = str(1.1 * drift_of(far)["value"])
        near = self.case(*flags, "--threads", "1", "--max-drift", limit, status=1)
        self.assertEqual([run["status"] for run in near["drift_runs"]], ["skip", "fail"])
        self.assertEqual(decider_of(near)["steps"], 10000)

    def test_a_horizon_that_no_probe_can_reach_is_no_verdict(self):
        flags = ("--model", "512", "--moment-dtype", "bf16", "--grads", "gaussian")
        case = self.case(*flags, "--adam-beta2", "0.9", "--adam-beta1", "0.99999999", status=3)
        self.assertEqual(drift_of(case)["status"], "skip")
        self.assertIn("too many to take unasked", drift_of(case)["reason"])


class Probes(DriftTest):
    def test_low_memory_is_judged_on_one(self):
        flags = (*QUICK, "--model", "64", "--low-memory", "true", "--state-block", "32")
        safe = self.case(*flags, "--moment-dtype", "bf16")
        self.assertEqual(drift_of(safe)["status"], "pass")
        self.assertEqual(runs_of(safe), [("gaussian", 100, True), ("wide", 100, True)])
        self.case(*flags, "--moment-dtype", "fp8", "--checks", "drift", status=1)
        short = self.case(*flags, "--moment-dtype", "fp8", "--steps", "3")
        self.assertEqual((drift_of(short)["status"], runs_of(short)), ("skip", []))

    def test_layouts_have_the_same_one(self):
        layouts = ("--model", "512", "--dp", "1,2", "--use-distributed-optimizer")
        cases = self.report(*QUICK, *layouts, "--moment-dtype", "bf16,fp8", status=1)["cases"]
        self.assertEqual([case["status"] for case in cases], ["pass", "pass", "fail", "fail"])
        self.assertEqual(decider_of(cases[2]), decider_of(cases[3]))

    def test_another_subject_is_probed_itself(self):
        flags = (*QUICK, "--model", "512", "--subject", "scalar")
        self.assertEqual(drift_of(self.case(*flags, "--moment-dtype", "bf16"))["status"], "pass")
        self.case(*flags, "--moment-dtype", "fp8", "--state-block", "32", status=1)

    def test_it_keeps_each_group_and_the_stored_weights(self):
        # With no master, bf16 holds updates of 1e-3 to weights near 1e-3, and loses them near 100.
        flags = (*QUICK, "--model", "w.safetensors", "--low-memory", "true", "--grads", "noise")
        flags += ("--main-params-dtype", "none", "--decay-policy", "names")
        for size, status in ((1e-3, 0), (100, 1)):
            weights = {"a.weight": [1e-3] * 40, "a.bias": [size] * 3, "b.weight": [1e-3] * 9}
            (self.folder / "w.safetensors").write_bytes(safetensors_bytes(weights))
            run = decider_of(self.case(*flags, status=status))
            self.assertEqual({t["name"] for t in run["per_tensor"]}, {"a.weight", "a.bias"})


class SavedReports(DriftTest):
    def test_a_saved_report_names_the_run_that_decided(self):
        decay = ("--grads", "gaussian", "--lr-decay-style", "cosine")
        for flags, words in (((), "heavy-tailed"), (decay, "constant")):
            with self.subTest(words):
                run = self.optbench("run", *BF16, "--model", "512", *flags, "--json", "r.json")
                shown = self.optbench("report", "r.json")
                live, saved = (
                    done.stdout.partition("Drift was decided by")[2].split()
                    for done in (run, shown)
                )
                self.assertIn(words, live)
                self.assertEqual(saved[: live.index(words) + 1], live[: live.index(words) + 1])


class Schedules(DriftTest):
    def test_a_decay_that_ends_with_the_run_does_not_hide_the_moments_error(self):
        flags = ("--model", "256", "--moment-dtype", "bf16", "--checks", "drift", "--threads", "1")
        flags += ("--lr-decay-style", "cosine", "--grads", "gaussian", "--max-drift", "0.03")
        self.assertIn("constant lr", self.case(*flags, "--adam-beta2", "0.997", status=1)["reason"])
        self.case(*flags, "--adam-beta2", "0.95")

    def test_lossy_weights_are_judged_down_to_the_end_of_a_long_decay(self):
        flags = (*QUICK, "--model", "256", "--checks", "drift", "--main-params-dtype", "fp16")
        flags += ("--lr-decay-style", "cosine", "--lr-decay-iters", "2000", "--grads", "gaussian")
        flags += ("--max-drift", "0.03")
        self.assertEqual(decider_of(self.case(*flags, "--lr", "1e-4", status=1))["steps"], 2000)
        self.case(*flags, "--lr", "1e-2")


class OpenDrift(DriftTest):
    def test_an_fp8_first_moment_needs_a_margin_on_made_up_gradients(self):
        flags = (*QUICK, "--model", "2048", "--exp-avg-dtype", "fp8", "--state-block", "128")
        self.assertIn("8-bit first moment", self.case(*flags, status=3)["reason"])
        self.case(*flags, "--max-drift", "0.1")


class HeavyTails(DriftTest):
    def test_they_decide_unless_the_gradients_were_chosen(self):
        flags = (*QUICK, "--model", "2048", "--moment-dtype", "fp8", "--state-block", "128")
        case = self.case(*flags, status=1)
        self.assertEqual(runs_of(case), [("gaussian", 100, False), ("wide", 100, True)])
        self.assertEqual(drift_of(case)["value"], decider_of(case)["update_error"])
        self.assertLess(case["metrics"]["update_error"], 0.05)
        self.assertIn("heavy-tailed gradients (wide)", case["reason"])
        self.assert_repro_agrees(case, 1)

        chosen = self.case(*flags, "--grads", "gaussian")
        self.assertEqual(runs_of(chosen), [("gaussian", 100, False)])
        self.assertEqual((chosen["id"], chosen["digest"]), (case["id"], case["digest"]))
        self.assert_repro_agrees(chosen, 0)

    def test_safe_formats_hold_and_the_terminal_says_on_what(self):
        formats = ("--moment-dtype", "bf16,fp16", "--state-block", "128")
        text = self.optbench("run", *QUICK, "--model", "512", *formats).stdout
        self.assertRegex(text, r"Drift was decided by.*\n  .*100 steps on")
        self.assertNotIn("drift not checked", text)

    def test_their_probe_goes_on_until_the_error_levels_off(self):
        flags = ("--moment-dtype", "bf16", "--adam-beta2", "0.99", "--clip-grad", "0.25")
        case = self.case(*flags, "--checks", "drift", "--threads", "1", "--steps", "500")
        self.assertEqual(runs_of(case)[1:], [("wide", 500, True), ("wide", 2000, True)])
        self.assertEqual(drift_of(case)["status"], "pass")

    def test_a_suite_file_can_choose_or_expect(self):
        suite = {"model": 512, "adam_beta2": 0.95, "moment_dtype": "fp8"}
        rule = {"check": "drift", "when": {"grads": "wide"}, "reason": "r"}
        expected, allowed = {"xfail": [rule]}, {"xfail": [rule | {"may_pass": True}]}
        for more, flags, exit_status, status in [
            ({}, (), 1, "fail"),
            ({"grads": "gaussian"}, (), 0, "pass"),
            (expected, (), 0, "xfail"),
            (expected, ("--grads", "gaussian"), 0, "pass"),
            (expected, ("--moment-dtype", "bf16"), 1, "fail"),
            (allowed, ("--moment-dtype", "bf16"), 0, "pass"),
            (allowed, (), 0, "xfail"),
        ]:
            (self.folder / "s.json").write_text(json.dumps(suite | more))
            self.assertEqual(self.case("s.json", *flags, status=exit_status)["status"], status)

    def test_fp16_gradients_underflow_as_the_whole_models_would(self):
        flags = ("--model", "2000x2000", "--steps", "1", "--checks", "drift", "--backend", "cpu")
        flags += ("--main-grads-dtype", "fp16", "--max-drift", "0.03")
        self.assertEqual(decider_of(self.case(*flags, status=1))["grads"], "wide")
        self.case(*flags, "--loss-scale", "4096")


class SmallTensors(DriftTest):
    def test_one_that_is_far_over_the_limit_fails_its_case(self):
        flags = (*QUICK, "--model", "w.safetensors", "--main-params-dtype", "none")
        flags += ("--grads", "noise", "--lr", "1e-4", "--weight-decay", "0")
        small = [1e-4 * math.sin(index) for index in range(8192)]
        for layout in ((), ("--dp", "2", "--use-distributed-optimizer")):
            path = self.folder / "w.safetensors"
            path.write_bytes(safetensors_bytes({"big": small, "gain": [1.0]}))
            case = self.case(*flags, *layout, status=1)
            self.assertLess(case["metrics"]["update_error"], 0.05)
            self.assertEqual(drift_of(case)["failure"]["tensor"], "gain")
            self.assertIn("of 'gain' is over 5 times the limit", case["reason"])
            path.write_bytes(safetensors_bytes({"big": small, "gain": [1e-4]}))
            self.case(*flags, *layout)

    def test_a_probe_keeps_the_small_tensor_with_the_largest_weights(self):
        flags = (*QUICK, "--model", "w.safetensors", "--low-memory", "--lr", "2e-4")
        flags += ("--params-dtype", "fp16", "--main-params-dtype", "none")
        for gain, status in ((1.0, 1), (1e-3, 0)):
            weights = {"bias": [1e-3 * math.sin(n) for n in range(900)], "gain": [gain] * 30}
            (self.folder / "w.safetensors").write_bytes(safetensors_bytes(weights))
            self.case(*flags, status=status)

    def test_updates_that_cancel_by_chance_fail_nothing(self):
        case = self.case(*BF16, "--model", "2000*1", "--grads", "noise", "--checks", "drift")
        self.assertGreater(max(t["update_error"] for t in case["metrics"]["per_tensor"]), 0.25)
