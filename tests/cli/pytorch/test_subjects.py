"""`--subject`, on real PyTorch."""

import json
import sys

from harness import CommandTest
from reproducers import run_reproducers

PYTHON = ("--subject-python", sys.executable, "--backend", "cpu", "--threads", "1")
LAYOUTS = ("shapes", "checkpoint", "--filter", "*memory_format=*")
OVERFLOWS = ("scaling", "--filter", "*loss_scale=1024,*params_dtype=fp32*")

FACTORIES = """
import ctypes, torch

def honest(params, **settings):
    return torch.optim.AdamW(params, **settings)

def ignores_beta2(params, lr, eps):
    class Mine(torch.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                inner = torch.optim.AdamW([group | {"betas": (0.9, 0.95)}])
                inner.state = self.state
                inner.step()
    return Mine(params, {"lr": lr, "betas": (0.9, 0.999), "eps": eps})

def _at_second_step(params, action):
    optimizer = torch.optim.AdamW(params)
    def hook(*_):
        if optimizer.state:
            action()
    optimizer.register_step_pre_hook(hook)
    return optimizer

def crashes(params):
    return _at_second_step(params, lambda: ctypes.string_at(0))

def overruns(params):
    weight = params[0]["params"][0]
    return _at_second_step(params, lambda: weight.data.as_strided([1], [1], 0).fill_(1))

def misreports(params):
    clip = torch.nn.utils.clip_grad_norm_
    torch.nn.utils.clip_grad_norm_ = lambda *arguments: 1.01 * clip(*arguments)
    return torch.optim.AdamW(params)

def raises(params):
    print("noise on standard output")
    return _at_second_step(params, lambda: 1 / 0)
"""


class Subjects(CommandTest):
    def failures(self, *arguments, status=1):
        cases = self.report(*arguments, *PYTHON, status=status)["cases"]
        self.assertTrue(any(case["status"] == "pass" for case in cases))
        return [case for case in cases if case["status"] == "fail"]

    def test_the_unfused_paths_pass(self):
        suites = ("quick", "groups", "edge-values", "--steps", "4", "--model", "99+8x9")
        self.failures(*suites, "--subject", "torch-foreach", status=0)
        self.failures(
            *LAYOUTS[:2], *OVERFLOWS, *LAYOUTS[2:], "--subject", "torch,torch-foreach", status=0
        )

    def test_the_general_suites_find_the_defects_of_the_fused_path(self):
        reasons = {
            tuple(
                case["config"][key] for key in ("optimizer", "restart_memory_format", "grads")
            ): case
            for case in self.failures(
                *LAYOUTS[:2], *OVERFLOWS, *LAYOUTS[2:], "--subject", "torch-fused"
            )
        }
        layout = reasons["adam", "channels_last", "gaussian"]
        self.assertIn("pairs the channels-last weight and gradient", layout["reason"])
        self.assertIn("never initialised", reasons["sgd", "none", "nonfinite"]["reason"])
        self.assertNotIn(("adam", "contiguous", "gaussian"), reasons)
        self.assertNotIn(("adam", "none", "nonfinite"), reasons)
        again = json.loads(self.shell(f"{layout['repro']} --json -", 1).stdout)
        self.assertEqual(again["cases"][0]["reason"], layout["reason"])

    def test_the_manuals_reproducers_show_what_it_says(self):
        run_reproducers(self, of_pytorch=True)

    def test_a_users_factory_is_judged_and_its_accidents_stay_in_their_case(self):
        (self.folder / "mine.py").write_text(FACTORIES)
        names = ("crashes", "raises", "overruns", "ignores_beta2", "absent", "honest")
        subjects = ",".join(f"mine.py:{name}" for name in names)
        cases = self.report(
            "--subject",
            subjects,
            "--view-offset",
            "1",
            "--model",
            "300",
            "--steps",
            "4",
            *PYTHON,
            status=1,
        )["cases"]
        self.assertEqual(
            [case["status"] for case in cases], ["error", "error", "error", "fail", "error", "pass"]
        )
        for case, words in zip(
            cases,
            [
                "signal 11",
                "ZeroDivisionError",
                "wrote outside",
                "beta2 is 0.95, not 0.999",
                "no function 'absent'",
            ],
            strict=False,
        ):
            self.assertIn(words, case["reason"])
        self.assertIn("PyTorch's formula", cases[-1]["formula"])
        self.assertIsNone(cases[-1]["digest"])

    def test_a_wrong_norm_fails_although_the_step_is_right(self):
        (self.folder / "mine.py").write_text(FACTORIES)
        flags = ("--subject", "mine.py:misreports", "--model", "300", "--steps", "1")
        (case,) = self.report(*flags, *PYTHON, status=1)["cases"]
        failed = [check["name"] for check in case["checks"] if check["status"] == "fail"]
        self.assertEqual(failed, ["grad_norm"])

    def test_a_hang_ends_its_case(self):
        silent = self.folder / "silent"
        silent.write_text("#!/bin/sh\necho thinking\nexec sleep 1000\n")
        silent.chmod(0o755)
        flags = ("--subject", "torch,scalar", "--model", "9", "--timeout", "0.5")
        cases = self.report(*flags, "--subject-python", silent, status=3)["cases"]
        self.assertIn("no answer for 0.5 s", cases[0]["reason"])
        self.assertIn("thinking", cases[0]["reason"])
        self.assertEqual(cases[1]["status"], "pass")
        self.assertIn(
            "cannot run",
            self.report(*flags, "--subject-python", "absent", status=3)["cases"][0]["reason"],
        )

    def test_what_it_cannot_do_is_a_skip_with_the_reason(self):
        (self.folder / "s.jsonc").write_text(
            json.dumps(
                {
                    "model": 300,
                    "steps": 2,
                    "cases": [
                        {"moment_dtype": "bf16"},
                        {"main_params_dtype": "remainder"},
                        {"bias_correction": False},
                        {"dp": 2},
                    ],
                }
            )
        )
        cases = self.report("s.jsonc", "--subject", "torch", *PYTHON, status=3)["cases"]
        for case, words in zip(
            cases, ["not as bf16", "remainder", "bias_correction", "ranks"], strict=True
        ):
            self.assertEqual(case["status"], "skip")
            self.assertIn(words, case["reason"])
