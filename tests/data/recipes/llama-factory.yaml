model_name_or_path: my-model
stage: sft
finetuning_type: full
learning_rate: 4.0e-5
num_train_epochs: 2
lr_scheduler_type: cosine
warmup_ratio: 0.25
bf16: true
