# @package _global_
# Rewards-in-Context, on the task of `summarize_morlhf`.
defaults:
  - task/summarize
  - override /algo: ric

name: summarize_ric
algo:
  offline_steps: 20000
  rounds: 2
  round_samples: 20000
  round_steps: 4000
  low: -4
  high: 4
trainer:
  learning_rate: 1e-4
  save_steps: 1000
