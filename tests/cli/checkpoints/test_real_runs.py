"""False alarms and catches of `check` and `diff`, as real optimizers train a small GPT."""

import copy
import itertools
import sys

import bitsandbytes
import optimi
import torch
import torchao.optim
from harness import ROOT
from reader_harness import ReaderTest

sys.path.insert(0, str(ROOT / "benchmarks" / "drift_study"))
from tasks import MAX_NORM, Gpt, lr_factor  # noqa: E402

SAVED_STEPS = (1, 2, 10, 100, 101, 200, 300)
RESUMED_STEPS = 10
OPTIMIZERS = {
    "fp32": (torch.optim.AdamW, torch.float32, {}),
    "bf16": (torch.optim.AdamW, torch.bfloat16, {}),
    "bf16 fused": (torch.optim.AdamW, torch.bfloat16, {"fused": True}),
    "torchao 8-bit": (torchao.optim.AdamW8bit, torch.float32, {}),
    "torchao 4-bit": (torchao.optim.AdamW4bit, torch.float32, {}),
    "torchao FP8": (torchao.optim.AdamWFp8, torch.float32, {}),
    "bitsandbytes 8-bit": (bitsandbytes.optim.AdamW8bit, torch.float32, {}),
    "Kahan": (optimi.AdamW, torch.bfloat16, {"kahan_sum": True, "foreach": False, "triton": False}),
}


class Job:
    """Its gradients are computed in fp32, since a CPU may have no fast bf16."""

    def __init__(self, task, kind, dtype, options):
        torch.manual_seed(0)
        self.task, self.work, self.draws = task, task.model(), torch.Generator().manual_seed(0)
        self.model = copy.deepcopy(self.work).to(dtype)
        self.optimizer = kind(self.model.parameters(), lr=task.lr, weight_decay=0.1, **options)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: lr_factor(done, SAVED_STEPS[-1])
        )

    def save_at(self, step, path):
        pairs = list(zip(self.work.parameters(), self.model.parameters(), strict=True))
        while self.scheduler.last_epoch < step:
            self.work.load_state_dict(self.model.state_dict())
            self.work.zero_grad()
            self.task.loss(self.work, self.draws).backward()
            torch.nn.utils.clip_grad_norm_(self.work.parameters(), MAX_NORM)
            for wide, param in pairs:
                param.grad = wide.grad.to(param.dtype)
            self.optimizer.step()
            self.scheduler.step()
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        torch.save({name: part.state_dict() for name, part in parts.items()}, path)
        return path

    def lose_moments_of_largest(self):
        """Codes are zeroed through their scales."""
        state = self.optimizer.state[max(self.model.parameters(), key=torch.numel)]
        for key in ("exp_avg", "exp_avg_sq", "absmax1", "absmax2"):
            if key in state:
                getattr(state[key], "scale", state[key]).zero_()


class RealRuns(ReaderTest):
    def test_honest_runs_pass_and_a_lost_moment_shows_ten_steps_later(self):
        task = Gpt()
        for (name, (kind, dtype, options)), beta2 in itertools.product(
            OPTIMIZERS.items(), (0.95, 0.999)
        ):
            with self.subTest(name, beta2=beta2), torch.compiler.set_stance("force_eager"):
                job = Job(task, kind, dtype, options | {"betas": (0.9, beta2)})
                saves = [job.save_at(step, self.folder / f"{step}.pt") for step in SAVED_STEPS]
                self.judged("check", *saves, "--json", "-")
                for earlier, later in itertools.pairwise(saves):
                    self.assertIn("CONTINUES", self.judged("diff", earlier, later))
                job.lose_moments_of_largest()
                self.judged("check", job.save_at(0, self.folder / "lost.pt"), status=1)
                resumed = job.save_at(SAVED_STEPS[-1] + RESUMED_STEPS, self.folder / "resumed.pt")
                self.assertIn(
                    "reset: exp_avg_sq", self.judged("diff", saves[-1], resumed, status=1)
                )
