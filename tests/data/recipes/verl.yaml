actor_rollout_ref:
  actor:
    strategy: megatron
    optim:
      lr: 4.0e-05
      betas: [0.9, 0.95]
      lr_warmup_steps: -1
      lr_warmup_steps_ratio: 0.125
      total_training_steps: -1
      exp_avg_dtype: bf16
    megatron:
      tensor_model_parallel_size: ${oc.select:ranks,2}
  model: {lora_rank: 0, lora_alpha: 16}
critic:
  optim: {lr: 0.5}
trainer: {n_gpus_per_node: 4, nnodes: 2, total_training_steps: 800}
