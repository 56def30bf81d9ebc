# @package _global_
# The second stage of RLHF, sized for a laptop: a head on a frozen model learns the preferences.
defaults:
  - override /model: distilgpt2
  - override /dataset: hh
  - override /algo: reward_model

name: hh_reward_model
scale: quick
algo:
  head_only: true
dataset:
  size: 1500
  eval_size: 500
  max_prompt_tokens: null # a long input loses the start of its prompt instead
  eval_max_prompt_tokens: null
trainer:
  max_length: 96
  per_device_train_batch_size: 16
  learning_rate: 2e-3
  num_train_epochs: 2
