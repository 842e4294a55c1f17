# Megatron-Bridge, as in the run_config.yaml beside a checkpoint.
mixed_precision: bf16_mixed
model:
  tensor_model_parallel_size: 2
  context_parallel_size: 1
  seq_length: 8192
optimizer:
  optimizer: adam
  lr: 3.0e-4
  min_lr: 3.0e-5
  weight_decay: 0.1
  adam_beta2: 0.95
  adam_eps: 1.0e-8
  use_distributed_optimizer: true
  use_precision_aware_optimizer: true
  exp_avg_dtype: torch.bfloat16
  exp_avg_sq_dtype: ${.exp_avg_dtype}
scheduler:
  lr_decay_style: cosine
  lr_warmup_iters: 50
  lr_decay_iters: ${train.train_iters}
train:
  train_iters: 20000
