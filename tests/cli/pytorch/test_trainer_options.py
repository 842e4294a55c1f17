"""More of the real trainers' options and mistakes, under `watch` and under `record`."""

import functools

import optbench
import peft
import torch
from trainer_jobs import Module, NeverClips, accelerated, fit, hugging_face, llama
from watched_jobs import WatchTest, run_forked


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


class HuggingFace(WatchTest):
    def job(self, *arguments, **settings):
        return self.watched(hugging_face, self.folder / "out", *arguments, **settings)

    def test_lora_autocast_and_checkpointing(self):
        for settings in (
            {"make_model": lora, "max_grad_norm": 1e-3},
            {"bf16": True, "optim": "adamw_torch"},
            {"gradient_checkpointing": True, "optim": "sgd", "weight_decay": 0},
        ):
            self.passes(self.job(ranks=2, **settings), "clipping", "replicas")

    def test_clipping_that_does_nothing_fails(self):
        def spoil(trainer):
            trainer.accelerator.clip_grad_norm_ = lambda *_: torch.ones(())

        self.fails(self.job(spoil, ranks=2), "grad_norm", "max_grad_norm is 0.1")

    def test_clipping_with_no_call_that_is_seen_must_end_at_the_limit(self):
        def clip(factor, parameters, limit):
            grads = [parameter.grad for parameter in parameters]
            norm = factor * torch.cat([grad.flatten() for grad in grads]).norm()
            torch._foreach_mul_(grads, min(1, float(limit / norm)))
            return norm

        def job(factor, **settings):
            def spoil(trainer):
                trainer.accelerator.clip_grad_norm_ = functools.partial(clip, factor)

            return self.job(spoil, **settings)

        self.passes(job(1), "gradient norm", "clipping")
        (unclipped,) = self.passes(job(1, max_grad_norm=100))
        self.assertNotIn("gradient norm", unclipped["checked"])
        self.fails_until_allowed(job(1.25), "gradient", "0.08, and the trainer asks for 0.1")
        self.fails(job(1.02), "gradient", "0.09804, and the trainer asks for 0.1")
        self.fails(job(0.98), "grad_norm", "max_grad_norm is 0.1")

    def test_a_jobs_own_optimizer_must_have_what_the_arguments_ask_for(self):
        def bring(trainer, **settings):
            trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), **settings)

        right = functools.partial(bring, lr=1e-2, weight_decay=0.1)
        self.passes(self.job(right), "the trainer's configuration")
        other = functools.partial(bring, lr=3e-3, weight_decay=0.2)
        self.passes(self.job(other, learning_rate=5e-5, weight_decay=0))
        for wrong, words in (({"lr": 3e-3}, "it is 0.01"), ({"weight_decay": 0}, "it is 0.1")):
            self.fails_until_allowed(self.job(functools.partial(right, **wrong)), "settings", words)

    def test_a_checkpoint_that_loses_its_schedule_or_its_optimizer_fails(self):
        trace, checkpoint = self.job(), self.folder / "out/checkpoint-3"
        schedule = torch.load(checkpoint / "scheduler.pt")
        torch.save(schedule | {"last_epoch": 0}, checkpoint / "scheduler.pt")
        self.job(None, checkpoint, folder=trace, save_steps=99)
        self.fails(trace, "resume", "(last_epoch) is 0, and was 3")
        trace = self.job()
        (checkpoint / "optimizer.pt").unlink()
        self.fails(self.job(None, checkpoint, folder=trace, save_steps=99), "resume", "is fresh")
        self.fails(self.job(None, checkpoint, save_steps=99), "resume", "has 3 updates behind it")

    def test_record_takes_the_trainer_or_the_optimizer_that_it_has_yet_to_make(self):
        for name, record in {
            "trainer": optbench.record,
            "none": lambda trainer, to: optbench.record(trainer.optimizer, trainer.model, to),
        }.items():
            trace = self.folder / name
            run_forked(
                functools.partial(
                    hugging_face, self.folder / "out", lambda x, r=record, to=trace: r(x, to)
                )
            )
            self.passes(trace, "clipping")


class Accelerate(WatchTest):
    def test_it_must_clip_after_the_last_pass_alone(self):
        self.passes(self.watched(accelerated, ranks=2), "clipping", "replicas")
        self.fails(self.watched(accelerated, True), "gradient", "clipped before the last pass")


class Lightning(WatchTest):
    def test_mixed_precision_and_clipping_by_value(self):
        self.passes(self.watched(fit, precision="bf16-mixed", ranks=2), "clipping")
        by_value = {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.003}
        self.passes(self.watched(fit, **by_value))
        self.fails(self.watched(fit, NeverClips, **by_value), "gradient", "each element to 0.003")

    def test_record_takes_the_trainer_or_its_wrapped_optimizer(self):
        class Recording(Module):
            def on_train_start(module):  # noqa: N805
                optbench.record(module.optimizers(), module, self.folder / "wrapped")

        trace = self.folder / "trainer"
        run_forked(lambda: fit(Recording, prepare=lambda trainer: optbench.record(trainer, trace)))
        for folder in (trace, self.folder / "wrapped"):
            self.passes(folder, "clipping")
