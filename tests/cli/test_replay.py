"""`--grads TRACE`."""

import json

from trace_harness import TraceTest
from traces import SGD, over_two_ranks, sampled, train

FP32 = ("--params-dtype", "fp32", "--backend", "cpu")


class Replay(TraceTest):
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
        report = self.report(
            "--grads", self.save(train(range(1, 11))), "--max-drift", "0.002", status=1
        )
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

    def test_it_is_never_repeated_or_joined(self):
        whole, gapped = self.save(train()), self.save(train([1, 2, 5, 6]))
        self.assertIn(
            "never repeated",
            self.optbench("run", "--grads", whole, "--steps", "4", status=2).stderr,
        )
        for steps in ("auto", "3"):
            self.assertIn(
                "jumps from step 2 to 5",
                self.optbench("run", "--grads", gapped, "--steps", steps, status=2).stderr,
            )
        self.optbench("run", "--grads", gapped, "--steps", "2", *FP32)
        self.assertIn(
            "no --model", self.optbench("run", "--grads", whole, "--model", "9", status=2).stderr
        )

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
