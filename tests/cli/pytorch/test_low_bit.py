"""torchao, bitsandbytes and DeepSpeed, recorded and driven. They compile their kernels first."""

import functools
import sys

import bitsandbytes
import emerging_optimizers.scalar_optimizers
import torch
import torchao.optim
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.lion import DeepSpeedCPULion
from reproducers import run_reproducers
from training import RecorderTest


class Packages(RecorderTest):
    def test_torchao(self):
        for kind in (
            torchao.optim.AdamW8bit,
            torchao.optim.AdamW4bit,
            torchao.optim.AdamWFp8,
            torchao.optim.Adam8bit,
        ):
            with self.subTest(kind):
                self.checked(
                    self.recorded(functools.partial(kind, weight_decay=0.1), max_elements=2048)
                )
        stochastic = functools.partial(torchao.optim.AdamW8bit, bf16_stochastic_round=True)
        self.assertEqual(
            self.checked(self.recorded(stochastic, torch.bfloat16))["checks"]["rounding"]["status"],
            "pass",
        )

    def test_bitsandbytes(self):
        optim = bitsandbytes.optim
        for make in (
            optim.AdamW8bit,
            optim.AdamW32bit,
            functools.partial(optim.Lion8bit, weight_decay=0.1),
            optim.Lion32bit,
            functools.partial(optim.SGD8bit, lr=0.1, momentum=0.9),
        ):
            with self.subTest(make):
                self.checked(self.recorded(make))
        coupled = self.recorded(functools.partial(optim.Adam8bit, weight_decay=0.1))
        self.assertIn("decay is decoupled", self.failure(coupled)["cause"])

    def test_deepspeed(self):
        for decoupled in (True, False):
            make = functools.partial(DeepSpeedCPUAdam, weight_decay=0.1, adamw_mode=decoupled)
            self.assertIn("DeepSpeed's", self.checked(self.recorded(make))["formula"])

    def test_the_lions_of_deepspeed_and_emerging_optimizers(self):
        for kind in (DeepSpeedCPULion, emerging_optimizers.scalar_optimizers.Lion):
            with self.subTest(kind):
                self.checked(self.recorded(functools.partial(kind, lr=0.01, weight_decay=0.1)))

    def test_the_manuals_reproducers_show_what_it_says(self):
        run_reproducers(self, of_pytorch=False)

    def test_each_as_a_subject(self):
        subjects = "torchao-8bit,bitsandbytes-8bit,deepspeed-cpu"
        report = self.report(
            "--subject",
            subjects,
            "--subject-python",
            sys.executable,
            "--backend",
            "cpu",
            "--model",
            "64x64",
            "--steps",
            "6",
            "--checks",
            "step",
        )
        self.assertEqual(report["summary"]["pass"], 3)
