"""`optbench watch` on PyTorch jobs that know nothing of it."""

import json
import os
import socket
import subprocess
import sys

import optbench
from harness import PROGRAM, CommandTest

JOB = """
import os, torch

def train(steps=4, clears=True, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    for _ in range(steps):
        if clears:
            optimizer.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
"""


class WatchedJobs(CommandTest):
    def start(self, code, lead="", **variables):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        flags = ["--trace", "t", "--json", "report.json"]
        return subprocess.Popen(
            [PROGRAM, "watch", *flags, "--", sys.executable, "-B", "-c", lead + JOB + code],
            cwd=self.folder,
            env=environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def cases(self, process, status):
        output, _ = process.communicate()
        self.assertEqual(process.returncode, status, output)
        return json.loads((self.folder / "report.json").read_text())["cases"]

    def test_a_sweep_fails_by_its_first_run_while_it_runs_and_a_later_watch_starts_afresh(self):
        # The package's own module is the first to import torch here.
        sweep = self.start("train(clears=False); train(); input()", "from optbench import record")
        self.assertIn("gradient", next(line for line in sweep.stdout if "FAIL at step 2" in line))
        sweep.stdin.write("\n")
        self.assertEqual([case["status"] for case in self.cases(sweep, 1)], ["fail", "pass"])
        failed = {failure.case for failure in optbench.check(self.folder / "t").failures}
        self.assertEqual(failed, {f"{self.folder}/t (run 1)"})

        (self.folder / "sitecustomize.py").write_text("import torch\nis_mine = True")
        lead = "import sitecustomize; assert sitecustomize.is_mine"
        (case,) = self.cases(self.start("train()", lead, PYTHONPATH=str(self.folder)), 0)
        self.assertIn("2 earlier runs", str(case["not_checked"]))

    def test_two_nodes_have_one_verdict_even_if_a_rank_is_killed(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = str(free.getsockname()[1])
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        code = (
            "torch.distributed.init_process_group('gloo')\n"
            "train(wrap=torch.nn.parallel.DistributedDataParallel)\n"
            "torch.distributed.barrier(); os.kill(os.getpid(), 9)"
        )
        nodes = [self.start(code, RANK=str(rank), WORLD_SIZE="2", **meeting) for rank in range(2)]
        for node in nodes:
            (case,) = self.cases(node, 3)
            self.assertEqual((case["status"], case["config"]["world"]), ("pass", 2))
        (self.folder / "t/step-000004.rank-1.safetensors").unlink()
        result = optbench.check(self.folder / "t")
        self.assertTrue(result)
        self.assertIn("step 4 has no file of rank 1", str(result.not_checked))
