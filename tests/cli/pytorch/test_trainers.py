"""Hugging Face's and Lightning's real trainers, watched on two CPU ranks."""

from trainer_jobs import NeverClips, fit, hugging_face
from watched_jobs import WatchTest

WHOLE_STEP = ("clipping", "replicas", "1 restart", "the trainer's configuration")


class HuggingFace(WatchTest):
    def test_it_accumulates_clips_and_resumes(self):
        out = self.folder / "out"
        trace = self.watched(hugging_face, out, ranks=2)
        self.watched(hugging_face, out, None, out / "checkpoint-3", ranks=2, folder=trace)
        self.passes(trace, *WHOLE_STEP)

    def test_a_gradient_that_is_never_cleared_fails(self):
        def spoil(trainer):
            trainer.model.zero_grad = lambda: None

        trace = self.watched(hugging_face, self.folder / "out", spoil)
        self.fails(trace, "gradient", "never cleared")


class Lightning(WatchTest):
    def test_it_accumulates_clips_and_resumes(self):
        saved = self.folder / "last.ckpt"
        trace = self.watched(fit, saves=saved, ranks=2)
        self.watched(fit, max_steps=8, checkpoint=saved, ranks=2, folder=trace)
        self.passes(trace, *WHOLE_STEP)

    def test_clipping_that_is_asked_for_and_never_done_fails(self):
        trace = self.watched(fit, NeverClips, ranks=2)
        self.fails_until_allowed(trace, "grad_norm", "gradient_clip_val is 0.01")
