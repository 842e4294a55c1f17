base_model: my-model
datasets:
  - {path: my-data, type: completion}
sequence_len: 512
optimizer: adamw_bnb_8bit
learning_rate: 4e-5
cosine_min_lr_ratio: 0.25
max_steps: 1010
bf16: auto
lora_r: 8
