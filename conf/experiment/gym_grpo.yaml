# @package _global_
# GRPO on reasoning-gym's sums, with a small reasoning model on one GPU.
defaults:
  - override /dataset: reasoning_gym
  - override /reward: [accuracy, format]
  - override /algo: grpo

name: gym_grpo
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  gradient_checkpointing: true
  lora:
    r: 16
    alpha: 64
    targets: all-linear
dataset:
  task: chain_sum
  size: 10000
eval:
  every: 100
trainer:
  num_generations: 8
  max_completion_length: 1024
  learning_rate: 2e-5
  lr_scheduler_type: cosine
  max_steps: 500
  save_steps: 100
