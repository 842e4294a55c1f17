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
  lr_scheduler:
    warmup_steps: 50
    constant_steps: 1000
    min_lr: 3.0e-5
