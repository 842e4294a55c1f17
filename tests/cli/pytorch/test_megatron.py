"""Megatron Core's distributed optimizer on two CPU ranks. test_megatron_layouts has the rest."""

import unittest

from megatron_harness import MegatronTest
from megatron_jobs import Job

JOB = Job(ranks=2, instances=1, dtype="bf16")


class DistributedOptimizer(MegatronTest):
    def test_the_whole_step_is_checked(self):
        self.passes(self.watched(JOB), "the model's weights", "the trainer's configuration")

    def test_weights_that_are_never_gathered_fail(self):
        self.catches(JOB, "never_gathers", "model", "rank 0 never gathers it")


if __name__ == "__main__":
    unittest.main()
