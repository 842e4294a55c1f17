"""A real fine-tune of distilgpt2: recorded, checked and replayed."""

import sys

from harness import ROOT
from trace_harness import TraceTest


class FineTune(TraceTest):
    def test_the_trainers_job_passes_and_fails_when_its_checkpoint_has_lost_the_optimizer(self):
        job = ["watch", "--", sys.executable, ROOT / "examples/hf_trainer.py", ROOT / "README.md"]
        self.assertIn("gradients ok", self.optbench(*job, "--steps", "4").stdout)
        (self.folder / "out/checkpoint-4/optimizer.pt").unlink()
        resumed = self.optbench(*job, "--steps", "6", "--resume", "out/checkpoint-4", status=1)
        self.assertIn("its optimizer has no moments", resumed.stdout)

    def test_it_passes_and_its_gradients_rank_the_formats(self):
        script, text = ROOT / "examples/fine_tune.py", ROOT / "docs/reference/checks.md"
        self.finish([sys.executable, script, text, "trace", "--steps", "10"], 0)
        case = self.checked("trace")
        self.assertEqual(case["metrics"]["elements"], 81_912_576)
        self.assertEqual(list(case["checks"]), ["step", "gradient", "grad_norm", "resume"])
        self.assertIn("PyTorch's", case["formula"])
        (ranking,) = self.report("--grads", "trace", status=1)["rankings"]
        safe = {entry["format"]: entry["safe"] for entry in ranking["formats"]}
        self.assertEqual((safe["m=bf16 v=bf16"], safe["master=none"]), (True, False))

    def test_a_driven_optimizer_passes_on_an_embedding_of_that_size(self):
        subject = ("--subject", "torch-fused", "--subject-python", sys.executable)
        embedding = ("--model", "50257x768", "--params-dtype", "fp32", "--steps", "1")
        (case,) = self.report(*subject, *embedding, "--clip-grad", "0.25")["cases"]
        self.assertIn("gradient norm", case["checked"])
