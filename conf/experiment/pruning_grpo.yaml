# @package _global_
# GRPO teaches a base model to prune retrieved context. It reads plain text, with worked examples.
defaults:
  - override /dataset: squad
  - override /env: pruning
  - override /reward: env
  - override /algo: grpo
  - override /hardware: 8xa100

name: pruning_grpo
model:
  path: meta-llama/Meta-Llama-3-8B
  dtype: bfloat16
  lora: null
dataset:
  format: text
  examples: 2
eval:
  every: 200
trainer:
  learning_rate: 5e-6
  num_generations: 8
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 16
  num_train_epochs: 3
  max_completion_length: 24
  save_steps: 200
