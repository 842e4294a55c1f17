"""A real fine-tune of distilgpt2: recorded, checked and replayed."""

import sys

from harness import ROOT
from trace_harness import TraceTest


class FineTune(TraceTest):
    def test_it_passes_and_its_gradients_rank_the_formats(self):
        script, text = ROOT / "examples/fine_tune.py", ROOT / "docs/checks.md"
        self.finish([sys.executable, script, text, "trace", "--steps", "10"], 0)
        case = self.checked("trace")
        self.assertEqual(case["metrics"]["elements"], 81_912_576)
        self.assertEqual(list(case["checks"]), ["step", "grad_norm", "resume"])
        self.assertIn("PyTorch's", case["formula"])
        (ranking,) = self.report("--grads", "trace", status=1)["rankings"]
        safe = {entry["format"]: entry["safe"] for entry in ranking["formats"]}
        self.assertEqual((safe["m=bf16 v=bf16"], safe["master=none"]), (True, False))
