# @package _global_
# The demonstration with PPO: one-star reviews, with the rewards of `quickstart`.
defaults:
  - override /model: smollm2_135m
  - override /dataset: reviews
  - override /algo: ppo

name: ppo_small
trainer:
  total_episodes: 576 # 36 steps
  per_device_train_batch_size: 16
  num_ppo_epochs: 1
