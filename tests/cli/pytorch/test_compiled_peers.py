"""The subjects that Inductor compiles: PyTorch's AdamW, and torchao's."""

import os
from unittest import mock

import test_bench
import torch
from test_subjects import PYTHON

SMALL = ("--model", "64x64+7", "--subject", "torch-compiled", *PYTHON)


class CompiledPeers(test_bench.BenchTest):
    def test_compiled_adamw_passes_under_a_schedule_and_a_restart(self):
        schedule = ("--steps", "12", "--lr-decay-style", "cosine", "--clip-grad", "0.25")
        (case,) = self.report(*SMALL, *schedule)["cases"]
        passed = {check["name"] for check in case["checks"] if check["status"] == "pass"}
        self.assertLessEqual({"step", "resume", "settings"}, passed)

    @mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1")
    def test_it_never_falls_back_to_eager_code(self):
        (case,) = self.report(*SMALL, "--steps", "2", status=3)["cases"]
        self.assertIn("ran eagerly", case["reason"])

    def test_its_kernel_is_vectorised_and_takes_no_power_in_its_loop(self):
        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            self.skipTest("this PyTorch uses no AVX")
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(self.folder)):
            self.optbench("run", *SMALL, "--steps", "1", "--checks", "step")
        kernels = "".join(file.read_text() for file in self.folder.glob("*/*.main.cpp"))
        loop = kernels.partition("for(int64_t x0=")[2].partition(".store(")[0]
        self.assertIn("at::vec::Vectorized", loop)
        self.assertNotIn("pow(", loop)

    def test_each_of_torchaos_formats_is_timed_beside_the_same_of_ours(self):
        cases = self.cases("speed-vs-torchao", "--model", "64x64", "--rounds", "3", *PYTHON)
        ratios = {
            ratio["to"]: case["config"]
            for case in cases
            for ratio in case["metrics"].get("relative_speed", [])
        }
        peers = [case for case in cases if case["config"]["subject"] != "optbench"]
        self.assertEqual((len(peers), len(ratios)), (3, 3))
        for peer in peers:
            self.assertEqual(ratios[peer["id"]]["exp_avg_dtype"], peer["config"]["exp_avg_dtype"])

    def test_a_format_that_torchao_does_not_store_is_skipped(self):
        flags = ("--subject", "torchao-fp8", "--model", "64x64", "--params-dtype", "fp32")
        flags += ("--moment-dtype", "fp8,8bit", "--state-block", "128,256", "--checks", "step")
        cases = self.report(*flags, "--steps", "2", *PYTHON)["cases"]
        self.assertEqual([case["status"] for case in cases].count("skip"), 3)
        (ran,) = (case["config"] for case in cases if case["status"] == "pass")
        self.assertEqual((ran["exp_avg_dtype"], str(ran["state_block"])), ("fp8", "256"))

    def test_only_the_built_in_torchao_may_round_its_moments_to_nearest_when_asked_not_to(self):
        (self.folder / "mine.py").write_text(
            "from torchao.optim import _AdamW\n"
            "def make(groups, **settings):\n"
            "    return _AdamW(groups, **settings, bf16_stochastic_round=True)\n"
        )
        flags = ("--model", "64x64", "--main-params-dtype", "none", "--main-grads-dtype", "bf16")
        flags += ("--moment-dtype", "bf16", "--rounding", "stochastic", "--checks", "step")
        flags += ("--steps", "2", *PYTHON)
        (own,) = self.report("--subject", "mine.py:make", *flags, status=3)["cases"]
        self.assertIn("not as stochastic bf16", own["reason"])
        (built_in,) = self.report("--subject", "torchao-bf16", *flags)["cases"]
        self.assertIn("stochastic rounding of the moments", str(built_in["not_checked"]))

    def test_a_quantised_tensor_excuses_no_other_tensors_format(self):
        flags = ("--subject", "torchao-8bit", "--model", "64x64+7", "--params-dtype", "fp32")
        flags += ("--checks", "step", "--steps", "2", *PYTHON)
        (case,) = self.report(*flags, "--moment-dtype", "bf16", "--fp32-state", "0", status=3)[
            "cases"
        ]
        self.assertIn("as fp32, not as bf16", case["reason"])
        self.report(*flags, "--moment-dtype", "8bit")
