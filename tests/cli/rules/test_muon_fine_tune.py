"""A real fine-tune of distilgpt2 under Muon and AdamW: honest, and with each planted fault."""

import runpy
import sys

import muon_jobs as jobs

# isort: split
import test_muon
import torch
from harness import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

SCRIPT = ROOT / "examples/muon_fine_tune.py"


class WideProducts(TorchDispatchMode):
    """bf16 products with fp32 sums, as a GPU makes them. Most CPUs take minutes over their own."""

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        is_product = operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if not is_product or args[0].dtype != torch.bfloat16:
            return operation(*args, **kwargs or {})
        return operation(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()


def fine_tune(plant=lambda: None):
    plant()
    iterate = jobs._muon._zeropower_via_newtonschulz

    def quickly(*arguments):
        with WideProducts():
            return iterate(*arguments)

    jobs._muon._zeropower_via_newtonschulz = quickly
    sys.argv = [str(SCRIPT), str(ROOT / "docs/reference/checks.md"), "--steps", "2"]
    runpy.run_path(str(SCRIPT), run_name="__main__")


class FineTune(test_muon.MuonTest):
    def test_it_passes(self):
        self.passes_as(self.watched(fine_tune), "PyTorch's")

    def test_it_fails_with_each_fault(self):
        for words, plant in jobs.FAULTS.items():
            with self.subTest(words):
                self.assertIn(words, self.cause(self.watched(fine_tune, plant)))
