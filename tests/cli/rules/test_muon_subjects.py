"""Muon as a subject, beside the AdamW that takes the other tensors."""

import sys

from trace_harness import TraceTest

FACTORIES = """
import muon
import torch

def keller(groups, lr, weight_decay, momentum):
    params = [param for group in groups for param in group["params"]]
    return muon.SingleDeviceMuon(params, lr, weight_decay, momentum)

def short(groups, **settings):
    made = torch.optim.Muon(groups, **settings)
    iterate = torch.optim._muon._zeropower_via_newtonschulz
    torch.optim._muon._zeropower_via_newtonschulz = lambda x, abc, _, eps: iterate(x, abc, 4, eps)
    return made
"""


class MuonSubjects(TraceTest):
    def cases(self, subject, *flags, status=0):
        subject = ("--subject", subject, "--subject-python", sys.executable)
        return self.report(*flags, *subject, status=status)["cases"]

    def test_the_groups_suite_finds_pytorchs_defect_and_passes_its_twins(self):
        cases = self.cases("torch", "groups", "--filter", "*optimizer=muon*", status=1)
        self.assertEqual([case["status"] for case in cases], ["pass", "pass", "fail", "pass"])
        self.assertIn("divides the momentum itself by its norm", cases[2]["reason"])

    def test_a_factorys_muon_passes_and_fails_with_an_iteration_missing(self):
        (self.folder / "mine.py").write_text(FACTORIES)
        flags = ("--optimizer", "muon", "--muon-nesterov", "true", "--model", "32x64+32")
        (case,) = self.cases("mine.py:keller", *flags, "--steps", "4")
        self.assertIn("Keller Jordan's Muon", "".join(case["checked"]))
        (case,) = self.cases("mine.py:short", *flags, "--steps", "4", status=1)
        self.assertIn("runs 4 iterations, not 5", case["reason"])
