# @package _global_
# PPO on a laptop: a base model learns to continue complaints cheerfully.
defaults:
  - override /model: distilgpt2
  - override /dataset: complaints
  - override /reward: rm
  - override /algo: ppo

name: ppo_small
eval:
  every: 10
trainer:
  total_episodes: 1280 # 40 steps
  per_device_train_batch_size: 32
  learning_rate: 5e-4
