"""`optbench bench --subject`, on real PyTorch."""

import sys

import test_bench

PYTHON = ("--subject-python", sys.executable, "--threads", "1", *test_bench.SHORT)

FACTORIES = """
import torch

def wrong(params, lr):
    return  Biased(params, lr=lr)

class Biased(torch.optim.AdamW):
    def step(self):
        for state in self.state.values():
            state["step"].zero_()
        super().step()

class Tires(torch.optim.AdamW):
    def step(self):
        self.count = getattr(self, "count", 0) + 1
        if self.count <= 3:
            super().step()

def tires(params, lr):
    return Tires(params, lr=lr)
"""


class Peers(test_bench.BenchTest):
    def test_the_mixed_step_is_checked_and_timed_with_its_conversions(self):
        ours, mixed = self.cases(
            *("--model", "2*500x1000", "--main-grads-dtype", "bf16", "--clip-grad", "0.25"),
            *("--subject", "optbench,torch-mixed", *PYTHON),
        )
        self.assertEqual(list(mixed["metrics"]["phases"]), ["norm", "update", "cast"])
        self.assertEqual(ours["metrics"]["relative_speed"][0]["to"], mixed["id"])
        # It also keeps fp32 gradients, and a count for each tensor.
        self.assertEqual(
            mixed["metrics"]["resting_bytes"], ours["metrics"]["resting_bytes"] + 4_000_008
        )
        self.assertEqual(mixed["metrics"]["bytes_moved"], ours["metrics"]["bytes_moved"])

    def test_a_wrong_peer_and_one_that_stops_working_get_no_figure(self):
        (self.folder / "mine.py").write_text(FACTORIES)
        subjects = ("--subject", "mine.py:wrong,mine.py:tires")
        wrong, tires = self.cases("--model", "3000", *subjects, *PYTHON, status=1)
        self.assertEqual((wrong["status"], tires["status"]), ("fail", "error"))
        self.assertIn("changed no weight", tires["reason"])
        self.assertNotIn("seconds_per_step", wrong["metrics"] | tires["metrics"])
