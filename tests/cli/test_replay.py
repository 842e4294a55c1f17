"""`--grads TRACE`."""

import json

from harness import decider_of, drift_of
from trace_harness import TraceTest
from traces import ADAM, SGD, over_two_ranks, sampled, train

FP32 = ("--params-dtype", "fp32", "--backend", "cpu")
BF16 = ("--moment-dtype", "bf16", "--backend", "cpu", "--threads", "1")
# A horizon of 100 steps.
FAST_ADAM = ADAM | {"betas": [0.9, 0.95]}


class Replay(TraceTest):
    def test_the_group_with_the_longest_memory_decides(self):
        for beta2, status in ((0.95, 0), (0.999, 1)):
            steps = train(range(1, 21), declared=ADAM | {"betas": [0.9, 0.95]})
            for step in steps:
                (group,) = step.metadata["groups"]
                other = group | {"params": ["fc.weight"], "betas": [0.9, beta2]}
                step.metadata["groups"] = [group | {"params": ["fc.bias"]}, other]
            self.report("--grads", self.save(steps), "--moment-dtype", "bf16", status=status)

    def test_it_follows_the_recorded_run_with_its_settings(self):
        for steps in (train(grad_scale=0.5), train(declared=SGD)):
            folder = self.save(steps)
            (case,) = self.report(
                "--grads", folder, *FP32, "--decay-policy", "all", "--trace", f"{folder}-again"
            )["cases"]
            self.assertEqual((case["config"]["steps"], case["config"]["weight_decay"]), (3, 0.1))
            if "grad_scale" not in steps[0].metadata:
                self.assertIn(
                    "the rounding changed",
                    self.optbench("diff", folder, f"{folder}-again", status=1).stdout,
                )

    def test_a_flag_wins_over_the_trace_and_stays_in_the_repro(self):
        (case,) = self.report("--grads", self.save(train()), *FP32, "--lr", "0.001")["cases"]
        again = json.loads(self.shell(f"{case['repro']} --json -").stdout)["cases"][0]
        self.assertEqual((again["digest"], again["config"]["lr"]), (case["digest"], 0.001))

    def test_alone_it_ranks_every_format_for_each_tensor(self):
        trace = self.save(train(range(1, 11), declared=ADAM | {"betas": [0.5, 0.5]}))
        report = self.report("--grads", trace, "--max-drift", "0.002", status=1)
        (ranking,) = report["rankings"]
        self.assertEqual(len(ranking["formats"]), len(report["cases"]))
        self.assertEqual(
            [tensor["name"] for tensor in ranking["tensors"]], ["fc.weight", "fc.bias"]
        )
        for formats in (ranking["formats"], ranking["tensors"][0]["formats"]):
            keys = [(entry["state_bytes_per_param"], entry["update_error"]) for entry in formats]
            self.assertEqual(keys, sorted(keys))
            self.assertEqual(
                [entry["safe"] for entry in formats], [error <= 0.002 for _, error in keys]
            )
            self.assertEqual((formats[0]["safe"], keys[-1][0] >= 12), (False, True))

    def test_it_brings_its_own_model(self):
        done = self.optbench("run", "--grads", self.save(train()), "--model", "9", status=2)
        self.assertIn("no --model", done.stderr)

    def test_a_few_steps_with_a_gap_are_resampled_to_the_horizon(self):
        for declared, horizon, status in ((FAST_ADAM, 100, 0), (ADAM, 5000, 1)):
            flags = ("--grads", self.save(train([1, 2, 3, 30, 31], declared=declared)), *BF16)
            (case,) = self.report(*flags, status=status)["cases"]
            run = decider_of(case)
            self.assertEqual((run["steps"], run["resampled_from"]), (horizon, 5))
            text = " ".join(self.optbench("run", *flags, status=status).stdout.split())
            self.assertIn("resampled from 5 recorded steps", text)
            (asked,) = self.report(*flags, "--steps", str(horizon), status=status)["cases"]
            self.assertEqual(drift_of(asked)["value"], drift_of(case)["value"])

    def drift(self, steps, *flags, status):
        trace = self.save(steps)
        (case,) = self.report("--grads", trace, "--threads", "1", *flags, status=status)["cases"]
        return drift_of(case)

    def test_too_few_steps_or_too_small_a_margin_give_no_verdict(self):
        flags = ("--moment-dtype", "bf16", "--checks", "drift")
        two = self.drift(train([1, 2], declared=FAST_ADAM), *flags, status=3)
        self.assertIn("record at least 3", two["reason"])
        for count, status in ((20, 3), (100, 0)):
            steps = train(range(1, count + 1), declared=FAST_ADAM)
            limit = str(1.9 * self.drift(steps, *flags, status=0)["value"])
            near = self.drift(steps, *flags, "--max-drift", limit, status=status)
            self.assertEqual("record 100 in a row" in near.get("reason", ""), status == 3)

    def test_a_sample_cannot_pass_one_scale_for_a_tensor(self):
        def sample():
            return sampled(train(declared=FAST_ADAM), lambda _: [[0, 64]])

        flags = ("--moment-dtype", "fp16", "--checks", "drift")
        self.assertIn("on a sample", self.drift(sample(), *flags, status=3)["reason"])
        self.drift(sample(), *flags, "--state-block", "32", status=0)
        self.drift(train(declared=FAST_ADAM), *flags, status=0)

    def test_it_prefers_more_elements_once_it_has_enough_steps(self):
        for early, steps, elements in ((20, 20, 144), (4, 6, 44)):
            trace = train([*range(1, early + 1), 30, 31])
            sampled(trace[early:], lambda _: [[0, 32]])
            (case,) = self.report("--grads", self.save(trace), *FP32)["cases"]
            self.assertEqual(
                (case["config"]["steps"], case["metrics"]["elements"]), (steps, elements)
            )

    def test_a_probe_of_a_large_trace_keeps_the_gradient_that_sets_the_scale(self):
        flags = ("--model", "600000", "--steps", "3", "--adam-beta1", "0.5", "--adam-beta2", "0.5")
        self.optbench("run", *flags, "--grads", "wide", "--checks", "step", "--trace", "wide")
        replay = ("--grads", "wide/", "--checks", "drift", "--exp-avg-sq-dtype", "fp16")
        (case,) = self.report(*replay, "--max-drift", "1e9")["cases"]
        self.assertLess(decider_of(case)["elements"], 600000)
        own, probe = (
            entry["causes"]["exp_avg_sq"]["underflowed"]
            for entry in (case["metrics"], decider_of(case))
        )
        self.assertAlmostEqual(probe / own, 1, delta=0.5)

    def test_it_names_tensors_that_some_steps_lack(self):
        steps = train([1], shapes={"fc.weight": [12, 11]}) + train([2])
        (case,) = self.report("--grads", self.save(steps), *FP32)["cases"]
        self.assertIn("1 tensor left out, such as 'fc.bias'", " ".join(case["warnings"]))

    def test_it_takes_replicas_once_and_only_what_every_sample_has(self):
        for steps, elements in [
            (over_two_ranks(train()), 144),
            (sampled(train(), lambda t: [[t, 20 + t], [100, 110]]), 40),
        ]:
            (case,) = self.report("--grads", self.save(steps), *FP32)["cases"]
            self.assertEqual(case["metrics"]["elements"], elements)
        self.assertIn("27.8% of the model", " ".join(case["warnings"]))
