"""The library's 8-bit state beside torchao's."""

import json
import os
import sys
import unittest
from unittest import mock

import torch
import torchao.optim
from harness import CommandTest, drift_of
from safetensors import safe_open
from safetensors.torch import load_file
from torchao_codes import SAVED, arrays_of, quantised

MOMENTS = ("exp_avg", "exp_avg_sq")
SUBJECT = ("--subject-python", sys.executable, "--backend", "cpu", "--threads", "1")


@unittest.skipIf(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    "with no fused multiply-add, torchao's own tables differ in their last bits",
)
class Torchao(CommandTest):
    def trace(self, *flags):
        """Each step's arrays, of one tensor of 16 blocks and a run with no clipping."""
        self.optbench(
            *("run", "--moment-dtype", "8bit", "--params-dtype", "fp32", "--model", "64x64"),
            *("--steps", "8", "--clip-grad", "0", "--checks", "reference", "--trace", "trace"),
            *("--lr", "0.001", "--weight-decay", "0.1", "--backend", "cpu", *flags),
        )
        self.paths = sorted(self.folder.glob("trace/**/step-*.safetensors"))
        self.assertEqual(len(self.paths), 8)
        return [
            {name.rpartition("/")[0]: array for name, array in load_file(path).items()}
            for path in self.paths
        ]

    def test_the_codes_that_the_kernels_are_held_to_are_torchaos(self):
        saved = load_file(SAVED)
        for slot in MOMENTS:
            for name, array in arrays_of(slot, saved[f"{slot}.input"]).items():
                self.assertTrue(torch.equal(array, saved[name]), name)

    def test_each_step_stores_what_torchao_would_of_the_same_moments(self):
        for step in self.trace("--grads", "wide"):
            grad = step["grad"]
            for slot, beta, term in zip(MOMENTS, (0.9, 0.999), (grad, grad * grad), strict=True):
                moment = beta * step.get(f"before/{slot}", 0) + (1 - beta) * term
                theirs = quantised(moment, signed=slot == "exp_avg").dequantize()
                self.assertTrue(torch.equal(theirs, step[f"after/{slot}"]), slot)
        with safe_open(self.paths[0], "pt") as file:
            declared = json.loads(file.metadata()["storage"])
        for slot in MOMENTS:
            table = load_file(SAVED)[f"{slot}.table"]
            self.assertTrue(torch.equal(torch.tensor(declared[slot]["codes"]), table))

    def test_whole_steps_follow_adamw8bit(self):
        steps = self.trace()
        weight = torch.nn.Parameter(steps[0]["before/param"].clone())
        optimizer = torchao.optim.AdamW8bit([weight], lr=0.001, weight_decay=0.1)
        for step in steps:
            weight.grad = step["grad"]
            with torch.compiler.set_stance("force_eager"):
                optimizer.step()
        # torchao averages by a lerp, which is a few roundings of 2^-24 from the library's sum. That
        # moves a scale as much. Codes are 2^-7 apart, so it moves about one in 2^14 at each step.
        for slot in MOMENTS:
            theirs = optimizer.state[weight][slot]
            ours = quantised(steps[-1][f"after/{slot}"], signed=slot == "exp_avg")
            apart = (theirs.codes.int() - ours.codes.int()).abs()
            self.assertLessEqual(apart.max(), 1, slot)
            self.assertLess(apart.float().mean(), 8 * 2**-12, slot)
        torch.testing.assert_close(theirs.scale, ours.scale, rtol=8 * 2**-22, atol=0)
        update = steps[-1]["after/param"] - steps[0]["before/param"]
        self.assertLess((weight - steps[-1]["after/param"]).norm(), 2**-10 * update.norm())

    @mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1")
    def test_as_a_subject_it_drifts_as_the_library_does_and_may_leave_small_tensors_out(self):
        flags = ("--moment-dtype", "8bit", "--params-dtype", "fp32", "--grads", "gaussian")
        flags += ("--adam-beta2", "0.95", "--checks", "step,drift", "--max-drift", "1", *SUBJECT)
        ours, theirs = self.report(
            "--subject", "optbench,torchao-8bit", "--model", "64x64+3", "--steps", "100", *flags
        )["cases"]
        self.assertEqual((ours["status"], theirs["status"]), ("pass", "pass"))
        self.assertAlmostEqual(drift_of(theirs)["value"] / drift_of(ours)["value"], 1, delta=0.05)
        self.assertIn("it keeps some tensors' exp_avg as fp32", theirs["warnings"])
