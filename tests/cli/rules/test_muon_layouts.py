"""Megatron Core's Muon in its other modes and layouts."""

import test_muon_megatron
from test_muon_megatron import MODEL, muon_job


class Layouts(test_muon_megatron.MegatronMuonTest):
    def test_each_tensor_parallel_mode(self):
        for mode in ("distributed", "blockwise"):
            with self.subTest(mode):
                self.passes_whole(muon_job(tp=2, optimizer={"muon_tp_mode": mode}))

    def test_qkv_whole_and_by_heads(self):
        for settings in ({"muon_split_qkv": False}, {"muon_split_qkv_per_head": True}):
            with self.subTest(settings):
                self.passes_whole(muon_job(tp=2, optimizer=settings))

    def test_matrices_that_are_dealt_to_data_parallel_ranks(self):
        self.passes_whole(muon_job(instances=1, dtype="bf16"))
        self.passes_whole(muon_job(4, tp=2, instances=1, dtype="bf16"))

    def test_a_pipeline_with_lion_that_resumes(self):
        settings = {"muon_scalar_optimizer": "lion", "muon_nesterov": True}
        model = MODEL | {"num_layers": 2}
        self.passes_whole(muon_job(2, model, 4, pp=2, resumes_at=3, optimizer=settings))
