"""Small jobs for Hugging Face's Trainer, Accelerate and Lightning. None of them names optbench."""

import logging

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from training import loss_of, network
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

logging.disable(logging.WARNING)


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def hugging_face(out, prepare=None, checkpoint=None, make_model=llama, **settings):
    """`prepare` gets the Trainer before it trains."""
    usual = {
        "max_steps": 6,
        "save_steps": 3,
        "warmup_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
    }
    quiet = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
    model = make_model()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
    trainer = Trainer(model, TrainingArguments(out, **usual | quiet | settings), train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    if prepare:
        prepare(trainer)
    trainer.train(checkpoint and str(checkpoint))


def accelerated(clips_each_pass=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    torch.manual_seed(accelerator.process_index)
    for _ in range(9):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model))
            if accelerator.sync_gradients or clips_each_pass:
                accelerator.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def on_train_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, _batch):
        return loss_of(self.net)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class NeverClips(Module):
    def configure_gradient_clipping(self, *_arguments, **_settings):
        pass


def fit(kind=Module, steps=4, checkpoint=None, saves=None, prepare=None, **settings):
    ranks = {"devices": 2, "strategy": "ddp"} if dist.is_initialized() else {}
    usual = {"max_steps": steps, "accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, **ranks | usual | settings)
    if prepare:
        prepare(trainer)
    trainer.fit(kind(), torch.utils.data.DataLoader(range(16)), ckpt_path=checkpoint)
    if saves:
        trainer.save_checkpoint(saves)
