model:
  _component_: torchtune.models.llama3.llama3_8b
optimizer:
  _component_: torch.optim.AdamW
  lr: 4e-5
  fused: True
clip_grad_norm: null
epochs: 2
dtype: bf16
profiler: {enabled: False, warmup_steps: 3}
