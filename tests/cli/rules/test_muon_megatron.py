"""Megatron Core's Muon on CPU ranks, with its shards put together."""

import dataclasses

from megatron_harness import MegatronTest
from megatron_jobs import Job

MODEL = {"hidden_size": 32, "num_query_groups": 2, "gated_linear_unit": True, "num_layers": 1}


def muon_job(ranks=2, model=MODEL, steps=2, **fields):
    settings = {"optimizer": "muon"} | fields.pop("optimizer", {})
    return Job(ranks, model=model, steps=steps, optimizer=settings, **fields)


class MegatronMuonTest(MegatronTest):
    def passes_whole(self, job):
        case = self.passes(self.watched(job))
        self.assertIn("whole matrices of Megatron's Muon", "".join(case["checked"]))
        self.assertEqual([text for text in case["not_checked"] if "Muon's update" in text], [])


class TwoRanks(MegatronMuonTest):
    def test_tensor_parallel_shards_are_one_matrix(self):
        job = muon_job(tp=2, dtype="bf16")
        self.passes_whole(job)
        for bug, cause in (
            ("muon_keeps_its_shards_apart", "each of 2 blocks of"),
            ("muon_takes_qkv_whole", "fused QKV weight is orthogonalised whole"),
        ):
            trace = self.watched(dataclasses.replace(job, bug=bug))
            self.assertIn(cause, self.failure(trace)["cause"])
