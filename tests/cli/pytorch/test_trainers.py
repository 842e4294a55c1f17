"""The recorder inside Lightning's and Hugging Face's real trainers."""

import lightning
import optbench
import torch
import transformers
from training import RecorderTest, loss_of, network


class Module(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.net, self.folder = network(), folder

    def training_step(self, _batch):
        return loss_of(self.net)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self):
        optbench.record(self.optimizers(), self, self.folder)


class Lightning(RecorderTest):
    def fit(self, module, steps, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=steps,
            accumulate_grad_batches=2,
            gradient_clip_val=0.01,
            barebones=True,
        )
        trainer.fit(module, torch.utils.data.DataLoader(range(8)), ckpt_path=checkpoint)
        trainer.save_checkpoint(self.folder / "last.ckpt")
        return module

    def test_its_wrapper_clips_and_resumes(self):
        trace = self.folder / "trace"
        self.fit(Module(trace), 4)
        trained = self.fit(Module(trace), 8, self.folder / "last.ckpt")
        self.assertLessEqual({"clipping", "1 restart"}, set(self.checked(trace)["checked"]))
        only_weights = Module(trace)
        only_weights.load_state_dict(trained.state_dict())
        self.fit(only_weights, 2)
        self.assertIn("is fresh", self.failure(trace, "resume")["cause"])


class Recording(transformers.TrainerCallback):
    def __init__(self, folder, accelerator):
        self.folder, self.accelerator = folder, accelerator

    def on_train_begin(self, *_, model, optimizer, **_others):
        recorder = optbench.record(optimizer, model, self.folder)
        self.accelerator.clip_grad_norm_ = recorder.clipping(self.accelerator.clip_grad_norm_)


class HuggingFace(RecorderTest):
    def train(self, trace, checkpoint=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
        arguments = transformers.TrainingArguments(
            self.folder / "out",
            max_steps=8,
            save_steps=4,
            warmup_steps=2,
            learning_rate=1e-3,
            max_grad_norm=0.1,
            use_cpu=True,
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.add_callback(Recording(trace, trainer.accelerator))
        trainer.train(checkpoint and str(checkpoint))

    def test_a_checkpoint_that_loses_its_schedule_or_its_optimizer_fails(self):
        trace, checkpoint = self.folder / "trace", self.folder / "out/checkpoint-4"
        self.train(trace)
        self.train(trace, checkpoint)
        self.assertLessEqual({"clipping", "1 restart"}, set(self.checked(trace)["checked"]))
        schedule = torch.load(checkpoint / "scheduler.pt")
        torch.save(schedule | {"last_epoch": 0}, checkpoint / "scheduler.pt")
        self.train(trace, checkpoint)
        self.assertIn("(last_epoch) is 0, and was 4", self.failure(trace, "resume")["cause"])
        (checkpoint / "optimizer.pt").unlink()
        self.train(trace, checkpoint)
        self.assertIn("from step 4, but exp_avg", self.failure(trace, "resume")["also"][0])
