# NeMo 2: changes to a stock recipe.
trainer:
  devices: 4
  num_nodes: 1
  max_steps: 20000
  strategy:
    tensor_model_parallel_size: 2
  plugins:
    precision: bf16-mixed
optim:
  config:
    lr: 3.0e-4
    weight_decay: 0.1
    adam_beta2: 0.95
    adam_eps: 1.0e-5
  lr_scheduler:
    _target_: nemo.lightning.pytorch.optim.CosineAnnealingScheduler
    warmup_steps: 50
    constant_steps: 1000
    min_lr: 3.0e-5
