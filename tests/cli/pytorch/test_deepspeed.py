"""A real DeepSpeed engine on two CPU ranks. test_deepspeed_options.py has the other stages."""

from deepspeed_jobs import Job, skip_the_gather
from watched_jobs import WatchTest


class Zero2(WatchTest):
    def test_an_honest_job_passes_whole_and_one_that_never_gathers_fails(self):
        job = Job(2, "bf16")
        checked = ("update", "the model's weights", "clipping", "the trainer's configuration")
        self.passes(self.watched(job, ranks=2), *checked)
        broken = self.watched(job.but(before=skip_the_gather), ranks=2)
        self.fails(broken, "model", "part of body.0.weight, and rank 0 never gathers it")
