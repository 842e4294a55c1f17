"""DeepSpeed's Muon, alone and in an engine on two CPU ranks."""

import muon_jobs as jobs

# isort: split
import test_muon
from deepspeed.runtime.zero.muon import original_muon
from deepspeed_jobs import Job
from torch import nn

MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.02, "weight_decay": 0.1, "torch_adam": True}}}


def engine_job(stage, precision="fp32", **fields):
    return Job(stage, precision, config=MUON, groups=lambda model: model.parameters(), **fields)


class DeepSpeedMuon(test_muon.MuonTest):
    def test_its_gram_iteration_on_matrices_heads_and_a_convolution(self):
        make = jobs.with_own_adam(original_muon.SingleDeviceMuonWithAuxAdam)
        model = jobs.network()
        model[0].weight.muon_num_heads = 4
        self.passes_as(self.watched(jobs.train, make, model), ".*DeepSpeed's")
        model = nn.Sequential(nn.Conv2d(2, 48, 3), nn.Tanh(), nn.Conv2d(48, 16, (3, 1)))
        self.passes_as(self.watched(jobs.train, make, model, shape=(2, 6, 6)), ".*DeepSpeed's")

    def test_stage_0_passes_and_fails_if_it_runs_no_iteration(self):
        def skip_the_iteration(_engine):
            original_muon.zeropower_via_gram_newtonschulz = lambda matrix, steps: matrix

        self.assertIn("gradients", self.muon_case(self.watched(engine_job(0), ranks=2))["checked"])
        folder = self.watched(engine_job(0, before=skip_the_iteration), ranks=2)
        self.assertIn("Newton-Schulz never runs", self.cause(folder))

    def test_on_flat_partitions_it_has_no_verdict(self):
        done = self.optbench("check", self.watched(engine_job(2), ranks=2), status=3)
        self.assertIn("Muon on flat partitions", done.stdout + done.stderr)
