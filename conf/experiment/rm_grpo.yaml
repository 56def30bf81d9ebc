# @package _global_
# GRPO on one node of A100s. Give your own `model.path`, `reward.rm.path` and `dataset.path`.
defaults:
  - override /model: qwen2.5_7b
  - override /dataset: file
  - override /reward: rm
  - override /algo: grpo
  - override /hardware: 8xa100

name: rm_grpo
model:
  path: ??? # a Qwen-class model's folder
  dtype: bfloat16
  lora: null
reward:
  rm:
    path: ??? # a trained reward model's folder
dataset:
  path: ??? # a folder written by save_to_disk
eval:
  every: 200
trainer:
  per_device_train_batch_size: 32
  gradient_accumulation_steps: 2
  learning_rate: 1e-5
  warmup_steps: 0.1 # below 1, a share of the run
  lr_scheduler_type: cosine
  weight_decay: 0.01
  num_train_epochs: 3
  save_steps: 500
  max_completion_length: 256
