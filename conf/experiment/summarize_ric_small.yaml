# @package _global_
# `summarize_ric` on a laptop. It is too short to do more than try the commands.
defaults:
  - task/summarize_small
  - override /algo: ric

name: summarize_ric_small
dataset:
  size: 64
algo:
  offline_steps: 30
  rounds: 1
  round_samples: 32
  round_steps: 10
trainer:
  learning_rate: 1e-3
  per_device_train_batch_size: 4
