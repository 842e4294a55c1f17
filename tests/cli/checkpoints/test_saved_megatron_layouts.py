"""Megatron's checkpoints under more layouts."""

import test_saved_by_megatron as saved
from megatron_jobs import Job


class Layouts(saved.MegatronTest):
    def test_buckets_read_as_the_named_type(self):
        experts = {"num_moe_experts": 2, "add_bias_linear": False}
        for job in (
            Job(4, instances=1),
            Job(4, instances=2, dtype="fp16"),
            Job(4, tp=2, instances=1, dtype="bf16"),
            Job(2, pp=2, instances=1, tied=True),
            Job(2, ep=2, instances=1, model=experts),
            Job(2, instances=1, frozen="linear_proj"),
        ):
            with self.subTest(job):
                self.buckets_read_as_the_named_type(job)

    def test_other_rules(self):
        muon = {"optimizer": "muon"}
        for job, kind, rules in (
            (Job(2, optimizer={"optimizer": "sgd"}), "none", {"sgd"}),
            (Job(2, tp=2, dtype="bf16", optimizer=muon), "none", {"muon", "adam"}),
            (Job(2, instances=1, dtype="bf16", optimizer=muon), "dp_reshardable", {"muon", "adam"}),
        ):
            with self.subTest(job):
                folder, _ = self.saved(job, kind)
                reading = self.read_whole(folder / kind)
                self.assertEqual(set(reading.rules()), rules)
                self.assertTrue(
                    all(t["exact"] and t["group"] is not None for t in reading.tensors.values())
                )
                self.judged("check", folder / kind)
