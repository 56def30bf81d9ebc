# @package _global_
# hh_ric on a laptop.
defaults:
  - task/hh_small
  - override /algo: ric

name: hh_ric_small
algo:
  offline_steps: 400
  rounds: 2
  round_samples: 768
  round_steps: 120
trainer:
  learning_rate: 1e-3
  warmup_steps: 10
