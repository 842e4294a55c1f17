"""Adds tests/data/toy_rule and one row to a copy of the project, and builds that. It is slow.

The rule has what no built-in one has: four moments, two of them kept by rows and by columns, and a
setting with no member in Hyperparameters.
"""

import json
import shutil
import sys

from harness import ROOT, CommandTest
from traces import Step

JOB = """
import sys, optbench, torch

class Toy(torch.optim.Optimizer):
    def __init__(self, weight, alpha):
        super().__init__([weight], {"lr": 0.1, "alpha": 0.5})
        self.alpha = alpha
        self.state[weight] = {"exp_avg": torch.zeros(3, 5), "total": torch.zeros(3, 5),
                              "row_gain": torch.rand(3, 1), "column_gain": torch.rand(1, 5)}

    @torch.no_grad()
    def step(self):
        ((weight, state),) = self.state.items()
        m, total, rows, columns = state.values()
        m.mul_(self.alpha).add_(weight.grad)
        gain = rows.mul_(self.alpha) * columns.mul_(self.alpha)
        weight -= 0.1 * (m + total.add_(weight.grad) + gain)

optbench.describe(Toy, optimizer="toy")
weight = torch.nn.Parameter(torch.zeros(3, 5))
optimizer = Toy(weight, float(sys.argv[1]))
optbench.record(optimizer, {"weight": weight}, sys.argv[1])
for _ in range(3):
    weight.grad = torch.rand(3, 5) / 10
    optimizer.step()
"""


def step_by_hand(rows, columns):
    """With no gradient, a 2x3 weight moves by the product of gains (1, 0.5) and (1, 0.5, 0.25)."""
    group = {"params": ["w"], "lr": 1, "weight_decay": 0, "alpha": 0.5}
    step = Step(1, {"optbench_trace": "1", "optimizer": "toy", "step": 1, "groups": [group]})
    zeros = ([2, 3], [0] * 6)
    step.tensors = {
        **dict.fromkeys(("grad/w", "before/param/w", "after/exp_avg/w", "after/total/w"), zeros),
        "before/row_gain/w": ([2, 1], [1, 0.5]),
        "before/column_gain/w": ([1, 3], [1, 0.5, 0.25]),
        "after/row_gain/w": ([2, 1], rows),
        "after/column_gain/w": ([1, 3], columns),
        "after/param/w": ([2, 3], [-r * c for r in (0.5, 0.25) for c in (0.5, 0.25, 0.125)]),
    }
    return step


class NewRule(CommandTest):
    def step_check(self, command, status):
        done = self.shell(f"build/bin/optbench {command} --json -", status)
        cases = json.loads(done.stdout)["cases"]
        return next(check for check in cases[0]["checks"] if check["name"] == "step")

    def test_its_files_and_one_row_are_all_that_it_needs(self):
        for name in ("cmake", "kernels", "lib", "suites", "tools"):
            shutil.copytree(ROOT / name, self.folder / "copy" / name)
        shutil.copy(ROOT / "CMakeLists.txt", self.folder / "copy")
        shutil.copytree(ROOT / "tests/data/toy_rule", self.folder / "copy", dirs_exist_ok=True)
        rows = self.folder / "copy/cmake/rules.cmake"
        rows.write_text(rows.read_text().replace(")", " toy)", 1))
        self.shell(
            "cmake -S copy -B build -G Ninja -DCMAKE_BUILD_TYPE=None -DOPTBENCH_TESTS=OFF "
            "-DOPTBENCH_CUDA=OFF -DOPTBENCH_MPI=OFF && cmake --build build -j 2"
        )

        self.shell(
            "build/bin/optbench run --optimizer toy --toy-alpha 0.25 --model 600 --steps 4 "
            "--dp 1,2 --moment-dtype fp32,fp8 --rounding stochastic --checks reference,step,resume"
        )

        (self.folder / "job.py").write_text(JOB)
        for alpha in ("0.5", "0.75"):
            self.shell(f"PYTHONPATH=copy/tools/python {sys.executable} job.py {alpha}")
        self.assertEqual(self.step_check("check 0.5", 0)["status"], "pass")
        self.assertIn("alpha is 0.75, not 0.5", self.step_check("check 0.75", 1)["cause"])

        step_by_hand([0.5, 0.25], [0.5, 0.25, 0.125]).save(self.folder / "right")
        self.assertEqual(self.step_check("check right", 0)["status"], "pass")
        step_by_hand([0.5, 0.25], [0.5, 0.25, 0.25]).save(self.folder / "wrong")
        failure = self.step_check("check wrong", 1)["failure"]
        self.assertEqual((failure["state"], failure["index"]), ("column_gain", 2))
