# Hugging Face TrainingArguments, as TRL's scripts take them, with a DeepSpeed configuration inline.
model_name_or_path: my-model
per_device_train_batch_size: 4
learning_rate: 3.0e-4
weight_decay: 0.1
adam_beta2: 0.95
max_grad_norm: 0.5
lr_scheduler_type: cosine
warmup_steps: 50
max_steps: 20000
bf16: true
deepspeed:
  zero_optimization: {stage: 1}
  bf16: {enabled: auto}
  gradient_clipping: auto
