"""Hugging Face's Trainer and Accelerate over a DeepSpeed engine."""

import gc

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed_jobs import Job, join_ranks
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

gc.freeze()


def hugging_face_trainer(stage, output, clipping="auto"):
    join_ranks()
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000},
    }
    arguments = TrainingArguments(
        output,
        deepspeed=config | ({"gradient_clipping": clipping} if clipping else {}),
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        learning_rate=1e-3,
        weight_decay=0.1,
        warmup_steps=2,
        disable_tqdm=True,
        logging_strategy="no",
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
    return Trainer(model, arguments, train_dataset=rows)


def accelerated(job: Job, on_prepared=lambda _optimizer, _engine: None):
    join_ranks()
    config = job.configuration()
    del config["optimizer"]
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    model = job.model()
    engine, optimizer = accelerator.prepare(model, torch.optim.AdamW(job.groups(model)))
    job.before(engine)
    on_prepared(optimizer, engine)
    torch.manual_seed(accelerator.process_index)
    for _ in range(job.steps * job.passes):
        with accelerator.accumulate(engine):
            accelerator.backward(engine(torch.randint(23, (2, 4))))
            optimizer.step()
