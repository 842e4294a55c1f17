"""`optbench bench --subject`, on real PyTorch."""

import os
import sys
from unittest import mock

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

class Compiles(torch.optim.AdamW):
    count = 0
    double = staticmethod(torch.compile(lambda x: 2 * x, backend="eager", dynamic=False))

    def step(self):
        self.count += 1
        self.double(torch.ones(min(self.count, self.graphs)))
        super().step()

def settles(params, lr):
    return type("Settles", (Compiles,), {"graphs": 3})(params, lr=lr)

def recompiles(params, lr):
    return type("Recompiles", (Compiles,), {"graphs": 4})(params, lr=lr)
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

    def test_a_peer_may_compile_while_it_warms_up_and_not_after(self):
        (self.folder / "mine.py").write_text(FACTORIES)
        subjects = ("--subject", "mine.py:settles,mine.py:recompiles")
        settles, recompiles = self.cases("--model", "3000", *subjects, *PYTHON, status=3)
        self.assertIn("seconds_per_step", settles["metrics"])
        self.assertIn("compiled again after the warm-up", recompiles["reason"])

    def test_a_package_that_is_not_installed_is_named(self):
        (self.folder / "torchao.py").write_text("raise ModuleNotFoundError(name='torchao')")
        with mock.patch.dict(os.environ, PYTHONPATH=str(self.folder)):
            (case,) = self.cases("--model", "3000", "--subject", "torchao-fp8", *PYTHON, status=3)
        self.assertRegex(case["reason"], "torchao-fp8 needs the package torchao, .*-python$")
