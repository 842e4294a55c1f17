"""DeepSpeed's Muon, alone and in an engine on two CPU ranks."""

import muon_jobs as jobs

# isort: split
import test_muon
from deepspeed.runtime.zero.muon import original_muon
from deepspeed_jobs import OFFLOAD, Job
from torch import nn

MUON = {
    "optimizer": {"type": "Muon", "params": {"lr": 0.02, "weight_decay": 0.1, "torch_adam": True}}
}
WHOLE_SUMS = {"reduce_scatter": False}


def engine_job(stage, precision="fp32", **fields):
    config = MUON | {"zero_force_ds_cpu_optimizer": False}
    return Job(stage, precision, config=config, groups=lambda model: model.parameters(), **fields)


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

    def test_each_way_of_partitioning(self):
        for job in (
            engine_job(1, clipping=0),
            engine_job(1, "bf16, fp32 sums"),
            engine_job(2, "bf16", clipping=0),
            engine_job(2, zero=OFFLOAD, clipping=0),
            engine_job(3, "bf16", zero=WHOLE_SUMS, clipping=0),
            engine_job(3, zero=OFFLOAD | WHOLE_SUMS, clipping=0),
        ):
            with self.subTest(job):
                checked = "".join(self.muon_case(self.watched(job, ranks=2))["checked"])
                self.assertRegex(checked, "gradients.*whole matrices of")

    def test_zero_clips_the_update_and_not_the_gradient(self):
        case = self.muon_case(self.watched(engine_job(2, clipping=1), ranks=2), status=1)
        self.assertIn("times the declared one", case["reason"])
        self.assertIn("set gradient_clipping to 0", "".join(case["warnings"]))

    def test_fp16_has_no_verdict(self):
        done = self.optbench("check", self.watched(engine_job(2, "fp16"), ranks=2), status=3)
        self.assertIn("Muon in fp16", done.stdout + done.stderr)
